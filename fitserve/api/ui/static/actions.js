// The buttons that load or unload one model, or make it forget.

import { Note, button, el } from "./dom.js";

const ACTIONS = [
  {
    label: "Load",
    path: "models/load",
    words: ["Loading…", "It was loaded."],
    leadsTo: "ready",
  },
  {
    label: "Unload",
    path: "models/unload",
    words: ["Unloading once its answers have ended…", "It was unloaded."],
    leadsTo: "unloaded",
  },
  {
    label: "Forget failures",
    path: "models/forget",
    words: ["Forgetting…", "What its failures taught is forgotten."],
  },
];

export class ModelActions {
  #steering;
  #model;
  #outcome; // the state that the latest action led to, where it changed it
  #pending = new Set();
  #note = new Note();
  #buttons = new Map(ACTIONS.map((action) => [action, button("button", action.label, () => this.#run(action))]));
  element = el("div.actions", el("div.row", [...this.#buttons.values()]), this.#note.element);

  constructor(steering) {
    this.#steering = steering;
  }

  update(model, { steering }) {
    // "It was unloaded" must not stay up once a request has loaded it again.
    if (this.#model?.state !== model.state && model.state !== this.#outcome && !this.#pending.size) this.#note.say();
    this.#model = model;
    this.element.hidden = steering === "off";
    this.#markButtons();
  }

  async #run(action) {
    if (this.#pending.has(action)) return this.#note.say(action.words[0]);
    if (action.leadsTo === this.#model.state) return this.#note.say(`It is ${action.leadsTo} already.`);
    this.#pending.add(action);
    this.#markButtons();
    const answer = await this.#steering.act(action.path, { model: this.#model.id }, this.#note, action.words);
    this.#outcome = answer ? action.leadsTo : "failed";
    this.#pending.delete(action);
    this.#markButtons();
  }

  /** Not `disabled`, which would drop the focus. */
  #markButtons() {
    for (const [action, element] of this.#buttons) {
      element.setAttribute("aria-disabled", this.#pending.has(action) || action.leadsTo === this.#model.state);
    }
  }
}

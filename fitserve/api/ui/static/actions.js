// The buttons that load or unload one model, or make it forget. The server says what each did.

import { button, el } from "./dom.js";
import { isLoaded } from "./memory.js";
import { modelFacts } from "./notes.js";
import { differences } from "./settings.js";
import { Steering } from "./steering.js";

const ACTIONS = [
  {
    label: "Load",
    path: "models/load",
    needlessIn: ["ready"],
    doing: ({ state }) => (state === "unloading" ? "Loading again once the unload has ended…" : "Loading…"),
    outcome({ unchanged }, model) {
      if (!isLoaded(model) || model.state === "unloading") return "It was loaded, but has not stayed loaded.";
      return unchanged ? "It is loaded already." : "It was loaded.";
    },
  },
  {
    label: "Unload",
    path: "models/unload",
    needlessIn: ["unloaded", "failed"],
    doing: () => "Unloading once its answers have ended…",
    outcome({ unchanged }, { state, requests_waiting: waiting }) {
      if (unchanged) return "There was nothing to unload.";
      if (state === "failed") return "It has failed, and holds no memory.";
      return state === "unloaded" && !waiting ? "It was unloaded." : "It was unloaded, but a request loads it again.";
    },
  },
  {
    label: "Forget failures",
    path: "models/forget",
    needlessIn: [],
    doing: () => "Forgetting…",
    outcome({ refitted }, model, before) {
      const changes = refitted ? differences(before.effective, model.effective) : [];
      const result = refitted
        ? `It was refitted${changes.length ? `: ${changes.join(", ")}` : ""}.`
        : isLoaded(model) && "Its settings stay as they are.";
      return `Its failures are forgotten. ${result || "Its next load plans without them."}`;
    },
  },
];

export class ModelActions {
  #steering;
  #model;
  #pending = new Set();
  #buttons = new Map(ACTIONS.map((action) => [action, button("button", action.label, () => this.#run(action))]));

  constructor(id) {
    this.#steering = new Steering(modelFacts(id));
    this.element = el("div.actions", el("div.row", [...this.#buttons.values()]), this.#steering.note.element);
  }

  update(model, { steering }) {
    this.#model = model;
    this.#steering.access = steering;
    this.element.hidden = steering === "off";
    this.#markButtons();
  }

  /** Even an action that looks needless is sent, since the page may be behind. */
  async #run(action) {
    if (this.#pending.has(action)) return;
    const before = this.#model;
    const outcome = (answer, { models }) => {
      const model = models.find(({ id }) => id === before.id);
      return model ? action.outcome(answer, model, before) : "";
    };
    this.#pending.add(action);
    this.#markButtons();
    await this.#steering.act(action.path, { model: before.id }, action.doing(before), outcome);
    this.#pending.delete(action);
    this.#markButtons();
  }

  /** Not `disabled`, which would drop the focus. */
  #markButtons() {
    for (const [action, element] of this.#buttons) {
      const isNeedless = !this.#pending.size && action.needlessIn.includes(this.#model.state);
      element.setAttribute("aria-disabled", this.#pending.has(action) || isNeedless);
    }
  }
}

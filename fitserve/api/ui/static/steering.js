// The server's limits, and the admin key with which every steering action is sent.
// The fields are made once and only ever adjusted, so that a poll disturbs no typing and no focus.

import { Refusal, keyProblem, postAction } from "./client.js";
import { Note, dropSecondClick, el, show } from "./dom.js";

const LIMITS = { max_vram: "no limit", max_ram: "no limit", margin: "auto" }; // with what an empty field means
const OFF = "Steering is off. Start the server with --admin-key to turn it on.";
const NO_ANSWER = "The connection was lost, so this may or may not have been done.";

export class Steering {
  #element;
  #onDone;
  #fields = Object.entries(LIMITS).map(([name, placeholder]) =>
    el("input", { name, placeholder, autocomplete: "off", autocapitalize: "off", spellcheck: "false" }),
  );
  #key = el("input", { type: "password", autocomplete: "off" }); // the field is the only place that holds it
  #keyLabel = el("label.admin", "Admin key", this.#key);
  #labels = this.#fields.map((field) => el("label", field.name, field));
  #form = el("form", this.#labels, el("button", "Apply limits"), this.#keyLabel);
  #inForce = el("p.quiet");
  #note = new Note();
  #applying = false;

  constructor(element, onDone) {
    this.#element = element;
    this.#onDone = onDone;
    element.append(this.#form, this.#inForce, this.#note.element);
    this.#form.addEventListener("click", dropSecondClick);
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#applyLimits();
    });
  }

  update({ steering, limits }) {
    this.#element.hidden = false;
    this.#form.hidden = steering === "off";
    this.#keyLabel.hidden = steering !== "admin_key";
    for (const field of this.#fields) follow(field, limits[field.name] ?? "");
    const set = Object.entries(limits).filter(([, value]) => value !== null);
    const inForce = set.length ? `Limits: ${set.map((pair) => pair.join(" ")).join(", ")}.` : "No limits are set.";
    const hint =
      "Write 8GiB, 80% or for each card CUDA0=0,CUDA1=8GiB. Empty a field to lift it. Changes last until a restart.";
    show(this.#inForce, `${inForce} ${steering === "off" ? OFF : hint}`);
  }

  /** Takes all that it shows or was given off the page. */
  clear() {
    this.#element.hidden = true;
    this.#key.value = "";
    for (const field of this.#fields) field.value = field.defaultValue = "";
    show(this.#inForce);
    this.#note.say();
  }

  /** Tells in `note` how it goes. Returns the server's answer if it was done. */
  async act(path, body, note, [doing, done]) {
    const needsKey = !this.#keyLabel.hidden;
    const problem = needsKey && keyProblem(this.#key.value);
    if (problem) return this.#askForKey(note, `This needs the admin key. ${problem}`);
    note.say(doing);
    try {
      const answer = await postAction(path, body, needsKey ? this.#key.value.trim() : "");
      note.say(done);
      return answer;
    } catch (error) {
      if (needsKey && error.status === 401) note.say("The server does not accept that admin key.", "problem");
      else note.say(error instanceof Refusal ? error.message : NO_ANSWER, "problem");
    } finally {
      this.#onDone();
    }
  }

  #askForKey(note, text) {
    note.say(text, "problem");
    this.#key.focus();
  }

  /** Sends only the fields that were edited, so that it does not undo what someone else has set meanwhile. */
  async #applyLimits() {
    if (this.#applying) return this.#note.say("The last change is still being applied.");
    const edited = this.#fields.filter(isEdited).map((field) => [field, field.value]);
    if (!edited.length && document.activeElement === this.#key) return this.#note.say("It is sent with each action.");
    if (!edited.length) return this.#note.say("No limit was changed.");
    const body = Object.fromEntries(edited.map(([{ name }, typed]) => [name, typed.trim() || null]));
    this.#applying = true;
    const limits = await this.act("limits", body, this.#note, ["Fitting the models…", "The limits are in force."]);
    this.#applying = false;
    for (const [field, typed] of limits ? edited : []) {
      if (field.value === typed) field.value = field.defaultValue = limits[field.name] ?? "";
    }
  }
}

function isEdited(field) {
  return field.value !== field.defaultValue;
}

/** `defaultValue` holds the server's value. */
function follow(field, value) {
  if (value === field.defaultValue) return;
  const shown = isEdited(field) ? field.value : value;
  field.defaultValue = value;
  if (field.value !== shown) field.value = shown;
}

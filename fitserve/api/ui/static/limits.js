// The form for the server's limits on memory.
// The fields are made once and only ever adjusted, so that a poll disturbs no typing and no focus.

import { dropSecondClick, el, show, withCode } from "./dom.js";
import { HOST } from "./format.js";
import { Steering } from "./steering.js";

const LIMITS = [
  { name: "max_vram", empty: "no limit", meaning: "The most to use of each GPU" },
  { name: "max_ram", empty: "no limit", meaning: "The most to use of RAM" },
  { name: "margin", empty: "auto", meaning: "Left free on each GPU and in RAM" },
];
const OFF = "Steering is off. Start the server with `--admin-key` to turn it on.";

/** The part of a limit that holds for one device, or null. The server writes `8GiB,CUDA0=0B,CUDA1=none`. */
export function limitOn(device, limit) {
  const entries = (limit?.split(",") ?? []).map((entry) => (entry.includes("=") ? entry : `=${entry}`).split("="));
  const under = (wanted) => entries.find(([name]) => name.toLowerCase() === wanted)?.[1];
  const amount = under(device.toLowerCase()) ?? under("") ?? "none";
  return amount === "none" ? null : amount;
}

export class LimitsForm {
  #element;
  #fields = LIMITS.map(({ name, empty }) => {
    const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
    return el("input", { name, id: name, placeholder: empty, "aria-describedby": `${name}-meaning`, ...plain });
  });
  #form = el(
    "form",
    LIMITS.map(({ name, meaning }, index) =>
      el(
        "div.field",
        el("label", { for: name }, name),
        this.#fields[index],
        el("span.quiet", { id: `${name}-meaning` }, meaning),
      ),
    ),
    el("button", "Apply limits"),
  );
  #inForce = el("p.quiet.aside");
  #steering = new Steering(({ limits }) => limits);
  #pending = null; // the body that was sent last, until it is answered

  constructor(element) {
    this.#element = element;
    element.append(this.#form, this.#steering.note.element, this.#inForce);
    this.#form.addEventListener("click", dropSecondClick);
    this.#form.addEventListener("input", () => this.#steering.note.dropReport());
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#apply();
    });
  }

  update({ steering, limits, models }) {
    this.#steering.access = steering;
    this.#element.hidden = false;
    this.#form.hidden = steering === "off";
    for (const field of this.#fields) follow(field, limits[field.name] ?? "");
    const set = Object.entries(limits).filter(([, value]) => value !== null);
    const listed = set.map(([name, value]) => `${name} ${value.replaceAll(",", ", ")}`).join("; ");
    const inForce = set.length ? `Limits: ${listed}.` : "No limits are set.";
    show(this.#inForce, withCode(`${inForce} ${steering === "off" ? OFF : hint(models[0]?.devices ?? [])}`));
  }

  /** Takes all that it shows or was given off the page. */
  clear() {
    this.#element.hidden = true;
    for (const field of this.#fields) field.value = field.defaultValue = "";
    show(this.#inForce);
    this.#steering.note.say();
  }

  /** Sends only the fields that were edited, so that it does not undo what someone else has set meanwhile. */
  async #apply() {
    const edited = this.#fields.filter(isEdited).map((field) => [field, field.value]);
    if (!edited.length) return this.#pending || this.#steering.note.report("No limit was changed.");
    const body = Object.fromEntries(edited.map(([{ name }, typed]) => [name, typed.trim() || null]));
    // Other limits may go while these wait for an answer to end, and take their place.
    if (isSame(body, this.#pending)) return;
    this.#pending = body;
    const limits = await this.#steering.act("limits", body, "Fitting the models…", outcome);
    if (this.#pending === body) this.#pending = null;
    for (const [field, typed] of limits ? edited : []) {
      if (field.value === typed) field.value = field.defaultValue;
    }
  }
}

function outcome(answer, { limits }) {
  if (!isSame(answer, limits)) return "";
  return Object.values(limits).some(Boolean) ? "The limits are in force." : "The limits are lifted.";
}

function hint(devices) {
  const cards = devices.filter(({ name }) => name !== HOST).map(({ name }) => name);
  const byCard = cards.length > 1 ? `, or for each card \`${cards[0]}=0, ${cards[1]}=8GiB\`` : "";
  return `Write \`8GiB\` or \`80%\`${byCard}. Empty a field to lift it. Changes last until a restart.`;
}

function isSame(one, other) {
  return JSON.stringify(one) === JSON.stringify(other);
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

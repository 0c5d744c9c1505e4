// Lines that tell how something the reader did is going. Each goes once the facts that it rests on have changed.

import { Refusal } from "./client.js";
import { el, show, withCode } from "./dom.js";
import { NoKey } from "./keys.js";

const resting = new Set();
let latest = null;

/** `status` is null while the server does not answer. */
export function dropOutdatedNotes(status) {
  latest = status;
  for (const note of resting) note.check();
}

/** Why something failed: in the server's words, or else `lost`. */
export function problemOf(error, lost) {
  return error instanceof Refusal || error instanceof NoKey ? error.message : lost;
}

export class Note {
  element = el("p.note", { role: "status" });
  #factsOf;
  #facts;
  #afterwards;

  /** `factsOf(status)` picks what this line's reports depend on, besides the server's phase. */
  constructor(factsOf) {
    this.#factsOf = factsOf;
  }

  /** It stays until something else is said. */
  say(text = "", tone = "quiet") {
    resting.delete(this);
    this.element.className = `note ${tone}`;
    show(this.element, withCode(text));
  }

  /** It stays for as long as the facts are those of the latest status. Then `afterwards` takes its place. */
  report(text, tone, afterwards = "") {
    this.say(text, tone);
    this.#afterwards = afterwards;
    this.#facts = this.#presentFacts();
    resting.add(this);
  }

  dropReport() {
    if (resting.has(this)) this.say(this.#afterwards);
  }

  check() {
    if (this.#presentFacts() !== this.#facts) this.dropReport();
  }

  #presentFacts() {
    return JSON.stringify(latest && [latest.phase, this.#factsOf(latest)]);
  }
}

/** What a report about one model depends on. Each load has its own time, so a restart shows too. */
export function modelFacts(id) {
  return ({ models }) => {
    const model = models.find((each) => each.id === id);
    return [model?.state, model?.attempts.at(-1)?.started];
  };
}

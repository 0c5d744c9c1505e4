// Sends steering actions, with the admin key where one is needed, and reports what came of them.

import { postAction } from "./client.js";
import { withKey } from "./keys.js";
import { Note, problemOf } from "./notes.js";
import { refresh } from "./polling.js";

const NO_ANSWER = "The server did not answer, so this may or may not have been done.";

/** The actions of one part of the page. They share a note, which tells of the latest. */
export class Steering {
  access = "off"; // as in /status
  #latest = 0;

  constructor(factsOf) {
    this.note = new Note(factsOf);
  }

  /** `outcome(answer, status)` words the result by the status that followed it. Returns the answer, if it was done. */
  async act(path, body, doing, outcome) {
    const turn = ++this.#latest;
    const send = (key) => {
      if (turn === this.#latest) this.note.say(doing);
      return postAction(path, body, key);
    };
    this.note.say();
    const sent = this.access === "admin_key" ? withKey("admin", send, { askFirst: true }) : send("");
    const [{ value: answer, reason: error }] = await Promise.allSettled([sent]);
    const status = await refresh();
    if (turn !== this.#latest) return answer;
    if (error) this.note.report(problemOf(error, NO_ANSWER), "problem");
    else this.note.report(status ? outcome(answer, status) : "");
    return answer;
  }
}

// A box to try a prompt.

import { streamChat } from "./client.js";
import { button, el } from "./dom.js";
import { count, duration } from "./format.js";
import { Note, modelFacts, problemOf } from "./notes.js";
import { refresh } from "./polling.js";

const MOST_TOKENS = 1024;

export class PromptBox {
  #model;
  #running = null;
  #input = el("textarea", { rows: 1, "aria-label": "Prompt", placeholder: "Ask something" });
  // Stop never takes Send's place, so that a second click cannot undo the first.
  #stop = button("button", "Stop", () => this.stop());
  #form = el("div.row", this.#input, this.#stop, button("button.primary", "Send", () => this.#send()));
  #reasoning = el("span.quiet.reasoning");
  #content = el("span");
  #answer = el("div.answer", { tabindex: 0, role: "group", "aria-label": "Answer" }, this.#reasoning, this.#content);
  #note;

  constructor(model) {
    this.#model = model;
    this.#note = new Note(modelFacts(model));
    this.element = el("section.prompt", el("h3", "Try a prompt"), this.#form, this.#answer, this.#note.element);
    this.#input.addEventListener("input", () => this.#note.dropReport());
    this.#answer.hidden = this.#stop.hidden = true;
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) this.#send();
    });
  }

  stop() {
    this.#running?.abort();
  }

  async #send() {
    if (this.#running) return this.#note.say("Not sent: an answer is still coming. Wait for it, or press Stop.");
    const prompt = this.#input.value.trim();
    if (!prompt) {
      this.#note.report("Type a prompt first.");
      return this.#input.focus();
    }
    this.#running = new AbortController();
    this.#stop.hidden = false;
    this.#reasoning.textContent = this.#content.textContent = "";
    this.#answer.hidden = true;
    this.#note.say("Waiting for the first token…");
    try {
      this.#note.say(await this.#stream(prompt));
    } catch (error) {
      await this.#tellWhyItEnded(error);
    } finally {
      this.#running = null;
      if (document.activeElement === this.#stop) this.#input.focus();
      this.#stop.hidden = true;
    }
  }

  /** The reason may pass, as a stopping server does. That an answer broke off stays true. */
  async #tellWhyItEnded(error) {
    if (this.#running.signal.aborted) return this.#note.say("Stopped.");
    const problem = problemOf(error, "The connection to the server was lost.");
    await refresh();
    this.#note.report(problem, "problem", this.#answer.hidden ? "" : "This answer broke off.");
  }

  /** Shows the answer as it comes, and returns a line about it. */
  async #stream(prompt) {
    const body = { model: this.#model, messages: [{ role: "user", content: prompt }], max_tokens: MOST_TOKENS };
    const started = performance.now();
    let tokens = 0;
    let cutShort = false;
    for await (const { choices, usage } of streamChat(body, this.#running.signal)) {
      if (usage) tokens = usage.completion_tokens;
      for (const { delta, finish_reason: finish } of choices) {
        if (delta.content || delta.reasoning_content) this.#append(delta);
        cutShort ||= finish === "length";
      }
    }
    const seconds = (performance.now() - started) / 1000;
    return `${count(tokens, "token")} in ${duration(seconds)}${cutShort ? ", cut off at the limit" : ""}`;
  }

  #append({ content, reasoning_content: reasoning }) {
    const answer = this.#answer;
    if (answer.hidden) this.#note.say("Generating…");
    answer.hidden = false;
    const following = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 24;
    if (reasoning) this.#reasoning.append(reasoning);
    if (content) this.#content.append(content);
    if (following) answer.scrollTop = answer.scrollHeight;
  }
}

// A box to try a prompt.

import { Refusal, streamChat } from "./client.js";
import { el } from "./dom.js";
import { count, duration } from "./format.js";

const MOST_TOKENS = 1024;

export class PromptBox {
  #model;
  #running = null;
  #input = el("textarea", { rows: 1, "aria-label": "Prompt", placeholder: "Ask something, then press Enter" });
  #button = el("button.primary", "Send");
  #reasoning = el("span.quiet.reasoning");
  #content = el("span");
  #answer = el("div.answer", { tabindex: 0, role: "group", "aria-label": "Answer" }, this.#reasoning, this.#content);
  #note = el("p.quiet", { role: "status" });
  #form = el("form.row", this.#input, this.#button);
  element = el("section.prompt", el("h3", "Try a prompt"), this.#form, this.#answer, this.#note);

  constructor(model) {
    this.#model = model;
    this.#answer.hidden = true;
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.stop();
      else this.#send();
    });
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) this.#send();
    });
  }

  stop() {
    this.#running?.abort();
  }

  async #send() {
    const prompt = this.#input.value.trim();
    if (!prompt) return this.#input.focus();
    this.#running = new AbortController();
    this.#button.textContent = "Stop";
    this.#reasoning.textContent = this.#content.textContent = "";
    this.#answer.hidden = true;
    this.#say("Waiting for the first token…");
    try {
      this.#say(await this.#stream(prompt));
    } catch (error) {
      if (this.#running.signal.aborted) this.#say("Stopped.");
      else this.#say(error instanceof Refusal ? error.message : "The connection to the server was lost.", "problem");
    } finally {
      this.#running = null;
      this.#button.textContent = "Send";
    }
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
    if (answer.hidden) this.#say("Writing…");
    answer.hidden = false;
    const following = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 24;
    if (reasoning) this.#reasoning.append(reasoning);
    if (content) this.#content.append(content);
    if (following) answer.scrollTop = answer.scrollHeight;
  }

  #say(text, tone = "quiet") {
    this.#note.className = tone;
    this.#note.textContent = text;
  }
}

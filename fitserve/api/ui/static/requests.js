// The requests that are running or waiting.

import { el } from "./dom.js";
import { count, duration, number } from "./format.js";

const MOST_SHOWN = 8;
const AWAITED = {
  slot: "a free slot",
  load: "the model to load",
  replay: "the model to be back",
  context: "the context to grow",
  kv_cache: "room in the KV cache",
  reader: "its client to read them",
  engine: "the engine's next step",
};

export function requestsView(model) {
  const { requests, requests_running: running, requests_waiting: waiting } = model;
  const waitingLast = [...requests].sort((a, b) => (a.state === "waiting") - (b.state === "waiting"));
  const cache = model.kv_cache_usage > 0 ? ` · KV cache ${number(100 * model.kv_cache_usage)}% full` : "";
  return [
    el("h3", "Requests"),
    el("p.quiet", running + waiting ? `${running} running · ${waiting} waiting${cache}` : "None right now."),
    el("ul.requests", waitingLast.slice(0, MOST_SHOWN).map(requestView)),
    requests.length > MOST_SHOWN && el("p.quiet", `and ${requests.length - MOST_SHOWN} more`),
  ];
}

function requestView(request) {
  const { id, state, prompt_read: value, prompt_tokens: max } = request;
  return el(
    "li",
    el("div.row", el("span", inWords(request)), el("span.quiet", duration(request.seconds))),
    state !== "waiting" && el(`progress.${state}`, { value, max, "aria-label": "Prefill" }),
    el("code.quiet", id),
  );
}

function inWords({ state, waits_for: waitsFor, prompt_read: read, prompt_tokens, answer_tokens, tokens_per_second }) {
  const [prompt, written] = [count(prompt_tokens, "token"), count(answer_tokens, "token")];
  if (state === "writing") return `Decoding: ${written} at ${number(tokens_per_second, 1)}/s`;
  if (state === "reading" && answer_tokens) return `Prefill again, to go on after the ${written} generated`;
  if (state === "reading") return `Prefill: ${number(read)} of ${prompt}`;
  if (waitsFor === "engine" && !answer_tokens) return `Starting the prefill of ${prompt}`;
  const awaited = AWAITED[waitsFor];
  if (answer_tokens) return `Paused with ${written} generated and kept. Waiting for ${awaited}`;
  return `Waiting for ${awaited}${prompt_tokens ? `, with a prompt of ${prompt}` : ""}`;
}

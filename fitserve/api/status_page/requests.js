// The requests that are running or waiting.

import { el } from "./dom.js";
import { count, duration, number } from "./format.js";

const MOST_SHOWN = 8;

export function requestsView(model) {
  const { requests, requests_running: running, requests_waiting: waiting } = model;
  const waitingLast = [...requests].sort((a, b) => (a.state === "waiting") - (b.state === "waiting"));
  const cache = model.kv_cache_usage > 0 ? ` · cache ${number(100 * model.kv_cache_usage)}% full` : "";
  return [
    el("h3", "Requests"),
    el("p.quiet", running + waiting ? `${running} running · ${waiting} waiting${cache}` : "None right now."),
    el("ul.requests", waitingLast.slice(0, MOST_SHOWN).map(requestView)),
    requests.length > MOST_SHOWN && el("p.quiet", `and ${requests.length - MOST_SHOWN} more`),
  ];
}

function requestView(request) {
  const { id, state, prompt_read: read, prompt_tokens: prompt, answer_tokens: written } = request;
  const progress = {
    waiting: `Waiting with a prompt of ${count(prompt, "token")}`,
    reading: `Reading ${number(read)} of ${count(prompt, "token")}`,
    writing: `Writing: ${count(written, "token")} at ${number(request.tokens_per_second, 1)}/s`,
  }[state];
  return el(
    "li",
    el("div.row", el("span", progress), el("span.quiet", duration(request.seconds))),
    el(`progress.${state}`, { value: read, max: prompt, "aria-label": "Share of the prompt that has been read" }),
    el("code.quiet", id),
  );
}

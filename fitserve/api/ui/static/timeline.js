// The timeline: tries at loading, and the unloads and refits between them.

import { el } from "./dom.js";
import { causeName, clock, duration, number, settingValue, size } from "./format.js";
import { ON_THE_CPU } from "./settings.js";

const LATEST_SHOWN = 4;
const OUTCOMES = {
  loading: ["Loading", "busy"],
  loaded: ["Loaded", "good"],
  failed: ["Failed", "bad"],
  crashed: ["Crashed", "bad"],
};
const HAPPENINGS = {
  unloaded: "Unloaded",
  evicted: "Evicted",
  comeback: "Comeback",
  longer_prompt: "Refit for a longer context",
  newcomer: "Refit to make room for another model",
  limit: "Refit for a limit",
};
const BUFFERS = {
  compute: "the compute buffer",
  kv_cache: "the KV cache",
  recurrent_state: "the recurrent state",
  weights: "the weights",
  output: "the output buffer",
  pinned_host: "pinned host memory",
  projector: "the projector",
};
const MISHAPS = {
  estimate: "The settings need more memory than is free",
  guesses: "Ran out of memory while verifying draft tokens",
  head: "The prediction head does not work",
  draft: "The draft model crashed",
  spill: "The card spilled into system memory",
  buffer_limit: "One buffer was over the backend's limit",
  runtime_oom: "Ran out of memory while computing",
  oom_killed: "Killed for lack of memory",
  graph_split: "The engine could not split its graph between devices",
  graph_realloc: "A graph outgrew its reservation",
  bad_output: "The output was not finite",
  device_lost: "A device was lost",
  rpc: "A remote device went away",
  not_memory: "A problem that smaller settings cannot cure",
  unknown: "The worker stopped for a reason that no rule names",
};

export function timelineView({ attempts, happenings, refit_pauses: pauses }) {
  // A refit comes before the attempt that it starts, and the sort is stable.
  const entries = [
    ...happenings.map((happening) => [happening.at, happeningView(happening, pauses)]),
    ...attempts.map((attempt) => [attempt.started, attemptView(attempt)]),
  ]
    .sort(([a], [b]) => a - b)
    .map(([, entry]) => entry);
  if (!entries.length) return [el("h3", "Timeline"), el("p.quiet", "Nothing yet.")];
  const earlier = entries.slice(0, -LATEST_SHOWN);
  return [
    el("h3", "Timeline"),
    earlier.length > 0 &&
      el("details.more", el("summary", `${number(earlier.length)} earlier`), el("ol.timeline", earlier)),
    el("ol.timeline", entries.slice(-LATEST_SHOWN)),
  ];
}

/** A refit's pause is noted when it ends, and before the next refit begins. */
function happeningView({ at, kind, why }, pauses) {
  const pause = pauses.find((each) => each.reason === kind && each.at > at);
  const paused = pause && el("span.badge.busy", `paused ${duration(pause.seconds)}`);
  const heading = el("div.row", el("strong", HAPPENINGS[kind]), paused, timeView(at));
  return el("li.idle", heading, el("p", why.replaceAll(" -> ", " → ")));
}

function timeView(unixTime, seconds = 0) {
  const date = new Date(unixTime * 1000);
  return el("time.quiet", { datetime: date.toISOString() }, clock(date), seconds > 0 && ` · ${duration(seconds)}`);
}

function attemptView({ outcome, started, seconds, settings, failure, fallbacks }) {
  const [label, tone] = OUTCOMES[outcome];
  const summary = ["context", "ubatch", "gpu_layers", ...ON_THE_CPU.filter((name) => settings[name]), "kv_type"]
    .map((name) => `${name}\u00a0${settingValue(name, settings[name])}`)
    .join(" · ");
  const cause = failure && el("code.badge.bad", causeName(failure.cause));
  return el(
    `li.${tone}`,
    el("div.row", el("strong", label), cause, timeView(started, seconds)),
    el("p.quiet", summary),
    fallbacks.length > 0 && el("div.row", fallbacks.map(fallbackView)),
    failure && el("p", inWords(failure)),
    failure?.words && el("pre", { tabindex: 0, role: "group", "aria-label": "The engine's words" }, failure.words),
  );
}

function fallbackView({ cause, setting, before, after }) {
  const text = `${setting} ${settingValue(setting, before)} → ${settingValue(setting, after)}`;
  return el("code.badge.warn", `${text} (${causeName(cause)})`);
}

function inWords({ cause, device, bytes }) {
  if (cause in BUFFERS) {
    return `Could not allocate ${bytes ? `${size(bytes)} for ` : ""}${BUFFERS[cause]}${device ? ` on ${device}` : ""}.`;
  }
  return `${MISHAPS[cause] ?? "The engine failed"}${device ? ` (${device})` : ""}.`;
}

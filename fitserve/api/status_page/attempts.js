// The timeline of tries at loading.

import { el } from "./dom.js";
import { clock, count, duration, size } from "./format.js";
import { settingValue } from "./settings.js";

const LATEST_SHOWN = 4;
const OUTCOMES = {
  loading: ["Loading", "busy"],
  loaded: ["Loaded", "good"],
  failed: ["Failed", "bad"],
  crashed: ["Crashed", "bad"],
};
const BUFFERS = {
  compute: "the workspace",
  kv_cache: "the cache",
  recurrent_state: "the recurrent state",
  weights: "the weights",
  output: "the output buffer",
  pinned_host: "pinned host memory",
  projector: "the projector",
};
const MISHAPS = {
  buffer_limit: "One buffer was over the backend's limit",
  runtime_oom: "Ran out of memory while computing",
  oom_killed: "Killed for lack of memory",
  graph_split: "The engine could not split its graph between devices",
  graph_realloc: "A graph outgrew its reservation",
  bad_output: "The output was not finite",
  device_lost: "A device was lost",
  rpc: "A remote device went away",
  not_memory: "A problem that smaller settings cannot cure",
};

export function attemptsView({ attempts }) {
  if (!attempts.length) return [el("h3", "Attempts"), el("p.quiet", "None yet.")];
  const timeline = (some) => el("ol.timeline", some.map(attemptView));
  const earlier = attempts.slice(0, -LATEST_SHOWN);
  return [
    el("h3", "Attempts"),
    earlier.length > 0 &&
      el("details.more", el("summary", count(earlier.length, "earlier attempt")), timeline(earlier)),
    timeline(attempts.slice(-LATEST_SHOWN)),
  ];
}

function attemptView({ outcome, started, seconds, settings, failure, fallbacks }) {
  const [label, tone] = OUTCOMES[outcome];
  const date = new Date(started * 1000);
  const summary = ["context", "ubatch", "gpu_layers", "kv_type"]
    .map((name) => `${name}\u00a0${settingValue(name, settings[name])}`)
    .join(" · ");
  return el(
    `li.${tone}`,
    el(
      "div.row",
      el("strong", label),
      failure && el("code.badge.bad", failure.cause),
      el("time.quiet", { datetime: date.toISOString() }, clock(date), seconds > 0 && ` · ${duration(seconds)}`),
    ),
    el("p.quiet", summary),
    fallbacks.length > 0 && el("div.row", fallbacks.map(fallbackView)),
    failure && el("p", inWords(failure)),
    failure?.words && el("pre", { tabindex: 0, role: "group", "aria-label": "The engine's words" }, failure.words),
  );
}

function fallbackView({ cause, setting, before, after }) {
  const text = `${setting} ${settingValue(setting, before)} → ${settingValue(setting, after)}`;
  return el("code.badge.warn", `${text} (${cause})`);
}

function inWords({ cause, device, bytes }) {
  if (cause in BUFFERS) {
    return `Could not allocate ${bytes ? `${size(bytes)} for ` : ""}${BUFFERS[cause]}${device ? ` on ${device}` : ""}.`;
  }
  return `${MISHAPS[cause] ?? "The worker stopped for a reason that no rule names"}${device ? ` (${device})` : ""}.`;
}

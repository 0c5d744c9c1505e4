// The settings in force. Each one that changed is marked, and has one reason.

import { el, table } from "./dom.js";
import { settingValue } from "./format.js";
import { isServing } from "./memory.js";

const ALWAYS_SHOWN = ["context", "ubatch", "gpu_layers", "kv_type", "parallel"];

export function settingsView(model) {
  const values = model.effective ?? model.attempts.at(-1)?.settings;
  if (!values) return [el("h3", "Settings"), el("p.quiet", "They are chosen when the model loads.")];
  const settings = Object.entries(values).map(([name, value]) => ({ name, value, change: changeOf(name, model) }));
  const matters = ({ name, change }) => ALWAYS_SHOWN.includes(name) || change;
  const unproven = model.state === "failed" ? "Last tried" : "Planned";
  const proven = isServing(model) ? "Effective" : "Last used";
  const headings = ["Setting", model.effective ? proven : unproven];
  const rest = settings.filter((setting) => !matters(setting));
  return [
    el("h3", "Settings"),
    table(headings, settings.filter(matters).map(rows)),
    el("details.more", el("summary", `${rest.length} more settings`), table(headings, rest.map(rows))),
  ];
}

/** What it was and why it changed. The old value is as often a default as a user's, so it is not called requested. */
function changeOf(name, { changes, requested: first, effective }) {
  const change = changes.find(({ setting }) => setting === name);
  if (change) return { from: change.requested, reason: change.reason };
  if (!first || !effective || settingValue(name, first[name]) === settingValue(name, effective[name])) return null;
  // The server lists every choice. What is left was not chosen.
  const reason = name === "prompt_cache" ? "more RAM is free" : "follows from the other settings";
  return { from: first[name], reason };
}

function rows({ name, value, change }) {
  const [heading, text] = [el("th", { scope: "row" }, el("code", name)), settingValue(name, value)];
  if (!change) return el("tr", heading, el("td", text));
  return [
    el("tr.changed", heading, el("td", el("span.quiet", `${settingValue(name, change.from)} → `), el("b", text))),
    el("tr.changed.reason", el("td", { colspan: 2 }, change.reason)),
  ];
}

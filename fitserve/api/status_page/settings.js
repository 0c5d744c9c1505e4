// Requested against effective settings.

import { el, table } from "./dom.js";
import { number, size } from "./format.js";
import { isLoaded } from "./memory.js";

const ALWAYS_SHOWN = ["context", "ubatch", "gpu_layers", "kv_type", "parallel"];

export function settingValue(name, value) {
  if (value === null) return "none";
  if (typeof value === "boolean") return value ? "on" : "off";
  if (Array.isArray(value)) return value.join(", ") || "none";
  if (name.endsWith("_cache")) return size(value);
  return Number.isInteger(value) ? number(value) : String(value);
}

export function settingsView(model) {
  const known = model.effective ?? model.requested;
  if (!known) return [el("h3", "Settings"), el("p.quiet", "They are chosen when the model loads.")];
  const settings = Object.keys(known).map((name) => compare(name, model));
  const matters = ({ name, changed, reason }) => ALWAYS_SHOWN.includes(name) || (changed && reason);
  const headings = ["Setting", "Requested", isLoaded(model) || !model.effective ? "Effective" : "Last used"];
  const rest = settings.filter((setting) => !matters(setting));
  return [
    el("h3", "Settings"),
    table(headings, settings.filter(matters).map(rows)),
    el("details.more", el("summary", `${rest.length} more settings`), table(headings, rest.map(rows))),
  ];
}

function compare(name, model) {
  const change = model.changes.find(({ setting }) => setting === name);
  const text = (settings) => (settings ? settingValue(name, settings[name]) : "–");
  const [requested, effective] = [text(model.requested), text(model.effective)];
  const changed = Boolean(model.requested && model.effective) && requested !== effective;
  const fallback = model.attempts.flatMap(({ fallbacks }) => fallbacks).findLast(({ setting }) => setting === name);
  const reasons = [change?.reason];
  const inForce = changed && fallback && settingValue(name, fallback.after) === effective;
  if (inForce && fallback.cause !== "estimate") reasons.push(`after a failure (${fallback.cause})`);
  // An automatic setting is "requested" as first planned, which may already be less than the most.
  if (change && !changed) reasons.unshift(`down from ${settingValue(name, change.requested)}`);
  return { name, requested, effective, changed, reason: reasons.filter(Boolean).join(", ") };
}

function rows({ name, requested, effective, changed, reason }) {
  const row = changed && reason ? "tr.changed" : "tr";
  return [
    el(row, el("th", { scope: "row" }, el("code", name)), el("td", requested), el("td", effective)),
    reason && el(`${row}.reason`, el("td", { colspan: 3 }, reason)),
  ];
}

// The settings in force. Each one that changed is marked, and has one reason.

import { el, table } from "./dom.js";
import { causeName, count, number, settingValue } from "./format.js";
import { isServing } from "./memory.js";

const ALWAYS_SHOWN = ["context", "ubatch", "gpu_layers", "kv_type", "parallel"];
export const ON_THE_CPU = ["cpu_ffn_layers", "cpu_moe_layers"]; // shown if set, since gpu_layers hides them

export function settingsView(model) {
  const values = model.effective ?? model.attempts.at(-1)?.settings;
  if (!values) return [el("h3", "Settings"), el("p.quiet", "They are chosen when the model loads.")];
  const settings = Object.entries(values).map(([name, value]) => ({ name, value, change: changeOf(name, model) }));
  const matters = ({ name, value, change }) =>
    ALWAYS_SHOWN.includes(name) || (ON_THE_CPU.includes(name) && value > 0) || change;
  const unproven = model.state === "failed" ? "Last tried" : "Planned";
  const proven = isServing(model) ? "Effective" : "Last used";
  const headings = ["Setting", model.effective ? proven : unproven];
  const rest = settings.filter((setting) => !matters(setting));
  return [
    el("h3", "Settings"),
    isServing(model) &&
      model.effective &&
      el("div.gist", el("p", contextInWords(model)), el("p", weightsInWords(model))),
    table(headings, settings.filter(matters).map(rows)),
    el("details.more", el("summary", `${rest.length} more settings`), table(headings, rest.map(rows))),
  ];
}

/** Where the weights are, in a few words. Nothing if the number of layers is not known. */
export function placement({ effective, layers }) {
  if (!effective.gpu_layers || !effective.devices.length) return "on the CPU";
  if (ON_THE_CPU.some((name) => effective[name]) || effective.gpu_layers < layers) return "partly on the CPU";
  return layers ? `all on the ${effective.devices.length > 1 ? "GPUs" : "GPU"}` : "";
}

/** As in `kv_type q8_0 → f16`, for each setting that differs. */
export function differences(before, after) {
  const texts = (name) => [before, after].map((settings) => settingValue(name, settings[name]));
  const changed = Object.keys((before && after) ?? {}).filter((name) => new Set(texts(name)).size > 1);
  return changed.map((name) => `${name} ${texts(name).join(" → ")}`);
}

function contextInWords({ effective: { context }, reachable_context: reachable }) {
  const rest = reachable > context ? `, ${number(reachable)} reachable. It grows on demand.` : " and reachable.";
  return [el("b", "Context: "), `${number(context)} tokens allocated${rest}`];
}

function weightsInWords({ effective, layers }) {
  const { gpu_layers: onGpus, devices, cpu_ffn_layers: ffn, cpu_moe_layers: experts } = effective;
  const lead = el("b", "Weights: ");
  if (!onGpus || !devices.length) return [lead, "all on the CPU."];
  const onCpu = [
    onGpus < layers && count(layers - onGpus, "whole layer"),
    ffn && `the feed-forward weights of ${count(ffn, "layer")}`,
    experts && `the experts of ${count(experts, "layer")}`,
  ].filter(Boolean);
  const cards = devices.join(", ");
  if (onCpu.length) return [lead, `${onCpu.join(" and ")} on the CPU, the rest on ${cards}.`];
  return [lead, `${layers ? "all " : ""}${count(onGpus, "layer")} on ${cards}.`];
}

/** What it was and why it changed. The old value is as often a default as a user's, so it is not called requested. */
function changeOf(name, { changes, requested: first, effective }) {
  const change = changes.find(({ setting }) => setting === name);
  if (change) return { from: change.requested, reason: change.reason.replace(/(?<=\()\w+(?=\))/, causeName) };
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

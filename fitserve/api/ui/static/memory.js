// A bar for each device's memory.

import { el } from "./dom.js";
import { HOST, duration, size } from "./format.js";
import { limitOn } from "./limits.js";

const NO_USAGE = { weights: 0, cache: 0, compute: 0, mapped: 0, scratch: 0, driver: 0 };
const SUREST_FIRST = ["weights", "driver", "cache", "scratch", "compute"];
const OLD_READING_SECONDS = 5;
const REGRESSED_BUFFERS = { weights: "Weights", cache: "KV cache", compute: "Compute buffer" };

export function memoryView(model, { models, limits }) {
  return [el("h3", "Memory"), model.devices.map((device) => deviceView(device, model, models, limits))];
}

export function regressionsView({ regressions, engine }) {
  if (!regressions.length) return null;
  const growth = ({ device, buffer, before, after }) =>
    el("li", `${REGRESSED_BUFFERS[buffer]} on ${device}: ${size(before)} → ${size(after)}`);
  return el(
    "div.notice.warn",
    el("strong", "Engine regression. "),
    `The same settings need more memory under engine ${engine} than under ${regressions[0].engine_before}.`,
    el("ul", regressions.map(growth)),
  );
}

/** Whether its worker holds the model and answers. */
export function isServing(model) {
  return model.state === "ready" || model.state === "unloading";
}

/** It counts as loaded through a reload too. */
export function isLoaded(model) {
  return isServing(model) || model.state === "refitting" || model.state === "recovering";
}

function deviceView(device, model, models, limits) {
  const parts = partsOf(device, model, models).filter(({ kind, bytes }) => bytes > 0 || kind === "free");
  const budget = device.budget > 0 && isLoaded(model) ? `budget ${size(device.budget)} of ` : "";
  const age = device.reading_age >= OLD_READING_SECONDS ? `read ${duration(device.reading_age)} ago · ` : "";
  const segment = ({ kind, label, bytes }) =>
    el(`span.${kind}`, { style: `flex-grow: ${(1000 * bytes) / device.total}`, title: `${label}: ${size(bytes)}` });
  const entry = ({ kind, label, bytes }) => el("li", el(`span.swatch.${kind}`), `${label} `, el("b", size(bytes)));
  return el(
    "figure.device",
    el(
      "figcaption",
      el("span", el("strong", device.name), " ", el("span.quiet", device.description), limitsView(device, limits)),
      el("span.quiet", age + budget + size(device.total)),
    ),
    el("div.bar", { "aria-hidden": "true" }, parts.filter(({ bytes }) => bytes > 0).map(segment)),
    el("ul.legend", parts.map(entry)),
    device.unusable > 0 && el("p.quiet.aside", "Unusable memory was reported as free, but refused when asked for."),
  );
}

function limitsView({ name: device }, limits) {
  return [device === HOST ? "max_ram" : "max_vram", "margin"].map((name) => {
    const amount = limitOn(device, limits[name]);
    return amount && [" ", el("code.badge.busy", `${name}\u00a0${amount}`)];
  });
}

/** They add up to the device's size. */
function partsOf(device, model, models) {
  const { total, free, unusable, other_programs: otherPrograms } = device;
  const ours = Math.max(0, total - free - unusable - otherPrograms);
  const held = shareOut(ours, models.map((holder) => usage(holder, device)));
  const own = held[models.indexOf(model)];
  const allModels = sum(held.flatMap(Object.values));
  // The OS counts mapped weights as free, since it can take their pages back.
  const mapped = Math.min(usage(model, device).mapped, free);
  return [
    { kind: "weights", label: "Weights", bytes: own.weights },
    { kind: "mapped", label: "Weights mapped from disk", bytes: mapped },
    { kind: "cache", label: "KV cache", bytes: own.cache },
    { kind: "workspace", label: "Compute buffer", bytes: own.compute },
    { kind: "other-models", label: "Other models", bytes: allModels - sum(Object.values(own)) },
    { kind: "driver", label: "Driver and scratch", bytes: own.driver + own.scratch },
    { kind: "processes", label: "Server processes", bytes: ours - allModels },
    { kind: "other-programs", label: "Other programs", bytes: otherPrograms },
    { kind: "unusable", label: "Unusable", bytes: unusable },
    { kind: "free", label: "Free", bytes: free - mapped },
  ];
}

/** Cuts what the models allocated to the `bytes` that they hold: a page that was never touched takes no memory. */
function shareOut(bytes, usages) {
  const held = usages.map(() => ({}));
  for (const buffer of SUREST_FIRST) {
    usages.forEach((allocated, index) => {
      held[index][buffer] = Math.min(allocated[buffer], bytes);
      bytes -= held[index][buffer];
    });
  }
  return held;
}

/** With `weights` less those that are mapped. After a crash, or during a refit, the last load's memory is gone. */
function usage(model, device) {
  const latest = model.attempts.at(-1);
  const actual = isLoaded(model) && latest?.outcome === "loaded" ? latest.actual : [];
  const found = actual.find((allocated) => allocated.device === device.name) ?? NO_USAGE;
  const mapped = device.name === HOST ? found.mapped : 0;
  return { ...found, weights: found.weights - mapped, mapped };
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

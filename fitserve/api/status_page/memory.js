// A bar for each device's memory.

import { el } from "./dom.js";
import { size } from "./format.js";

const HOST = "CPU";
const NO_USAGE = { weights: 0, cache: 0, compute: 0, mapped: 0, scratch: 0, driver: 0 };
const REGRESSED_BUFFERS = { weights: "Weights", cache: "Cache", compute: "Workspace" };

export function memoryView(model, models) {
  return [el("h3", "Memory"), model.devices.map((device) => deviceView(device, model, models))];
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

export function isLoaded(model) {
  return model.state === "ready" || model.state === "recovering";
}

function deviceView(device, model, models) {
  const parts = partsOf(device, model, models).filter(({ kind, bytes }) => bytes > 0 || kind === "free");
  const budget = device.budget > 0 && isLoaded(model) ? `budget ${size(device.budget)} of ` : "";
  const segment = ({ kind, label, bytes }) =>
    el(`span.${kind}`, { style: `flex-grow: ${(1000 * bytes) / device.total}`, title: `${label}: ${size(bytes)}` });
  const entry = ({ kind, label, bytes }) => el("li", el(`span.swatch.${kind}`), `${label} `, el("b", size(bytes)));
  return el(
    "figure.device",
    el(
      "figcaption",
      el("span", el("strong", device.name), " ", el("span.quiet", device.description)),
      el("span.quiet", budget + size(device.total)),
    ),
    el("div.bar", { "aria-hidden": "true" }, parts.filter(({ bytes }) => bytes > 0).map(segment)),
    el("ul.legend", parts.map(entry)),
  );
}

function partsOf(device, model, models) {
  const own = usage(model, device);
  const others = sum(models.filter((other) => other !== model).map((other) => held(usage(other, device))));
  // The OS counts mapped weights as free, since it can take their pages back.
  const mapped = Math.min(own.mapped, device.free);
  const ours = device.total - device.free - device.other_programs;
  return [
    { kind: "weights", label: "Weights", bytes: own.weights - own.mapped },
    { kind: "mapped", label: "Weights mapped from disk", bytes: mapped },
    { kind: "cache", label: "Cache", bytes: own.cache },
    { kind: "workspace", label: "Workspace", bytes: own.compute },
    { kind: "other-models", label: "Other models", bytes: others },
    { kind: "processes", label: "Server processes", bytes: device.name === HOST ? ours - held(own) - others : 0 },
    { kind: "processes", label: "Driver and scratch", bytes: own.driver + own.scratch },
    { kind: "other-programs", label: "Other programs", bytes: device.other_programs },
    { kind: "free", label: "Free", bytes: device.free - mapped },
  ];
}

function usage(model, device) {
  const load = isLoaded(model) ? model.attempts.findLast(({ outcome }) => outcome === "loaded") : undefined;
  const found = load?.actual.find((each) => each.device === device.name) ?? NO_USAGE;
  return device.name === HOST ? found : { ...found, mapped: 0 };
}

function held({ weights, cache, compute, mapped, scratch, driver }) {
  return weights + cache + compute + scratch + driver - mapped;
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

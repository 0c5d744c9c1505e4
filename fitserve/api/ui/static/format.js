// Numbers as people read them.

export const HOST = "CPU";

const MIB = 2 ** 20;
const GIB = 2 ** 30;

export function number(value, decimals = 0) {
  return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function size(bytes) {
  if (bytes >= GIB) return `${number(bytes / GIB, 1)}\u00a0GiB`;
  return `${bytes > 0 && bytes < MIB ? "<1" : number(bytes / MIB)}\u00a0MiB`;
}

export function duration(seconds) {
  if (seconds < 0.1) return "<0.1\u00a0s";
  if (seconds < 60) return `${number(seconds, 1)}\u00a0s`;
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)}\u00a0h ${Math.floor(seconds / 60) % 60}\u00a0min`;
  return `${Math.floor(seconds / 60)}\u00a0min ${Math.floor(seconds % 60)}\u00a0s`;
}

export function settingValue(name, value) {
  if (value === null) return "none";
  if (typeof value === "boolean") return value ? "on" : "off";
  if (Array.isArray(value)) return value.join(", ") || "none";
  if (name.endsWith("_cache")) return size(value);
  return Number.isInteger(value) ? number(value) : String(value);
}

/** Failures have the names of /status and the metrics, but for one that the field has a better name for. */
export function causeName(cause) {
  return cause === "guesses" ? "speculative decoding" : cause;
}

export function clock(date) {
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { dateStyle: today ? undefined : "medium", timeStyle: "medium" });
}

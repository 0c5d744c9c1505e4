// Talks to the server.

import { keepKey, keys, withKey } from "./keys.js";

const STATUS_TIMEOUT_MS = 8000;

export class Refusal extends Error {
  constructor(message, status, hadKey) {
    super(message);
    this.status = status;
    this.hadKey = hadKey;
  }
}

let untriedKey = "";
let statusKey = keys.api; // the one that opened the page, which a mistyped key for an action must not replace

/** Takes a key that was typed to unlock the page, or none. The next status tells which of the two keys it is. */
export function tryKey(key) {
  [untriedKey, statusKey] = [key, ""];
}

export function neededAKey() {
  return statusKey !== "";
}

export async function fetchStatus() {
  const key = untriedKey || statusKey;
  const response = await request("status?cards=read", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) }, key);
  const status = await response.json();
  if (key && key === untriedKey) {
    keepKey(status.is_admin ? "admin" : "api", key);
    [untriedKey, statusKey] = ["", key];
  }
  return status;
}

/** Resolves once the action is done. */
export async function postAction(path, body, adminKey) {
  return (await request(path, posting(body), adminKey)).json();
}

/** Yields each chunk of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await withKey("api", (key) => request("v1/chat/completions", { ...posting(streamed), signal }, key));
  for await (const line of lines(response.body)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Refusal(chunk.error.message);
    yield chunk;
  }
  throw new Error("The stream ended early.");
}

function posting(body) {
  return { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
}

async function request(path, options, bearer) {
  // fetch throws on characters outside Latin-1, which would make a mistyped key look like an outage.
  const bytes = String.fromCharCode(...new TextEncoder().encode(bearer));
  const headers = { ...options.headers, ...(bearer && { authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The answer had HTTP status ${response.status}.`;
  throw new Refusal(message, response.status, Boolean(bearer));
}

async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const finished = (unfinished + part.value).split("\n");
    unfinished = finished.pop();
    yield* finished;
  }
}

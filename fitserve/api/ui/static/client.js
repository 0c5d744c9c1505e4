// Talks to the server, with the API key if there is one.

const KEY_NAME = "fitserve-api-key";
const STATUS_TIMEOUT_MS = 8000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_NAME)) ?? "";

export function hasKey() {
  return key !== "";
}

export function setKey(value) {
  key = value;
  withStorage((storage) => (value ? storage.setItem(KEY_NAME, value) : storage.removeItem(KEY_NAME)));
}

/** Why `typed` cannot be a key, or nothing. */
export function keyProblem(typed) {
  if (!typed.trim()) return typed ? "A key cannot be only spaces." : "Type the key first.";
  return /\p{Cc}/u.test(typed.trim()) ? "A key cannot hold control characters. Copy it again." : "";
}

export async function fetchStatus() {
  const response = await request("status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  return response.json();
}

/** Resolves once the action is done. An API key never steers, so it is not sent. */
export async function postAction(path, body, adminKey) {
  return (await request(path, posting(body), adminKey)).json();
}

/** Yields each chunk of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", { ...posting(streamed), signal });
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

async function request(path, options, bearer = key) {
  // fetch throws on characters outside Latin-1, which would make a mistyped key look like an outage.
  const bytes = String.fromCharCode(...new TextEncoder().encode(bearer));
  const headers = { ...options.headers, ...(bearer && { authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `The answer had HTTP status ${response.status}.`, response.status);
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

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // A browser that blocks cookies blocks storage too. The key then lasts until a reload.
  }
}

// Asks for /status every second, and at once after an action.

import { fetchStatus } from "./client.js";
import { dropOutdatedNotes } from "./notes.js";

const POLL_MS = 1000;

const waiting = [];
let draw;
let timer;
let latestPoll = 0;

/** `onAnswer(status, error)` gets one of the two. It goes on in every state: the server may go away, or come back. */
export function startPolling(onAnswer) {
  draw = onAnswer;
  document.addEventListener("visibilitychange", () => document.hidden || poll());
  poll();
}

/** Resolves to a status that was asked for after this call, once that is drawn; to null if there was none. */
export function refresh() {
  poll();
  return new Promise((resolve) => waiting.push(resolve));
}

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const [{ value: status = null, reason: error }] = await Promise.allSettled([fetchStatus()]);
  if (thisPoll !== latestPoll) return; // an action may have ended meanwhile, or the key have changed
  timer = setTimeout(() => document.hidden || poll(), POLL_MS);
  dropOutdatedNotes(status);
  for (const resolve of waiting.splice(0)) resolve(status);
  draw(status, error);
}

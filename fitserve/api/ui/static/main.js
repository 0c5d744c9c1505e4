// Polls /status and keeps the page in step with it.

import { Card } from "./card.js";
import { Refusal, fetchStatus, hasKey, keyProblem, setKey } from "./client.js";
import { dropSecondClick, show } from "./dom.js";
import { clock, count } from "./format.js";
import { Steering } from "./steering.js";

const POLL_MS = 1000;
const FEW_MODELS = 3; // with more, cards start closed and there is a filter

const byId = (id) => document.getElementById(id);
const cards = new Map();
const steering = new Steering(byId("steering"), poll);
let latestStatus = { models: [] };
let lastHeard = null;
let timer;
let latestPoll = 0;

/** It goes on in every state, locked too: the server may go away, or come back without a key. */
async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const [answer] = await Promise.allSettled([fetchStatus()]);
  if (thisPoll !== latestPoll) return; // the key may have changed meanwhile
  timer = setTimeout(() => document.hidden || poll(), POLL_MS);
  if (answer.status === "fulfilled") showStatus(answer.value);
  else if (answer.reason.status === 401) lock();
  else showOutage(answer.reason);
  byId("forget-key").hidden = !hasKey();
}

function showStatus(status) {
  lastHeard = new Date();
  byId("unlock").hidden = byId("outage").hidden = true;
  byId("key").value = "";
  show(byId("key-problem"));
  markStale(false);
  show(byId("version"), status.version);
  showHealth(...health(status));
  showPhase(phaseInWords(status));
  steering.update(status);
  showModels(status);
}

function health({ phase, ready, models }) {
  if (phase === "starting") return ["Starting", "busy"];
  if (phase === "draining") return ["Draining", "busy"];
  if (!ready && models.some(({ state }) => state === "loading")) return ["Loading", "busy"];
  if (!ready) return [models.some(({ stalled }) => stalled) ? "Stalled" : "Not serving", "bad"];
  const failed = models.filter(({ state }) => state === "failed").length;
  if (failed) return [`Serving, ${failed} failed`, "warn"];
  return models.some(({ degraded }) => degraded) ? ["Serving, degraded", "warn"] : ["Serving", "good"];
}

function phaseInWords({ phase, models }) {
  if (phase === "starting") return "The server is starting. Requests wait until their model has loaded.";
  if (phase !== "draining") return "";
  const left = models.reduce((total, model) => total + model.requests_running + model.requests_waiting, 0);
  const finishing = left ? ` It finishes ${count(left, "answer")} first.` : "";
  return `The server is stopping, and takes no new requests.${finishing}`;
}

function showPhase(text) {
  show(byId("phase"), text);
  byId("phase").hidden = !text;
}

function markStale(stale) {
  for (const id of ["steering", "models"]) byId(id).classList.toggle("stale", stale);
}

function showHealth(text, tone) {
  byId("health").className = `badge ${tone}`;
  show(byId("health"), text);
  document.title = `${text} · fitserve`;
}

function showModels(status) {
  latestStatus = status;
  const { models } = status;
  const ids = new Set(models.map(({ id }) => id));
  for (const [id, card] of cards) {
    if (ids.has(id)) continue;
    card.remove();
    cards.delete(id);
  }
  const few = models.length <= FEW_MODELS;
  const wanted = few ? "" : byId("filter").value.trim().toLowerCase();
  byId("filter").hidden = few;
  // Cards keep their place once made, so that nothing moves under the reader.
  for (const model of [...models].sort((a, b) => (a.state === "unloaded") - (b.state === "unloaded"))) {
    if (!cards.has(model.id)) {
      cards.set(model.id, new Card(model.id, few, steering));
      byId("models").append(cards.get(model.id).element);
    }
    const card = cards.get(model.id);
    card.update(model, status);
    const words = `${model.id} ${model.state} ${model.degraded ? "degraded" : ""}`;
    card.element.hidden = !words.toLowerCase().includes(wanted);
  }
  byId("no-models").hidden = !lastHeard || [...cards.values()].some((card) => !card.element.hidden);
}

function showOutage(error) {
  const problem = error instanceof Refusal ? error.message : "The server does not answer.";
  const age = lastHeard ? ` What you see is from ${clock(lastHeard)}.` : "";
  show(byId("outage"), `${problem}${age} This page keeps trying.`);
  byId("outage").hidden = false;
  markStale(true);
  showPhase("");
  showHealth("Unreachable", "bad");
}

function lock() {
  if (hasKey()) show(byId("key-problem"), "The server does not accept that key.");
  setKey("");
  lastHeard = null;
  showModels({ models: [] });
  steering.clear();
  showPhase("");
  show(byId("version"));
  showHealth("Locked", "idle");
  byId("outage").hidden = true;
  if (!byId("unlock").hidden) return;
  byId("unlock").hidden = false;
  byId("key").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("key").value;
  byId("key").value = "";
  byId("key").focus();
  show(byId("key-problem"), keyProblem(typed));
  if (keyProblem(typed)) return;
  setKey(typed.trim());
  poll();
});
byId("unlock").addEventListener("click", dropSecondClick);
byId("key").addEventListener("input", () => show(byId("key-problem")));
byId("forget-key").addEventListener("click", () => {
  setKey("");
  lock();
  poll();
});
byId("filter").addEventListener("input", () => showModels(latestStatus));
document.addEventListener("visibilitychange", () => document.hidden || poll());
poll();

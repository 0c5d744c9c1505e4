// Polls /status and keeps the page in step with it.

import { Card } from "./card.js";
import { Refusal, fetchStatus, hasKey, setKey } from "./client.js";
import { show } from "./dom.js";
import { clock } from "./format.js";

const POLL_MS = 1000;
const FEW_MODELS = 3; // with more, cards start closed and there is a filter

const byId = (id) => document.getElementById(id);
const cards = new Map();
let models = [];
let lastHeard = null;
let timer;
let latestPoll = 0;

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const [answer] = await Promise.allSettled([fetchStatus()]);
  if (thisPoll !== latestPoll) return; // the key may have changed meanwhile
  if (answer.reason?.status === 401) return lock();
  timer = setTimeout(() => document.hidden || poll(), POLL_MS);
  if (answer.status === "fulfilled") showStatus(answer.value);
  else showOutage(answer.reason);
}

function showStatus(status) {
  lastHeard = new Date();
  byId("unlock").hidden = byId("outage").hidden = true;
  byId("forget-key").hidden = !hasKey();
  byId("models").classList.remove("stale");
  show(byId("version"), status.version);
  showHealth(...health(status));
  showModels(status.models);
  byId("no-models").hidden = [...cards.values()].some((card) => !card.element.hidden);
}

function health({ ready, models }) {
  const failed = models.filter(({ state }) => state === "failed").length;
  if (!ready) return models.some(({ state }) => state === "loading") ? ["Loading", "busy"] : ["Not serving", "bad"];
  if (failed) return [`Serving, ${failed} failed`, "warn"];
  return models.some(({ degraded }) => degraded) ? ["Serving, degraded", "warn"] : ["Serving", "good"];
}

function showHealth(text, tone) {
  byId("health").className = `badge ${tone}`;
  show(byId("health"), text);
  document.title = `${text} · fitserve`;
}

function showModels(latest) {
  models = latest;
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
      cards.set(model.id, new Card(model.id, few));
      byId("models").append(cards.get(model.id).element);
    }
    const card = cards.get(model.id);
    card.update(model, models);
    const words = `${model.id} ${model.state} ${model.degraded ? "degraded" : ""}`;
    card.element.hidden = !words.toLowerCase().includes(wanted);
  }
}

function showOutage(error) {
  const problem = error instanceof Refusal ? error.message : "The server does not answer.";
  const age = lastHeard ? ` What you see is from ${clock(lastHeard)}.` : "";
  show(byId("outage"), `${problem}${age} This page keeps trying.`);
  byId("outage").hidden = false;
  byId("models").classList.add("stale");
  showHealth("Unreachable", "bad");
}

function lock() {
  show(byId("key-problem"), hasKey() && "The server does not accept that key.");
  setKey("");
  lastHeard = null;
  showModels([]);
  show(byId("version"));
  showHealth("Locked", "idle");
  byId("forget-key").hidden = byId("outage").hidden = byId("no-models").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  poll();
});
byId("forget-key").addEventListener("click", () => {
  setKey("");
  lock();
  poll();
});
byId("filter").addEventListener("input", () => showModels(models));
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && byId("unlock").hidden) poll();
});
poll();

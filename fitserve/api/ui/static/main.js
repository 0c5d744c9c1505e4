// Keeps the page in step with /status: the server's health, the lock, and the parts below them.

import { Refusal, neededAKey, tryKey } from "./client.js";
import { dropSecondClick, show } from "./dom.js";
import { clock, count } from "./format.js";
import { forgetKeys, keyProblem, keys } from "./keys.js";
import { LimitsForm } from "./limits.js";
import { showModels } from "./models.js";
import { refresh, startPolling } from "./polling.js";

const byId = (id) => document.getElementById(id);
const limits = new LimitsForm(byId("steering"));
let lastHeard = null;

function showAnswer(status, error) {
  if (status) showStatus(status);
  else if (error.status === 401) lock(error.hadKey);
  else showOutage(error);
  byId("forget-key").hidden = !keys.api && !keys.admin;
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
  limits.update(status);
  showModels(status);
}

function health({ phase, ready, models }) {
  if (phase === "starting") return ["Starting", "busy"];
  if (phase === "draining") return ["Draining", "busy"];
  if (!ready && models.some(({ state }) => state === "loading")) return ["Loading", "busy"];
  if (!ready) return [models.some(({ stalled }) => stalled) ? "Stalled" : "Not serving", "bad"];
  if (!models.length) return ["No models", "idle"];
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

function showOutage(error) {
  const problem = error instanceof Refusal ? error.message : "The server does not answer.";
  const age = lastHeard ? ` What you see is from ${clock(lastHeard)}.` : "";
  show(byId("outage"), `${problem}${age} This page keeps trying.`);
  byId("outage").hidden = false;
  markStale(true);
  showPhase("");
  showHealth("Unreachable", "bad");
}

function lock(refusedKey) {
  if (refusedKey) show(byId("key-problem"), "The server does not accept that key.");
  tryKey("");
  forgetKeys();
  lastHeard = null;
  showModels(null);
  limits.clear();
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
  tryKey(typed.trim());
  refresh();
});
byId("unlock").addEventListener("click", dropSecondClick);
byId("key").addEventListener("input", () => show(byId("key-problem")));
byId("forget-key").addEventListener("click", () => {
  if (neededAKey()) lock(false);
  else forgetKeys();
  refresh();
});
startPolling(showAnswer);

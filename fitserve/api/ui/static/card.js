// Everything about one model.

import { ModelActions } from "./actions.js";
import { el, show, withCode, wrappable } from "./dom.js";
import { count, number } from "./format.js";
import { isLoaded, memoryView, regressionsView } from "./memory.js";
import { PromptBox } from "./prompt.js";
import { requestsView } from "./requests.js";
import { placement, settingsView } from "./settings.js";
import { speedView } from "./speed.js";
import { timelineView } from "./timeline.js";

const STATES = {
  unloaded: ["Unloaded", "idle"],
  loading: ["Loading", "busy"],
  ready: ["Ready", "good"],
  refitting: ["Refitting", "busy"],
  recovering: ["Recovering", "busy"],
  unloading: ["Unloading", "busy"],
  failed: ["Failed", "bad"],
};
const REQUESTS_CARRY_ON = "Requests wait, then carry on where they were.";

export class Card {
  #summary = el("summary");
  #notices = el("div.notices");
  #memory = el("section.memory");
  #settings = el("section.settings");
  #timeline = el("section.history");
  #requests = el("section.activity");
  #speed = el("section.speed");
  #footer = el("footer.quiet");
  #prompt;
  #actions;
  #latest;

  constructor(id, open) {
    this.id = id;
    this.#prompt = new PromptBox(id);
    this.#actions = new ModelActions(id);
    const views = [this.#memory, this.#settings, this.#timeline, this.#speed, this.#requests];
    const sections = el("div.sections", views, this.#prompt.element);
    const parts = [this.#summary, this.#notices, this.#actions.element, sections, this.#footer];
    this.element = el("details.card.model", parts);
    this.element.open = open;
    this.element.addEventListener("toggle", () => this.update(...this.#latest));
  }

  update(model, status) {
    this.#latest = [model, status];
    show(this.#summary, summaryView(model));
    if (!this.element.open) return;
    show(this.#notices, noticesView(model, status.phase));
    this.#actions.update(model, status);
    show(this.#memory, memoryView(model, status));
    show(this.#settings, settingsView(model));
    show(this.#timeline, timelineView(model));
    show(this.#requests, requestsView(model));
    show(this.#speed, speedView(model));
    this.#speed.hidden = !this.#speed.hasChildNodes();
    show(this.#footer, totals(model));
    this.#prompt.element.hidden = Boolean(model.embedding);
  }

  remove() {
    this.#prompt.stop();
    this.element.remove();
  }
}

function summaryView(model) {
  const [label, tone] = model.stalled ? ["Stalled", "bad"] : STATES[model.state];
  const requests = model.requests_running + model.requests_waiting;
  const facts = [
    requests > 0 && count(requests, "request"),
    isLoaded(model) && model.effective && contextFact(model),
    isLoaded(model) && model.effective && placement(model),
  ];
  return [
    el("h2", wrappable(model.id)),
    el(`span.badge.${tone}`, label),
    model.degraded && el("span.badge.warn", "Degraded"),
    model.regressions.length > 0 && el("span.badge.warn", "Engine regression"),
    el("span.quiet.facts", facts.filter(Boolean).join(" · ")),
  ];
}

function contextFact({ effective, reachable_context: reachable }) {
  const growth = reachable > effective.context ? `, grows to ${number(reachable)}` : "";
  return `context ${number(effective.context)}${growth}`;
}

function noticesView(model, phase) {
  const notice = (tone, lead, text) => el(`p.notice.${tone}`, el("strong", `${lead} `), text && withCode(text));
  return [
    model.state === "failed" && notice("bad", "Cannot serve.", model.error),
    model.stalled && notice("bad", "No progress.", "Its worker is replaced if this goes on."),
    model.state === "unloaded" &&
      notice("idle", "Not in memory.", phase === "serving" && "The next request for it loads it."),
    model.state === "refitting" && notice("busy", "Changing its settings.", `Nothing failed. ${REQUESTS_CARRY_ON}`),
    model.state === "recovering" && notice("busy", "Fitting again after a failure.", REQUESTS_CARRY_ON),
    model.state === "unloading" && notice("busy", "About to leave memory.", "Its running answers finish first."),
    model.outlook.length > 0 && notice("warn", "Degraded.", model.outlook.join(" ")),
    isLoaded(model) &&
      model.pages_from_disk &&
      notice("warn", "Reading from disk.", "The weights do not fit in RAM, so answers are slow."),
    model.warnings.map((text) => notice("warn", "Slower than it could be.", text)),
    regressionsView(model),
  ];
}

function totals(model) {
  const counts = [
    [model.load_attempts.loaded, "load"],
    [model.load_attempts.failed, "failed load"],
    [model.fallbacks.reduce((total, fallback) => total + fallback.count, 0), "fallback"],
    [model.refits.comeback, "comeback"],
    [model.refits.longer_prompt, "context increase"],
    [model.refits.limit, "limit refit"],
    [model.refits.newcomer, "context handover"],
    [model.worker_restarts, "worker restart"],
    [model.replays, "replayed request"],
    [model.evictions, "eviction"],
  ];
  const happened = counts.filter(([times]) => times > 0).map(([times, noun]) => count(times, noun));
  return [happened.join(" · "), model.engine && `engine ${model.engine}`].map((text) => text && el("span", text));
}

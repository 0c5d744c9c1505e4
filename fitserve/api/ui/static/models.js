// The list of models. With many, those in use come first, and there is a filter.

import { Card } from "./card.js";
import { show, withCode } from "./dom.js";
import { count, number } from "./format.js";
import { isLoaded } from "./memory.js";

const FEW_MODELS = 3; // with more, cards start closed
const NO_MODELS =
  "This server has no models yet. Add one to its library with `fitserve pull NAME`, " +
  "or put a GGUF file into its folder of models. It then appears here.";

const byId = (id) => document.getElementById(id);
const byName = new Intl.Collator("en", { numeric: true }).compare;
const cards = new Map();
let latest = null;

/** Without a status, it takes every model off the page. */
export function showModels(status) {
  latest = status;
  const models = status?.models ?? [];
  const ids = new Set(models.map(({ id }) => id));
  for (const [id, card] of cards) {
    if (ids.has(id)) continue;
    card.remove();
    cards.delete(id);
  }
  const few = models.length <= FEW_MODELS;
  const inUse = models.filter(isInUse);
  const wanted = few ? [] : byId("filter").value.toLowerCase().split(/\s+/);
  for (const model of models) {
    if (!cards.has(model.id)) {
      cards.set(model.id, new Card(model.id, few || (isInUse(model) && inUse.length <= FEW_MODELS)));
    }
    const card = cards.get(model.id);
    card.update(model, status);
    place(card, byId(few || isInUse(model) ? "in-use" : "unused"));
    const words = `${model.id} ${model.state} ${model.degraded ? "degraded" : ""}`.toLowerCase();
    card.element.hidden = !wanted.every((word) => words.includes(word));
  }

  const shown = [...cards.values()].filter((card) => !card.element.hidden);
  byId("finder").hidden = few;
  show(byId("census"), census(models, shown.length));
  byId("unused-heading").hidden = few || !byId("unused").querySelector(".model:not([hidden])");
  byId("no-models").hidden = !status || shown.length > 0;
  show(byId("no-models"), withCode(models.length ? "No model matches the filter." : NO_MODELS));
}

function isInUse(model) {
  return model.state !== "unloaded" || model.requests_waiting > 0;
}

/** A card that the reader has open or in focus stays where it is. Those not in use go by name. */
function place({ id, element }, group) {
  const isBeingRead = element.isConnected && (element.open || element.contains(document.activeElement));
  if (element.parentNode === group || isBeingRead) return;
  element.dataset.id = id;
  const next = group.id === "unused" && [...group.children].find((other) => byName(other.dataset.id, id) > 0);
  group.insertBefore(element, next || null);
}

function census(models, shown) {
  const failed = models.filter(({ state }) => state === "failed").length;
  const total = `${shown < models.length ? `${number(shown)} of ` : ""}${count(models.length, "model")}`;
  return [total, `${models.filter(isLoaded).length} loaded`, failed && `${failed} failed`].filter(Boolean).join(" · ");
}

byId("filter").addEventListener("input", () => showModels(latest));

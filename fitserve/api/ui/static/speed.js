// Predicted against measured speed, and how many draft tokens were accepted.

import { el } from "./dom.js";
import { number } from "./format.js";
import { isLoaded } from "./memory.js";

const rate = (value) => number(value, value < 10 ? 1 : 0);

export function speedView(model) {
  const { predicted_speed: predicted, measured_speed: measured } = model;
  if (!isLoaded(model) || !(predicted || measured)) return [];
  const drafts = Object.entries(model.drafted_tokens).filter(([, drafted]) => drafted > 0);
  const accepted = (source) => number(model.accepted_tokens[source] ?? 0);
  const lines = [
    predicted &&
      `Predicted decode: ${rate(predicted.generation)} tokens/s, ${rate(predicted.full_context)} at a full context`,
    predicted?.prefill > 0 && `Predicted prefill: ${rate(predicted.prefill)} tokens/s`,
    predicted?.disturbed && "That is rough: the machine was busy while it was measured.",
    measured && `Measured decode: ${rate(measured)} tokens/s, for one request alone`,
    ...drafts.map(
      ([source, drafted]) =>
        `Speculative decoding (${source}): ${accepted(source)} of ${number(drafted)} draft tokens accepted`,
    ),
  ];
  return [el("h3", "Speed"), lines.filter(Boolean).map((line) => el("p", line))];
}

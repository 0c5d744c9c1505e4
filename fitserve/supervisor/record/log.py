"""The wording of what the log says about a model."""

import logging
from collections.abc import Iterable

from fitserve.fit.attempt import Attempt, Fallback, Regression, describe
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import HOST
from fitserve.fit.plan import Plan
from fitserve.fit.planner.reasons import in_words, losses, shown, transition
from fitserve.fit.planner.speed import Speedometer, with_cost
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import mib
from fitserve.protocol.messages import GENERIC_TOOLS, ModelInfo, TemplateFacts
from fitserve.protocol.status import Happening, Pause

logger = logging.getLogger("fitserve")


class ModelLog:
    def __init__(self, model: str) -> None:
        self._model = model

    def planned(self, plan: Plan, fallbacks: tuple[Fallback, ...], meter: Speedometer) -> None:
        for change in plan.changes:
            text = f"{transition(change.setting, change.requested, change.effective)} ({change.reason})"
            if named := [fallback for fallback in fallbacks if fallback.setting == change.setting]:
                cause, cost = named[0].cause, meter.cost_of(change, plan.settings)
                self._warn("fallback", with_cost(f"fallback ({cause}): {text}", cost), **_fields(cause, named))
            else:
                self._say(logging.INFO, "planned", text, setting=change.setting)

    def inherited(self, fallbacks: Iterable[Fallback]) -> None:
        if changes := ", ".join(f"{transition(f.setting, f.before, f.after)} ({f.cause})" for f in fallbacks):
            self._warn("inherited", f"keeping what earlier failures taught: {changes}")

    def lessons_dropped(self) -> None:
        self._warn("inherited", "nothing fits under what earlier failures taught; trying afresh")

    def fell_back(
        self, failure: Failure, before: Settings, after: Settings, fallbacks: tuple[Fallback, ...], meter: Speedometer
    ) -> None:
        changes = [transition(fallback.setting, fallback.before, fallback.after) for fallback in fallbacks]
        if before.layer_split != after.layer_split and len(after.devices) > 1:
            changes.append(f"layers on each GPU {before.layer_split} -> {after.layer_split}")
        remedy = ", ".join(changes) or "trying the same settings again"
        text = f"fallback ({failure.cause}): {in_words(failure)}; {remedy}"
        text = with_cost(text, meter.cost_between(before, after))
        self._warn("fallback", text, **_fields(failure.cause, fallbacks), device=failure.device, bytes=failure.bytes)

    def restart(self, failure: Failure) -> None:
        self._warn("restart", f"{in_words(failure)}; restarting with the same settings")

    def happened(self, happening: Happening) -> None:
        self._say(logging.INFO, happening.kind, happening.why)

    def paused(self, pause: Pause) -> None:
        text = f"the refit held answers up for {pause.seconds:.1f} s"
        self._say(logging.INFO, "paused", text, reason=pause.reason, seconds=pause.seconds)

    def cannot_grow(self, tokens: int, why: str) -> None:
        self._warn("cannot_grow", f"the context cannot grow to {tokens:,} tokens: {why}")

    def limit_waits(self, context: int, needed: int) -> None:
        text = f"the new limits leave a context of {context:,}, so they wait for answers that may need {needed:,}"
        self._say(logging.INFO, "limit_waits", text)

    def went_back(self, failure: Failure) -> None:
        self._warn("went_back", f"{in_words(failure)}; going back to what worked")

    def loaded(self, attempt: Attempt) -> None:
        names = ["context", "ubatch", "gpu_layers", "kv_type", "parallel"]
        if attempt.settings.cpu_moe_layers:
            names += ["cpu_moe_layers", "moe_cache"]
        if attempt.settings.cpu_ffn_layers:
            names.append("cpu_ffn_layers")
        if attempt.settings.mtp:
            names.append("mtp")
        settings = ", ".join(f"{name} {shown(name, getattr(attempt.settings, name))}" for name in names)
        usages = [usage for usage in attempt.actual if usage.total or usage.device != HOST]
        memory = ", ".join(f"{mib(usage.total)} on {usage.device}" for usage in usages)
        self._say(logging.INFO, "loaded", f"loaded in {attempt.seconds:.1f} s: {settings}; {memory}")
        if attempt.pages_from_disk:
            self._warn("paging", "the weights do not fit in RAM and are read from disk, which is slow")

    def outlook(self, sentences: Iterable[str]) -> None:
        self._say(logging.INFO, "outlook", " ".join(sentences))

    def slow_paths(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self._warn("slow_path", warning)

    def regressed(self, regressions: tuple[Regression, ...], before: Settings, now: Settings) -> None:
        text = "engine regression: the same settings need more memory than under engine "
        text += f"{regressions[0].engine_before}: {', '.join(map(describe, regressions))}"
        if lowered := losses(before, now):
            text += f". It fits only because fitserve now uses {lowered}"
        self._warn("engine_regression", text)

    def file_changed(self, path: str, *, loading: bool) -> None:
        old = "the weights that were loaded go on serving until the next load"
        new = "loading what is there now, and ending the answers that the old file began"
        self._warn("file_changed", f"the file {path} has changed or is gone; {new if loading else old}")

    def template(self, info: ModelInfo, facts: TemplateFacts | None) -> None:
        if info.template_source:
            self._say(logging.INFO, "template", f"its file has no chat template; using {info.template_source}")
        elif not (info.chat_template or info.tool_template):
            text = "its file has no chat template, so it only completes text; --chat-template names one"
            self._say(logging.INFO, "template", text)
        if facts and facts.tool_format == GENERIC_TOOLS:
            text = "its chat template has no tool format that fitserve knows, so tools use the generic one"
            self._say(logging.INFO, "generic_tools", text)

    def offered(self) -> None:
        self._say(logging.INFO, "offered", "offered from now on")

    def withdrawn(self) -> None:
        self._say(logging.INFO, "withdrawn", "no longer offered")

    def on_demand(self) -> None:
        self._say(logging.INFO, "on_demand", "does not fit beside the others, so it loads on demand")

    def failed(self, reason: str) -> None:
        self._say(logging.ERROR, "failed", reason)

    def _warn(self, event: str, text: str, **fields: object) -> None:
        self._say(logging.WARNING, event, text, **fields)

    def _say(self, level: int, event: str, text: str, **fields: object) -> None:
        fields = {"event": event, "model": self._model} | fields
        logger.log(level, "%s: %s", self._model, text, extra={"fields": fields})


def _fields(cause: Cause, fallbacks: Iterable[Fallback]) -> dict[str, object]:
    changes = {fallback.setting: [fallback.before, fallback.after] for fallback in fallbacks}
    return {"cause": cause, "changes": changes}

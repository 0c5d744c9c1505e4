"""One model's attempts, and all that is said and counted about them."""

import logging
import re
import time
from collections import Counter, deque
from collections.abc import Iterable

from msgspec.structs import replace

from fitserve.fit.attempt import Attempt, Fallback, Regression
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.ladder import is_lower
from fitserve.fit.memory import HOST, Memory
from fitserve.fit.plan import Plan
from fitserve.fit.reasons import REPORTED, differences, losses, shown, transition
from fitserve.fit.regressions import describe
from fitserve.fit.settings import Settings, Wish
from fitserve.fit.sizes import mib

logger = logging.getLogger("fitserve")

BUILD_FOLDER = re.compile(r"(?<!\S)/\S*/(?=[\w-]+\.\w+:\d+:)")  # an abort names its source file in full
WHAT_FAILED = {
    Cause.COMPUTE: "the workspace",
    Cause.KV_CACHE: "the cache",
    Cause.RECURRENT_STATE: "the recurrent state",
    Cause.WEIGHTS: "the weights",
    Cause.OUTPUT: "the output buffer",
    Cause.PINNED_HOST: "pinned host memory",
    Cause.PROJECTOR: "the projector",
    Cause.BUFFER_LIMIT: "one buffer",
}


def in_words(failure: Failure) -> str:
    where = f" on {failure.device}" if failure.device else ""
    if what := WHAT_FAILED.get(failure.cause):
        return f"could not allocate {f'{mib(failure.bytes)} for ' if failure.bytes else ''}{what}{where}"
    if failure.cause is Cause.RUNTIME_OOM:
        return f"ran out of memory{where} while computing"
    return " ".join(BUILD_FOLDER.sub("", failure.words).split())


class Record:
    def __init__(self, model: str, wish: Wish) -> None:
        self._model, self._wish = model, wish
        self.plan: Plan | None = None  # of the latest successful load
        self.actual: Memory = ()
        self.requested: Settings | None = None
        self.in_force: list[Fallback] = []  # the fallbacks that failures caused and nothing has undone
        self.regressions: tuple[Regression, ...] = ()
        self.attempts: deque[Attempt] = deque(maxlen=50)
        self.loads: Counter[str] = Counter(loaded=0, failed=0)
        self.load_seconds: deque[float] = deque(maxlen=1000)
        self.fallbacks: Counter[tuple[Cause, str]] = Counter()
        self.last_fallback: float | None = None
        self.refits: Counter[str] = Counter(comeback=0, longer_prompt=0)
        self.worker_restarts = self.evictions = 0

    @property
    def degraded(self) -> bool:
        return bool(self.plan and (self.plan.pages_from_disk or self.in_force or self._named_losses(self.plan)))

    def start_from(self, first: Plan) -> None:
        named = {name: getattr(first.wanted, name) for name in REPORTED if self._wish.names(name)}
        self.requested, self.in_force = replace(first.settings, **named), []

    def estimated(self, plan: Plan) -> tuple[Fallback, ...]:
        """Announce what the first plan gave up. Only a named setting makes that a fallback."""
        fallbacks = self._named_losses(plan)
        for change in plan.changes:
            text = f"{transition(change.setting, change.requested, change.effective)} ({change.reason})"
            if fallback := next((each for each in fallbacks if each.setting == change.setting), None):
                self.say(
                    logging.WARNING, "fallback", f"fallback (estimate): {text}", **_fields(Cause.ESTIMATE, [fallback])
                )
            else:
                self.say(logging.INFO, "planned", text, setting=change.setting)
        self._count(fallbacks)
        return fallbacks

    def inherited(self, fallbacks: tuple[Fallback, ...], settings: Settings) -> None:
        """With today's values, since what is free may have changed since the failure."""
        self.in_force = [
            replace(each, before=getattr(self.requested, each.setting), after=getattr(settings, each.setting))
            for each in fallbacks
        ]
        self._keep_those_in_force(settings)
        self._count(self.in_force)
        if self.in_force:
            changes = ", ".join(f"{transition(f.setting, f.before, f.after)} ({f.cause})" for f in self.in_force)
            self.say(logging.WARNING, "inherited", f"keeping what earlier failures taught: {changes}")

    def fell_back(self, failure: Failure, before: Settings, after: Settings) -> tuple[Fallback, ...]:
        fallbacks = tuple(
            Fallback(failure.cause, name, old, new, time.time()) for name, old, new in differences(before, after)
        )
        self._count(fallbacks)
        self.in_force += fallbacks
        changes = ", ".join(transition(each.setting, each.before, each.after) for each in fallbacks)
        if before.layer_split != after.layer_split and len(after.devices) > 1:
            changes += f"{', ' if changes else ''}layers on each GPU {before.layer_split} -> {after.layer_split}"
        text = f"fallback ({failure.cause}): {in_words(failure)}; {changes or 'trying the same settings again'}"
        fields = _fields(failure.cause, fallbacks) | {"device": failure.device, "bytes": failure.bytes}
        self.say(logging.WARNING, "fallback", text, **fields)
        return fallbacks

    def refitted(self, reason: str, why: str, before: Settings, after: Settings) -> None:
        self.refits[reason] += 1
        changes = ", ".join(transition(*difference) for difference in differences(before, after))
        self.say(logging.INFO, reason, f"{why}: {changes}")

    def finished(self, attempt: Attempt, plan: Plan) -> None:
        self.attempts[-1] = attempt
        self.loads[attempt.outcome] += 1
        if attempt.outcome != "loaded":
            return
        self.plan, self.actual = plan, attempt.actual
        self.load_seconds.append(attempt.seconds)
        self._keep_those_in_force(plan.settings)
        names = ["context", "ubatch", "gpu_layers", "kv_type", "parallel"]
        names += ["cpu_moe_layers", "moe_cache"] if plan.settings.cpu_moe_layers else []
        settings = ", ".join(f"{name} {shown(name, getattr(plan.settings, name))}" for name in names)
        memory = ", ".join(f"{mib(u.total)} on {u.device}" for u in attempt.actual if u.total or u.device != HOST)
        self.say(logging.INFO, "loaded", f"loaded in {attempt.seconds:.1f} s: {settings}; {memory}")
        if plan.pages_from_disk:
            self.say(logging.WARNING, "paging", "the weights do not fit in RAM and are read from disk, which is slow")

    def regressed(self, regressions: tuple[Regression, ...], before: Settings, now: Settings) -> None:
        self.regressions = regressions
        if regressions:
            text = "engine regression: the same settings need more memory than under engine "
            text += f"{regressions[0].engine_before}: {', '.join(map(describe, regressions))}"
            if lowered := losses(before, now):
                text += f". It fits only because fitserve now uses {lowered}"
            self.say(logging.WARNING, "engine_regression", text)

    def say(self, level: int, event: str, text: str, **fields: object) -> None:
        logger.log(
            level, "%s: %s", self._model, text, extra={"fields": {"event": event, "model": self._model} | fields}
        )

    def _named_losses(self, plan: Plan) -> tuple[Fallback, ...]:
        return tuple(
            Fallback(Cause.ESTIMATE, change.setting, change.requested, change.effective, time.time())
            for change in plan.changes
            if self._wish.names(change.setting) and is_lower(change.setting, change.effective, change.requested)
        )

    def _keep_those_in_force(self, settings: Settings) -> None:
        def still_lower(name: str) -> bool:
            return is_lower(name, getattr(settings, name), getattr(self.requested, name))

        latest = {(each.cause, each.setting): each for each in self.in_force if still_lower(each.setting)}
        self.in_force = list(latest.values())

    def _count(self, fallbacks: Iterable[Fallback]) -> None:
        for fallback in fallbacks:
            self.fallbacks[fallback.cause, fallback.setting] += 1
            self.last_fallback = time.time()


def _fields(cause: Cause, fallbacks: Iterable[Fallback]) -> dict[str, object]:
    return {"cause": cause, "changes": {each.setting: [each.before, each.after] for each in fallbacks}}

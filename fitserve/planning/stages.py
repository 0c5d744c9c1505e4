"""Context on demand: the plan to start with, how far its context can grow, and the plan for each length on the way.

Every stage is an ordinary plan with a `min_context`. So the one planner decides which weights move, and the stage then
has all the context that its placement holds.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from fitserve.fit.attempt import Change
from fitserve.fit.ladder import MODEST_CONTEXT, longest_context
from fitserve.fit.memory import ModelShape
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.planner.ranking import step_seconds
from fitserve.fit.recovery.fallbacks import named_losses
from fitserve.fit.settings import CONTEXT_STEP, RequestedSettings

ABOUT_AS_FAST = 1.06  # as a ratio of two steps' times
SPARE_ROOM = (1.03, 1.15, 1.5)  # times what is needed now; a step takes the most that is about as fast
BISECTIONS = 4  # to find how much of a context can be reached

GROWS = "to answer faster while conversations are short; it grows on demand"
KEEPS_CONVERSATIONS = "so that conversations keep their KV cache"

MakePlan = Callable[[RequestedSettings], Awaitable[Plan]]


class Stages:
    """The plans of one model under one budget. Each method raises `NoFitError`.

    `kv_type` is that of conversations which are worth keeping. They restore into no other type.
    """

    def __init__(
        self, requested: RequestedSettings, shape: ModelShape, make_plan: MakePlan, *, grows: bool, kv_type: str | None
    ) -> None:
        self._grows = grows and not requested.pins("context")
        self._longest = longest_to_grow_to(requested, shape)
        self._target = min(requested.context or requested.soft_min_context or 0, self._longest)
        self._requested = replace(requested, soft_min_context=None) if self._grows else requested
        self._shape = shape
        self._make_plan = make_plan
        self._kv_type = None if requested.names("kv_type") or requested.pins("kv_type") else kv_type
        self._plans: dict[RequestedSettings, Plan] = {}

    async def first(self) -> Plan:
        """The fastest plan, with the context that can be reached from it."""
        usual = await self._plan(self._requested)
        plan = await self._with_kept_kv_type(await self._deferring_context(usual), self._requested)
        if not self._grows:
            return plan
        reachable = max(usual.settings.context, await self._reachable(usual))
        defers_context = plan.settings.context < usual.settings.context >= self._target
        return replace(plan, reachable=reachable, defers_context=defers_context)

    async def holding(self, tokens: int) -> Plan:
        """The fastest plan whose context holds that many."""
        tokens = min(tokens + -tokens % CONTEXT_STEP, max(tokens, self._longest))  # the engine pads it so anyway
        requested = replace(self._requested, min_context=max(tokens, self._requested.min_context or 0))
        return await self._with_kept_kv_type(await self._stage(requested), requested)

    async def step_to(self, tokens: int) -> Plan:
        """A plan that holds that many, with as much room to spare as costs next to no speed."""
        best = tight = await self.holding(tokens)
        for factor in SPARE_ROOM:
            roomy = min(int(tokens * factor), self._longest)
            if roomy <= best.settings.context:
                continue
            try:
                spare = await self.holding(roomy)
            except NoFitError:
                break
            keeps_kv_type = spare.settings.kv_type == tight.settings.kv_type
            if not (keeps_kv_type and is_about_as_fast(spare, tight, self._shape, depth=tokens)):
                break
            best = spare
        return best

    async def after(self, first: Plan) -> list[Plan]:
        """For an overview: the next stage, and then some ever longer ones up to the promised context."""
        plans: list[Plan] = []
        held = first.settings.context
        with suppress(NoFitError):  # memory may have been taken since the promise was made
            while held < first.promised_context:
                tokens = min(held * 3 // 2 if plans else held + 1, first.promised_context)
                plans.append(await self.holding(tokens))
                held = max(tokens, plans[-1].settings.context)
        return plans

    async def _plan(self, requested: RequestedSettings) -> Plan:
        if requested not in self._plans:
            self._plans[requested] = await self._make_plan(requested)
        return self._plans[requested]

    async def _stage(self, requested: RequestedSettings) -> Plan:
        """Plan a named context as an automatic one, since the planner would move weights for all of it at once."""
        if self._grows and requested.context:
            plan = await self._plan(replace(requested, context=None))
            if plan.settings.context < self._target:
                return _with_change(plan, "context", requested.context, GROWS)
        return await self._plan(requested)

    async def _deferring_context(self, usual: Plan) -> Plan:
        """Where weights are on the host anyway, fewer need be while conversations are short."""
        requested, settings = self._requested, usual.settings
        wants_it_now = requested.prefer == "context" or (requested.parallel or 1) > 1  # several requests share it
        has_moved_weights = settings.devices and not settings.all_on_gpus(self._shape.layers)
        if wants_it_now or not has_moved_weights or settings.context <= MODEST_CONTEXT:
            return usual
        shorter = await self._stage(requested)
        return usual if is_about_as_fast(usual, shorter, self._shape) else shorter

    async def _reachable(self, usual: Plan) -> int:
        """How much of the context that was asked for any plan holds, without making the weights page from disk."""
        held, missed = usual.settings.context, None
        tokens = self._target
        for _ in range(1 + BISECTIONS):
            if tokens <= held:
                break
            try:
                plan = await self._plan(replace(self._requested, min_context=tokens))
                is_held = plan.settings.context >= tokens and plan.pages_from_disk <= usual.pages_from_disk
            except NoFitError:
                is_held = False
            held, missed = (tokens, missed) if is_held else (held, tokens)
            tokens = (held + (missed or held)) // 2 // CONTEXT_STEP * CONTEXT_STEP
        return held

    async def _with_kept_kv_type(self, plan: Plan, requested: RequestedSettings) -> Plan:
        """The plan with the conversations' cache type instead, if that is about as good."""
        if self._kv_type in (None, plan.settings.kv_type):
            return plan
        try:
            kept = await self._stage(replace(requested, kv_type=self._kv_type))
        except NoFitError:
            return plan
        holds_enough = self._grows or kept.settings.context >= plan.settings.context
        loses_no_more = losses_besides_context(kept, requested) <= losses_besides_context(plan, requested)
        is_as_good = holds_enough and loses_no_more and is_about_as_fast(kept, plan, self._shape)
        if kept.settings.kv_type != self._kv_type or not is_as_good:
            return plan
        return replace(_with_change(kept, "kv_type", plan.wanted.kv_type, KEEPS_CONVERSATIONS), keeps_kv_type=True)


def longest_to_grow_to(requested: RequestedSettings, shape: ModelShape) -> int:
    """A named context is never passed. An automatic one may grow beyond what is promised."""
    longest = longest_context(requested, shape)
    return min(longest, requested.context or longest)


def is_about_as_fast(plan: Plan, other: Plan, shape: ModelShape, depth: int = 0) -> bool:
    seconds = step_seconds(shape, plan.budget, plan.settings, depth)
    is_fast_enough = seconds <= ABOUT_AS_FAST * step_seconds(shape, other.budget, other.settings, depth)
    return is_fast_enough and plan.pages_from_disk <= other.pages_from_disk


def losses_besides_context(plan: Plan, requested: RequestedSettings) -> set[str]:
    return {loss.setting for loss in named_losses(plan, requested, now=0)} - {"context"}


def _with_change(plan: Plan, setting: str, wanted: int | str, reason: str) -> Plan:
    """Count a setting's change from what was really wanted, and not from what the planner was told."""
    changes = [change for change in plan.changes if change.setting != setting]
    if (value := getattr(plan.settings, setting)) != wanted:
        changes.insert(0, Change(setting, wanted, value, reason))
    return replace(plan, wanted=replace(plan.wanted, **{setting: wanted}), changes=tuple(changes))

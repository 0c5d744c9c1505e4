"""The one planner: from a wish, a budget and ceilings to the best settings that fit."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.ladder import MODEST_CONTEXT, ROOMY_CONTEXT, Ladder, Step, Strategy
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import HOST, ModelShape
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.planner.defaults import (
    allowed_settings,
    automatic_context,
    devices_to_use,
    longest_context,
    wanted_settings,
    with_derived,
)
from fitserve.fit.planner.estimates import DryRun, Estimate, Estimates
from fitserve.fit.planner.preference import preferred
from fitserve.fit.planner.reasons import changes_between, shortage
from fitserve.fit.planner.search import Room, last_that_fits, values_between
from fitserve.fit.settings import RequestedSettings, Settings, is_lower, is_quantized
from fitserve.fit.sizes import MiB

LARGEST_AUTOMATIC_UBATCH = 4096
LARGEST_UBATCH_BESIDE_EXPERT_CACHE = 8192
LEAST_AUTOMATIC_EXPERT_CACHE = 512 * MiB

Estimator = Callable[[Settings], Estimate | None]


def make_plan(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun
) -> Plan:
    """Traffic gets less room where that spares the model a cramped plan. Raises `NoFitError` if nothing fits."""
    dry_run = cache(dry_run)
    smaller = budget.traffic.smaller() if budget.traffic else []
    plans, refusal = [], NoFitError()
    for traffic in (budget.traffic, *smaller):
        try:
            plans.append(_plan_for_soft_minimum(requested, shape, replace(budget, traffic=traffic), ceilings, dry_run))
        except NoFitError as error:
            refusal = error
            continue
        if not _is_cramped(plans[-1], requested):
            return plans[-1]
    if not plans:
        raise refusal
    return plans[0]


def _is_cramped(plan: Plan, requested: RequestedSettings) -> bool:
    needed = requested.context or max(MODEST_CONTEXT, requested.soft_min_context or 0)
    return plan.pages_from_disk or plan.settings.context < min(needed, plan.wanted.context)


def _plan_for_soft_minimum(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun
) -> Plan:
    soft = min(
        requested.soft_min_context or 0,
        requested.context or longest_context(requested, shape),
        longest_context(requested, shape),
    )
    if soft > (requested.min_context or 0):
        with suppress(NoFitError):
            plan = _best_plan(replace(requested, min_context=soft), shape, budget, ceilings, dry_run)
            if not plan.pages_from_disk:
                return plan
    return _best_plan(requested, shape, budget, ceilings, dry_run)


def _best_plan(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun
) -> Plan:
    estimates = Estimates(shape, budget, ceilings, dry_run)
    candidates = [_candidate(Strategy.BALANCED, requested, shape, ceilings, estimates)]
    if requested.prefer:
        with suppress(NoFitError):
            candidates.append(_candidate(Strategy[requested.prefer.upper()], requested, shape, ceilings, estimates))
    return preferred(candidates, requested.prefer, shape)


def _candidate(
    strategy: Strategy, requested: RequestedSettings, shape: ModelShape, ceilings: Ceilings, estimates: Estimates
) -> Plan:
    budget, estimates.paging = estimates.budget, False
    local, everywhere = (devices_to_use(requested, budget, remote=remote) for remote in (False, True))
    wanted = wanted_settings(requested, shape, budget, everywhere)
    estimates.shares = dict(zip(everywhere, requested.tensor_split or (), strict=False))
    if local != everywhere and not estimates.shares:  # the network is slow, so other machines come in only if they must
        try:
            nearby = wanted_settings(requested, shape, budget, local)
            if plan := _Search(strategy, nearby, requested, shape, ceilings, estimates).run(may_spill=False):
                return plan
        except NoFitError:
            pass
    search = _Search(strategy, wanted, requested, shape, ceilings, estimates)
    if plan := search.run(may_spill=True) or search.run_from_disk():
        return plan
    raise NoFitError(shortage(search.least, requested, budget))


class _Search:
    def __init__(
        self,
        strategy: Strategy,
        wanted: Settings,
        requested: RequestedSettings,
        shape: ModelShape,
        ceilings: Ceilings,
        estimates: Estimates,
    ) -> None:
        self._wanted, self._wish, self._shape = wanted, requested, shape
        self._ceilings, self._estimates = ceilings, estimates
        self._ladder = Ladder(requested, shape, strategy)
        self._start, self._reasons = allowed_settings(wanted, requested, shape, estimates.budget, ceilings)
        estimate = estimates.of(self._start)
        if estimate is None:
            raise NoFitError(f"the engine refuses these settings: {estimates.refusal}")
        self.least = estimate  # the last rung tried, which says what is missing

    def run(self, *, may_spill: bool) -> Plan | None:
        settings, given_up = self._descend(self._start, self._ladder.to_keep_in_place(), self._estimates.of)
        if not self.least.fits and may_spill:
            settings, given_up = self._spill()
        if not self.least.fits:
            return None
        return self._plan(self._use_what_is_left(self._restore_what_fits(settings, given_up)))

    def run_from_disk(self) -> Plan | None:
        self._estimates.paging = True
        self._start, given_up = self._take_all(self._start, self._ladder.to_page_from_disk())
        self._reasons |= {step.setting: "the weights do not fit in RAM" for step in given_up}
        return self.run(may_spill=True)

    def _spill(self) -> tuple[Settings, list[Step]]:
        steps = self._ladder.before_spilling(keep_ubatch=self._ubatch_is_affordable())
        settings, given_up = self._take_all(self._start, steps)
        settings, more = self._descend(settings, self._ladder.when_host_is_short(), self._estimate_spilled)
        return self._spilled(settings), given_up + more

    def _estimate_spilled(self, settings: Settings) -> Estimate | None:
        return self._estimates.of(self._spilled(settings))

    def _spilled(self, settings: Settings) -> Settings:
        """Move as little to the host as lets the GPUs hold the rest."""

        def gpu_room(candidate: Settings) -> Room:
            estimate = self._estimates.of(candidate)
            return {limit: left for limit, left in estimate.room.items() if limit != HOST} if estimate else None

        moved = []
        for step in self._ladder.to_spill(partly=not self._ceilings.no_partial_offload):
            room = gpu_room(settings)
            if room and min(room.values()) >= 0:
                break
            if is_lower(step.setting, step.value, getattr(settings, step.setting)):
                moved.append(Step(step.setting, getattr(settings, step.setting)))
                settings = self._with(settings, step.setting, step.value)
        room = gpu_room(settings)
        if settings.devices and room and min(room.values()) >= 0:
            for step in reversed(moved):
                settings = self._raise(settings, step, gpu_room)
        idle = moved and not (settings.gpu_layers or settings.op_offload or self._wish.pins("devices"))
        return self._with(settings, "devices", ()) if idle else settings

    def _ubatch_is_affordable(self) -> bool:
        """A named ubatch stays while its workspace is under a third of the budget."""
        if not self._wish.names("ubatch"):
            return False
        estimate = self._estimates.of(self._take_all(self._start, self._ladder.before_spilling(keep_ubatch=True))[0])
        places = self._start.devices or (HOST,)
        workspace = sum(usage.compute for usage in estimate.memory if usage.device in places) if estimate else 0
        return workspace < self._budget_in_play() / 3

    def _budget_in_play(self) -> int:
        return sum(map(self._estimates.budget.of, self._start.devices or (HOST,)))

    def _descend(self, settings: Settings, steps: list[Step], estimate_of: Estimator) -> tuple[Settings, list[Step]]:
        """Take the steps that help until it fits. Returns, with the settings, what each step replaced."""
        given_up = []
        self.least = estimate_of(settings) or self.least
        for step in steps:
            if self.least.fits:
                break
            if not self._applies(step, settings):
                continue
            lower = self._with(settings, step.setting, step.value)
            estimate = estimate_of(lower)
            if estimate and estimate.saves_over(self.least) > step.must_save * self._budget_in_play():
                given_up.append(Step(step.setting, getattr(settings, step.setting)))
                settings, self.least = lower, estimate
        return settings, given_up

    def _take_all(self, settings: Settings, steps: list[Step]) -> tuple[Settings, list[Step]]:
        given_up = []
        for step in steps:
            lower = self._with(settings, step.setting, step.value)
            if self._applies(step, settings) and self._estimates.of(lower):
                given_up.append(Step(step.setting, getattr(settings, step.setting)))
                settings = lower
        return settings, given_up

    def _applies(self, step: Step, settings: Settings) -> bool:
        if step.setting == "kv_type" and self._ceilings.no_risky_options and is_quantized(step.value):
            return False
        return is_lower(step.setting, step.value, getattr(settings, step.setting))

    def _restore_what_fits(self, settings: Settings, given_up: Iterable[Step]) -> Settings:
        """Raise each lowered setting again as far as it fits, starting with the one lowered last."""
        for step in reversed(list(given_up)):
            if step.setting == "context" and not self._wish.names("context"):
                step = Step("context", min(step.value, self._context_worth_having(settings)))
            settings = self._raise(settings, step, self._room)
        return settings

    def _context_worth_having(self, settings: Settings) -> int:
        most = automatic_context(self._wish, self._shape, self._estimates.budget, settings)
        if settings.cpu_moe_layers and self._wish.names("ubatch") != self._wish.names("moe_cache"):
            return min(most, max(ROOMY_CONTEXT, self._wish.min_context or 0))  # the rest goes to the other one
        return most

    def _use_what_is_left(self, settings: Settings) -> Settings:
        """With weights on the host, spare GPU memory buys faster prompts or faster answers."""
        on_host = not settings.all_on_gpus(self._shape.layers)
        if (
            not (on_host and settings.devices and settings.op_offload)
            or self._shape.embedding
            or self._estimates.paging
        ):
            return settings
        requested = self._wish
        if not requested.names("ubatch") and not requested.pins("ubatch"):
            most = LARGEST_UBATCH_BESIDE_EXPERT_CACHE if settings.moe_cache else LARGEST_AUTOMATIC_UBATCH
            most = min(
                most, requested.batch or most, self._ceilings.ubatch or most, max(settings.context, MODEST_CONTEXT)
            )
            return self._raise(settings, Step("ubatch", most), self._room)
        if settings.cpu_moe_layers and not requested.names("moe_cache") and not requested.pins("moe_cache"):
            cached = self._raise(settings, Step("moe_cache", self._budget_in_play()), self._room)
            return cached if cached.moe_cache >= LEAST_AUTOMATIC_EXPERT_CACHE else settings
        return settings

    def _raise(self, settings: Settings, to: Step, room_of: Callable[[Settings], Room]) -> Settings:
        current = getattr(settings, to.setting)
        if not is_lower(to.setting, current, to.value):
            return settings
        values = values_between(to.setting, current, to.value)
        best = last_that_fits(values, lambda value: room_of(self._with(settings, to.setting, value)))
        return self._with(settings, to.setting, best)

    def _room(self, settings: Settings) -> Room:
        estimate = self._estimates.of(settings)
        return estimate.room if estimate else None

    def _with(self, settings: Settings, setting: str, value: Any) -> Settings:
        return with_derived(replace(settings, **{setting: value}), self._wish, self._shape)

    def _plan(self, settings: Settings) -> Plan:
        reasons = dict(self._reasons)
        if settings.ubatch > settings.context:  # the engine would cut it without a word
            settings = self._with(settings, "ubatch", settings.context)
            reasons["ubatch"] = "a ubatch cannot be longer than the context"
        if settings.moe_cache and settings.all_on_gpus(self._shape.layers):
            settings = self._with(settings, "moe_cache", 0)
            reasons["moe_cache"] = "every expert is on a GPU already"
        estimate = self._estimates.of(settings) or self.least
        # A setting that memory cut further than a rule did is explained by memory.
        reasons = {
            name: reason
            for name, reason in reasons.items()
            if reason != self._reasons.get(name) or getattr(settings, name) == getattr(self._start, name)
        }
        budget = self._estimates.budget
        return Plan(
            settings=estimate.settings,
            memory=estimate.memory,
            budget=budget,
            wanted=self._wanted,
            changes=changes_between(self._wanted, estimate.settings, self._wish, self._shape, budget, reasons),
            pages_from_disk=self._estimates.paging,
        )

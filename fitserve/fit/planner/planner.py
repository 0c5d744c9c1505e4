"""Turn the requested settings into a plan: the best settings that fit the budget.

    defaults.py     fills in the automatic settings, and applies what the model and earlier failures rule out
    search.py       lowers settings in the order of fit/ladder.py until they fit, then restores what it can
    estimates.py    tells the search whether settings fit, from a dry run of the engine
    ranking.py      tells which of two placements is faster
    card_choice.py  tells which cards are worth using

This module decides which searches to run, and which result to take.
"""

from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.ladder import MODEST_CONTEXT, Strategy, longest_context
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import ModelShape
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.planner import card_choice
from fitserve.fit.planner.defaults import devices_to_use, wanted_settings
from fitserve.fit.planner.estimates import DryRun, Estimator
from fitserve.fit.planner.ranking import NOTABLY_FASTER, nominal_speedometer
from fitserve.fit.planner.reasons import shortage
from fitserve.fit.planner.search import Search
from fitserve.fit.settings import RequestedSettings


def make_plan(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun
) -> Plan:
    """Find the best settings that fit, or raise `NoFitError`.

    The host also keeps room for traffic. If that room leaves the model cramped, it is made smaller until it does not.
    """
    dry_run = cache(dry_run)
    traffic_sizes = [budget.traffic, *budget.traffic.smaller()] if budget.traffic else [None]
    cramped_plans = []
    refusal = NoFitError()
    for traffic in traffic_sizes:
        try:
            plan = _plan_with_soft_minimum(requested, shape, replace(budget, traffic=traffic), ceilings, dry_run)
        except NoFitError as error:
            refusal = error
            continue
        if not _is_cramped(plan, requested):
            return plan
        cramped_plans.append(plan)
    if not cramped_plans:
        raise refusal
    return cramped_plans[0]  # less room for traffic did not cure it, so traffic keeps the most


def _is_cramped(plan: Plan, requested: RequestedSettings) -> bool:
    needed = requested.context or max(MODEST_CONTEXT, requested.soft_min_context or 0)
    return plan.pages_from_disk or plan.settings.context < min(needed, plan.wanted.context)


def _plan_with_soft_minimum(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun
) -> Plan:
    """Treat --soft-min-context as --min-context, unless then nothing fits or the weights page from disk."""
    longest = longest_context(requested, shape)
    soft_minimum = min(requested.soft_min_context or 0, requested.context or longest, longest)
    if soft_minimum > (requested.min_context or 0):
        with suppress(NoFitError):
            plan = _preferred_plan(replace(requested, min_context=soft_minimum), shape, budget, ceilings, dry_run)
            if not plan.pages_from_disk:
                return plan
    return _preferred_plan(requested, shape, budget, ceilings, dry_run)


def _preferred_plan(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun
) -> Plan:
    """Take the balanced plan, unless the strategy for --prefer finds one that really gives more of that."""
    estimator = Estimator(shape, budget, ceilings, dry_run)
    balanced = _plan_with_strategy(Strategy.BALANCED, requested, estimator)
    if not requested.prefer:
        return balanced
    try:
        other = _plan_with_strategy(Strategy[requested.prefer.upper()], requested, estimator)
    except NoFitError:
        return balanced
    if other.pages_from_disk and not balanced.pages_from_disk:
        return balanced
    if requested.prefer == "context":
        is_better = other.settings.context > balanced.settings.context
    else:
        is_better = _nominal_speed(other, shape) > _nominal_speed(balanced, shape) * NOTABLY_FASTER
    return other if is_better else balanced


def _nominal_speed(plan: Plan, shape: ModelShape) -> float:
    speed = nominal_speedometer(shape, plan.budget).of(plan.settings)
    return speed.generation if speed else 0


def _plan_with_strategy(strategy: Strategy, requested: RequestedSettings, estimator: Estimator) -> Plan:
    """Try the places for the weights, fastest first: local GPUs, all GPUs, the host's RAM too, and the disk."""
    shape, budget = estimator.shape, estimator.budget
    local_devices = devices_to_use(requested, budget, remote=False)
    all_devices = devices_to_use(requested, budget, remote=True)
    estimator.tensor_split = dict(zip(all_devices, requested.tensor_split or (), strict=False))
    if with_a_share := tuple(name for name, share in estimator.tensor_split.items() if share):
        local_devices = all_devices = with_a_share
    estimator.pages_from_disk = False

    def search_on(devices: tuple[str, ...]) -> Search:
        return Search(wanted_settings(requested, shape, budget, devices), requested, strategy, estimator)

    def on_fewest_cards(plan: Plan) -> Plan:
        if plan.pages_from_disk or not card_choice.are_left_to_us(requested):
            return plan
        for subset in card_choice.smaller_sets(plan, without=estimator.ceilings.dropped_devices):
            with suppress(NoFitError):
                other = search_on(subset).keep_in_place()
                if other and (better := _on_fewer_cards(other, plan, strategy, requested, shape)):
                    return card_choice.in_place_of(plan, better)
        return plan

    # The network is slow, so other machines come in only if they must.
    if local_devices != all_devices and not estimator.tensor_split:
        with suppress(NoFitError):
            if plan := search_on(local_devices).keep_in_place():
                return on_fewest_cards(plan)

    search = search_on(all_devices)
    plan = search.keep_in_place() or search.spill_to_host() or search.page_from_disk()
    if plan is None:
        raise NoFitError(shortage(search.lowest, requested, budget))
    return on_fewest_cards(plan) if local_devices == all_devices else plan


def _on_fewer_cards(
    fewer: Plan, plan: Plan, strategy: Strategy, requested: RequestedSettings, shape: ModelShape
) -> Plan | None:
    """Take the plan on fewer cards if it is as good, or faster. As for the host, settings go before a slow card."""
    if card_choice.is_as_good(fewer, than=plan):
        return fewer
    is_faster = _nominal_speed(fewer, shape) > _nominal_speed(plan, shape)  # not if it has lost a head
    if strategy is Strategy.CONTEXT or not is_faster:
        return None
    return card_choice.traded_for_speed(fewer, than=plan, requested=requested)

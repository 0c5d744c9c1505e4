"""Which models share the machine: those planned together at start, and those that must make way."""

import logging
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from fitserve.fit.attempt import Value
from fitserve.fit.budget import Budget, budget_for
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.fit.memory import HOST, Hardware, Memory
from fitserve.fit.plan import NoFitError
from fitserve.fit.remedies import Lessons
from fitserve.fit.settings import Wish
from fitserve.fit.sharing import Claim, sacrifices, share_out
from fitserve.process.worker import WorkerFailedError
from fitserve.supervisor.errors import CannotServeError
from fitserve.supervisor.runner import Runner

# The real load meets the same trouble, and reports it.
PLANNING_ERRORS = (NoFitError, WorkerFailedError, CannotServeError)


async def plan_together(runners: Sequence[Runner]) -> dict[str, dict[str, int]]:
    """The models to load at start, each with the bytes to leave for it."""
    claims, broken = [], {}
    room: dict[str, int] = {}
    for runner in runners:
        model, wish = runner.model, runner.spec.wish
        try:
            budget = model.budget(await model.survey(), Lessons())
            alone = modest = await model.plan(wish, budget, Lessons())
            if not wish.names("context") and alone.settings.context > max(ROOMY_CONTEXT, wish.min_context or 0):
                modest = await model.plan(
                    replace(wish, context=max(ROOMY_CONTEXT, wish.min_context or 0)), budget, Lessons()
                )
        except PLANNING_ERRORS:
            broken[runner.spec.id] = dict[str, int]()
            continue
        claims.append(Claim(runner.spec.id, _totals(modest.memory), _totals(alone.memory), runner.spec.load == "start"))
        room = {device.name: device.bytes for device in budget.devices} | {HOST: budget.host}
    return share_out(claims, room) | broken


async def make_room(newcomer: Runner, candidates: Sequence[Runner]) -> None:
    """Evict those that must go, each once it has finished answering."""
    async with newcomer.site.load_lock:
        victims = await _who_must_go(newcomer, candidates, newcomer.spec.wish, Lessons())
    try:
        for victim in victims:
            victim.leases.closing = True
        for victim in victims:
            await victim.leases.until_unused()
            await _evict(victim, newcomer)
    finally:
        for victim in victims:
            victim.leases.closing = False


async def evict_idle(claimant: Runner, candidates: Sequence[Runner], wish: Wish, lessons: Lessons) -> bool:
    """For a model that needs more than was thought. It holds the load lock, so it must wait for nobody."""
    evicted = False
    for victim in await _who_must_go(claimant, [each for each in candidates if each.idle], wish, lessons):
        if victim.idle:
            await _evict(victim, claimant)
            evicted = True
    return evicted


async def _evict(victim: Runner, claimant: Runner) -> None:
    if victim.loaded:
        victim.record.evictions += 1
        victim.record.say(logging.INFO, "evicted", f"unloaded to make room for {claimant.spec.id}")
    await victim.unload("another model needed its memory")


async def _who_must_go(newcomer: Runner, candidates: Sequence[Runner], wish: Wish, lessons: Lessons) -> list[Runner]:
    """The fewest of `candidates`, taken in order, without whom the newcomer does as well as it can."""
    if not candidates:
        return []
    try:
        hardware = await newcomer.model.survey()
    except PLANNING_ERRORS:
        return []

    async def losses(gone: Sequence[Runner]) -> set[tuple[str, Value]]:
        budget = _budget_without(newcomer, hardware, gone, lessons)
        try:
            return sacrifices(await newcomer.model.plan(wish, budget, lessons), wish)
        except PLANNING_ERRORS:
            return {("fits", False)}

    now = await losses(())
    unavoidable = await losses(candidates) if now else now
    victims: list[Runner] = []
    for candidate in candidates:
        if now <= unavoidable:
            break
        victims.append(candidate)
        now = await losses(victims)
    for victim in victims[:-1]:
        if await losses(others := [each for each in victims if each is not victim]) <= unavoidable:
            victims = others
    return victims


def _budget_without(newcomer: Runner, hardware: Hardware, gone: Sequence[Runner], lessons: Lessons) -> Budget:
    claimed = newcomer.site.claimed_by_others(newcomer.spec.id)
    freed: Counter[str] = Counter()
    unpromised: Counter[str] = Counter()
    for runner in gone:
        held, promised = claims_of(runner)
        freed.update(held)
        unpromised.update(promised)
    devices = tuple(replace(each, free=each.free + freed[each.name]) for each in hardware.devices)
    host = replace(hardware.host, free=hardware.host.free + freed[HOST], own=hardware.host.own - freed[HOST])
    others, promises = Counter(claimed.held) - freed, Counter(claimed.promised) - unpromised
    return budget_for(Hardware(devices, host), newcomer.site.policy.limits, lessons.corrections, others, promises)


def claims_of(runner: Runner) -> tuple[dict[str, int], dict[str, int]]:
    """What a model holds, and what it needs although it looks free: page cache, and all of it during a restart."""
    plan, worker = runner.record.plan, runner.model.worker
    if not plan or not runner.loaded:
        return {}, {}
    if runner.state == "recovering" and not (worker and worker.alive):
        return {}, _totals(runner.memory)
    mapped = sum(usage.mapped for usage in runner.memory)
    return {usage.device: usage.anonymous for usage in runner.memory}, {HOST: mapped + plan.settings.prompt_cache}


def _totals(memory: Memory) -> dict[str, int]:
    return {usage.device: usage.total for usage in memory}

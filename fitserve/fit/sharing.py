"""Share one machine's memory among several models, and choose which of them make way for another."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fitserve.fit.attempt import Value
from fitserve.fit.budget import Budget, Corrections, Limits, Traffic, budget_for
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.fit.memory import HOST, Hardware
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.settings import RequestedSettings, is_lower

Bytes = Mapping[str, int]  # by device


class Claim(NamedTuple):
    model: str
    need: Bytes  # to serve without a sacrifice
    want: Bytes  # what it would take if it were alone
    must_stay: bool
    room: Bytes = MappingProxyType({})  # what there was for all models together


def sacrifices(plan: Plan, requested: RequestedSettings) -> set[tuple[str, Value]]:
    """What a plan gives up that is worth another model's memory. An automatic context past 32,768 is not."""

    def matters(setting: str) -> bool:
        if requested.names(setting):
            return True
        return plan.settings.context < ROOMY_CONTEXT if setting == "context" else setting != "prompt_cache"

    lost = {
        (change.setting, change.effective)
        for change in plan.changes
        if matters(change.setting) and is_lower(change.setting, change.effective, change.requested)
    }
    return lost | {("pages_from_disk", True)} if plan.pages_from_disk else lost


def share_out(claims: Sequence[Claim], budget: Bytes) -> dict[str, dict[str, int]]:
    """The models that stay loaded together, each with its bytes. What is left over goes by what each wants."""
    group = [claim for claim in claims if claim.must_stay] or list(claims[:1])
    for claim in claims:
        if claim not in group and all(_sum([*group, claim], "need", name) <= room for name, room in budget.items()):
            group.append(claim)

    def share(claim: Claim, name: str) -> int:
        needed, wanted = _sum(group, "need", name), _sum(group, "want", name)
        need, want = claim.need.get(name, 0), claim.want.get(name, 0)
        if needed > budget[name]:
            return need * budget[name] // needed
        if wanted <= budget[name]:
            return max(need, want)
        return need + (want - need) * (budget[name] - needed) // (wanted - needed)

    return {claim.model: {name: share(claim, name) for name in budget} for claim in claims if claim in group}


def _sum(claims: Sequence[Claim], amount: str, device: str) -> int:
    return sum(getattr(claim, amount).get(device, 0) for claim in claims)


class Neighbour(Struct, frozen=True, kw_only=True):
    """Another of this server's models."""

    model: str
    held: dict[str, int] = {}  # by device; already missing from what is free
    promised: dict[str, int] = {}  # still looks free, but must be left alone
    evictable: bool = False
    idle: bool = False
    last_used: float = 0.0


class Machine(Struct, frozen=True):
    """All that a model's budget follows from."""

    hardware: Hardware
    limits: Limits
    corrections: Corrections
    neighbours: tuple[Neighbour, ...] = ()
    traffic: Traffic | None = None

    def credible_withheld(self) -> dict[str, int]:
        """A device cannot be withholding what it has given to a neighbour, so at most what is left."""
        shared = {name for each in self.neighbours for name, size in each.held.items() if size}
        left = {each.name: each.free for each in self.hardware.devices if each.name in shared}
        return {name: min(size, left.get(name, size)) for name, size in self.corrections.withheld.items()}

    def budget(self, without: Collection[str] = ()) -> Budget:
        """As it would be with those neighbours unloaded."""
        freed, held, promised = Counter[str](), Counter[str](), Counter[str]()
        for each in self.neighbours:
            (freed if each.model in without else held).update(each.held)
            promised.update({} if each.model in without else each.promised)
        devices = tuple(replace(each, free=each.free + freed[each.name]) for each in self.hardware.devices)
        host = self.hardware.host
        host = replace(host, free=host.free + freed[HOST], own=host.own - freed[HOST])
        budget = budget_for(Hardware(devices, host), self.limits, self.corrections, held, promised)
        if not self.traffic:
            return budget
        cap = self.corrections.caps.get(HOST)
        uncapped = budget_for(Hardware((), host), self.limits, replace(self.corrections, caps={}), held, promised)
        traffic = self.traffic.within(self.limits.ram_of(host.total), cap)
        return replace(budget, traffic=traffic, beyond_cap=uncapped.host - budget.host)


def eviction_order(neighbours: Collection[Neighbour], *, idle_since: float | None = None) -> list[str]:
    """Those that may be evicted, or of them those idle since then. The idle and least recently used come first."""
    evictable = [each for each in neighbours if each.evictable]
    if idle_since is not None:
        evictable = [each for each in evictable if each.idle and each.last_used <= idle_since]
    return [each.model for each in sorted(evictable, key=lambda each: (not each.idle, each.last_used))]


def choose_victims(
    machine: Machine, order: list[str], requested: RequestedSettings, plan: Callable[[Budget], Plan]
) -> list[str]:
    """The fewest of `order`, taken from its start, without whom the wish is met as well as it can be."""

    def losses(gone: list[str]) -> set[tuple[str, Value]]:
        try:
            return sacrifices(plan(machine.budget(gone)), requested)
        except NoFitError:
            return {("fits", False)}

    now = losses([])
    unavoidable = losses(order) if now else now
    victims: list[str] = []
    for candidate in order:
        if now <= unavoidable:
            break
        victims.append(candidate)
        now = losses(victims)
    for victim in victims[:-1]:
        if losses(others := [each for each in victims if each != victim]) <= unavoidable:
            victims = others
    return victims

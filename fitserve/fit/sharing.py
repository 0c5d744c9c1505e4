"""Share one machine's memory among several models, and choose which of them make way for another."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fitserve.fit.attempt import Value
from fitserve.fit.budget import Budget, Corrections, Limits, Traffic, budget_for, with_host_share
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.fit.memory import HOST, Hardware, Memory, footprints, usage_on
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
        if setting == "context":
            return plan.settings.context < ROOMY_CONTEXT
        if setting == "speculation" and plan.wanted.rollback:  # for n-grams alone, it goes before spare context
            return plan.wanted.mtp or plan.wanted.draft
        return setting not in ("prompt_cache", "pipeline")

    lost = {
        (change.setting, change.effective)
        for change in plan.changes
        if matters(change.setting) and is_lower(change.setting, change.effective, change.requested)
    }
    return lost | {("pages_from_disk", True)} if plan.pages_from_disk else lost


def spare_host_bytes(plan: Plan) -> int:
    """What the plan leaves of the host's budget, with a full prompt cache and the most traffic."""
    used = with_host_share(footprints(plan.memory), plan.budget.devices)[HOST]
    return plan.budget.host - used - plan.settings.prompt_cache - plan.budget.for_traffic


def caches_could_cover(need: Bytes, budget: Budget, others: Memory) -> bool:
    """Whether it is worth asking other models for context: without their whole caches, a newcomer would have room."""
    on_gpus = sum(need.get(device.name, 0) for device in budget.devices)
    if not on_gpus:
        return need.get(HOST, 0) <= budget.host + usage_on(others, HOST).cache
    return on_gpus <= sum(device.bytes + usage_on(others, device.name).cache for device in budget.devices)


def share_out(claims: Sequence[Claim], budget: Bytes) -> dict[str, dict[str, int]]:
    """The models that stay loaded together, each with its bytes. What is left over goes by what each wants."""

    def fit_together(models: Sequence[Claim]) -> bool:
        return all(sum(model.need.get(device, 0) for model in models) <= room for device, room in budget.items())

    group = [claim for claim in claims if claim.must_stay] or list(claims[:1])
    for claim in claims:
        if claim not in group and fit_together([*group, claim]):
            group.append(claim)

    def share(claim: Claim, device: str) -> int:
        room, need, want = budget[device], claim.need.get(device, 0), claim.want.get(device, 0)
        all_need = sum(model.need.get(device, 0) for model in group)
        all_want = sum(model.want.get(device, 0) for model in group)
        if all_need > room:
            return need * room // all_need
        if all_want <= room:
            return max(need, want)
        return need + (want - need) * (room - all_need) // (all_want - all_need)

    return {claim.model: {device: share(claim, device) for device in budget} for claim in claims if claim in group}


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
        """What the devices withheld, but no more than is free now where a neighbour has since been given memory."""
        withheld = dict(self.corrections.withheld)
        for device in self.hardware.devices:
            is_shared = any(neighbour.held.get(device.name) for neighbour in self.neighbours)
            if is_shared and device.name in withheld:
                withheld[device.name] = min(withheld[device.name], device.free)
        return withheld

    def budget(self, without: Collection[str] = ()) -> Budget:
        """The model's budget, as it would be with those neighbours unloaded."""
        freed, held, promised = Counter[str](), Counter[str](), Counter[str]()
        for neighbour in self.neighbours:
            if neighbour.model in without:
                freed.update(neighbour.held)
            else:
                held.update(neighbour.held)
                promised.update(neighbour.promised)
        devices = tuple(replace(device, free=device.free + freed[device.name]) for device in self.hardware.devices)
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
    """The models that may be evicted, or only those idle since then. The idle and least recently used come first."""
    models = [model for model in neighbours if model.evictable]
    if idle_since is not None:
        models = [model for model in models if model.idle and model.last_used <= idle_since]
    models.sort(key=lambda model: (not model.idle, model.last_used))
    return [neighbour.model for neighbour in models]


def choose_victims(
    machine: Machine, order: list[str], requested: RequestedSettings, plan: Callable[[Budget], Plan]
) -> list[str]:
    """The fewest of `order`, taken from its start, without whom the model gives up as little as it can."""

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
    for victim in victims[:-1]:  # an early one may not be needed beside the later ones
        others = [other for other in victims if other != victim]
        if losses(others) <= unavoidable:
            victims = others
    return victims

"""Decide which of a server's models may hold how much memory.

The arbiter does no work and makes nobody wait. It keeps the limits, the shares and the evictions, and wakes the models
whose turn has come. Each model's own task then acts on what it reads here.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fitserve.fit.budget import SCRATCH_POOL, TrafficBounds, with_host_share
from fitserve.fit.ladder import MODEST_CONTEXT
from fitserve.fit.memory import HOST, Memory, combined, footprints
from fitserve.fit.sharing import Bytes, Claim, Neighbour, eviction_order, share_out
from fitserve.hardware.host import read_host
from fitserve.planning.session import Neighbourhood
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.supervisor.parked import ParkedConversations
from fitserve.supervisor.record.snapshot import Snapshot
from fitserve.supervisor.states import LOADED, State

Shares = dict[str, dict[str, int]]  # bytes, by model and device


class NeedsRoomError(Exception):
    """Ends a piece of work that cannot go on until these models have unloaded.

    With `need`, they are only asked to leave that much free by shortening their contexts.
    """

    def __init__(self, victims: Sequence[str], need: Bytes | None = None) -> None:
        self.victims, self.need = victims, need


class _Request(NamedTuple):
    """A newcomer's request for other models' unused context."""

    need: dict[str, int]
    unanswered: set[str]


class Arbiter(Neighbourhood):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        # Two models that planned at once would each count on the memory that the other is about to take.
        self.load_lock = asyncio.Lock()
        self.parked = ParkedConversations()
        self.started = False
        self.is_changing_limits = False
        self._host_total = read_host().total
        self._snapshots: dict[str, Snapshot] = {}
        self._wakers: dict[str, Callable[[], None]] = {}
        self._never_evicted: set[str] = set()
        self._may_shrink: set[str] = set()  # whose contexts a newcomer may take from
        self._grows_context = policy.grow_context
        self._residents: set[str] = set()  # the models that load at start
        self._shares: Shares = {}  # kept for each model until it has taken its own
        self._evictions: dict[str, set[str]] = {}  # for each model that needs room, those that must make it
        self._requests: dict[str, _Request] = {}  # by newcomer
        self._news = asyncio.Event()

    # What the models are doing

    def add(self, spec: ModelSpec, wake: Callable[[], None]) -> None:
        self._snapshots[spec.id] = Snapshot()
        self._wakers[spec.id] = wake
        self.follow(spec)

    def follow(self, spec: ModelSpec) -> None:
        """Note what the spec allows to be done to its model. A reload may change that."""
        self._never_evicted.discard(spec.id)
        self._may_shrink.discard(spec.id)
        if spec.load == "start":
            self._never_evicted.add(spec.id)
            self._residents.add(spec.id)
        if spec.load == "demand":
            self._residents.discard(spec.id)
        keeps_context = spec.requested.pins("context") or (spec.load == "start" and spec.requested.names("context"))
        if self._grows_context and not keeps_context:
            self._may_shrink.add(spec.id)

    def publish(self, model: str, snapshot: Snapshot) -> None:
        self._snapshots[model] = snapshot
        if snapshot.state not in LOADED:
            self._wake([*self._claimants_of(model), *self._requests])
        self._spread_news()

    async def until(self, holds: Callable[[], bool]) -> None:
        """For tasks other than the models' own. `holds` is asked again whenever any model has a new snapshot."""
        while not holds():
            await self._news.wait()

    # Budgets

    def neighbours_of(self, model: str) -> tuple[Neighbour, ...]:
        return tuple(self._as_neighbour(other) for other in self._snapshots if other != model)

    def parked_bytes(self) -> int:
        return self.parked.size

    @property
    def traffic_bounds(self) -> TrafficBounds:
        """What requests may hold: within the limits, and within the room that each loaded model's plan has left."""
        rooms = []
        for snapshot in self._snapshots.values():
            if snapshot.load and snapshot.state in LOADED and (traffic := snapshot.load.plan.budget.traffic):
                rooms.append(traffic.memory)
        return self.traffic.within(self.limits.ram_of(self._host_total), *rooms).bounds

    # Shares, at the start and under new limits

    def share_at_start(self, claims: Mapping[str, Claim | None]) -> Collection[str]:
        """Keep a share for each model that fits beside the others, until it has loaded. Returns those models."""
        self._shares = _shares_for([claim for claim in claims.values() if claim])
        # One that could not be sized is loaded all the same, and so says what is wrong with it.
        self._shares |= {model: {} for model, claim in claims.items() if not claim}
        self._residents = set(self._shares)
        return self._residents

    def finish_start(self) -> None:
        self.started = True
        self._shares = {}
        self._wake(self._wakers)
        self._spread_news()

    def is_resident(self, model: str) -> bool:
        return model in self._residents

    @contextmanager
    def sharing_anew(self, claims: Sequence[Claim]) -> Iterator[Shares]:
        """Meanwhile each model with a share counts as holding just that, whatever it holds yet."""
        self._shares = _shares_for(claims) if len(claims) > 1 else {}
        self.is_changing_limits = True
        try:
            yield dict(self._shares)
        finally:
            self._shares = {}
            self.is_changing_limits = False

    def share_taken(self, model: str) -> None:
        self._shares.pop(model, None)

    # Making room: by a shorter context, or else by eviction

    def evictable_for(self, model: str, *, idle_since: float | None = None) -> list[str]:
        return eviction_order(self.neighbours_of(model), idle_since=idle_since)

    def with_spare_context(self, beside: str) -> list[str]:
        """The loaded models that might do with a shorter context, the least recently used first."""
        loaded = {
            model: snapshot
            for model, snapshot in self._snapshots.items()
            if model in self._may_shrink and model != beside and snapshot.state in LOADED
        }
        spare = [model for model, snapshot in loaded.items() if snapshot.context > MODEST_CONTEXT]
        return sorted(spare, key=lambda model: loaded[model].last_used)

    def memory_of(self, models: Collection[str]) -> Memory:
        return combined(usage for model in models for usage in self._snapshots[model].memory)

    def make_room(self, wanted: NeedsRoomError, claimant: str) -> None:
        """Evicted models finish their answers and unload, and stay unloaded until `end_evictions`."""
        self._requests.pop(claimant, None)
        if wanted.need is None:
            self._evictions.setdefault(claimant, set()).update(wanted.victims)
        else:
            need = {device: size + SCRATCH_POOL for device, size in wanted.need.items()}
            self._requests[claimant] = _Request(need, set(wanted.victims))
        self._wake(wanted.victims)

    def room_wanted_from(self, model: str) -> str | None:
        """The newcomer that waits for this model to shorten its context, if any."""
        return next((newcomer for newcomer, request in self._requests.items() if model in request.unanswered), None)

    def has_given_what_it_can(self, model: str, newcomer: str) -> None:
        if request := self._requests.get(newcomer):
            request.unanswered.discard(model)
            self._wake([newcomer])

    def has_made_room(self, claimant: str) -> bool:
        awaited = set(self._evictions.get(claimant, ()))
        if request := self._requests.get(claimant):
            awaited |= request.unanswered
        return not any(self._snapshots[model].state in LOADED for model in awaited)

    def end_evictions(self, claimant: str) -> None:
        """The claimant has loaded, or no longer needs the room. Victims that are still loaded serve on."""
        self._requests.pop(claimant, None)
        self._wake(self._evictions.pop(claimant, ()))

    def evicted_for(self, model: str) -> str | None:
        """The model for which this one must make room, if any."""
        return next(iter(self._claimants_of(model)), None)

    def may_load(self, model: str) -> bool:
        """A victim waits for its claimant, or the two could take the memory from each other for ever."""
        return self.started and not self.evicted_for(model)

    def _claimants_of(self, model: str) -> list[str]:
        return [claimant for claimant, victims in self._evictions.items() if model in victims]

    def _wake(self, models: Collection[str]) -> None:
        for model in models:
            self._wakers[model]()

    def _spread_news(self) -> None:
        self._news.set()
        self._news.clear()

    def _as_neighbour(self, model: str) -> Neighbour:
        snapshot = self._snapshots[model]
        share = self._requests[model].need if model in self._requests else self._shares.get(model, {})
        if not snapshot.load or snapshot.state not in LOADED:
            return Neighbour(model=model, promised={} if snapshot.state is State.FAILED else share)

        plan = snapshot.load.plan
        if snapshot.state is State.RECOVERING:  # its worker is gone, and the next one will want as much
            held = {}
            promised = footprints(snapshot.memory)
        else:
            held = with_host_share({usage.device: usage.anonymous for usage in snapshot.memory}, plan.budget.devices)
            # Scratch memory that grows with use, mapped weights and an empty prompt cache all look free.
            promised = {usage.device: usage.scratch for usage in plan.memory}
            promised[HOST] = sum(usage.mapped for usage in snapshot.memory) + plan.settings.prompt_cache
        promised = with_host_share(promised, plan.budget.devices)
        if self.is_changing_limits and share:
            promised = {device: size - held.get(device, 0) for device, size in share.items()}
        return Neighbour(
            model=model,
            held=held,
            promised=promised,
            evictable=model not in self._never_evicted,
            idle=snapshot.state in (State.READY, State.PLANNING) and not snapshot.in_use,
            last_used=snapshot.last_used,
        )


def _shares_for(claims: Sequence[Claim]) -> Shares:
    """The last claim has the latest reading of what there is."""
    return share_out(claims, claims[-1].room) if claims else {}

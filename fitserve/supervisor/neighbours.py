"""What the models of one server know of each other: their snapshots, their inboxes and whose turn it is to load."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fitserve.fit.budget import USUAL_QUEUE, Limits, Traffic, TrafficBounds, with_host_share
from fitserve.fit.memory import HOST, footprints
from fitserve.fit.sharing import Neighbour
from fitserve.hardware.host import read_host
from fitserve.planning.spec import ModelSpec
from fitserve.supervisor.inbox import Inbox
from fitserve.supervisor.snapshot import Snapshot
from fitserve.supervisor.states import LOADED, Evict, State

CLAIMING = frozenset({State.LOADING, State.PLANNING, State.REFITTING})


class Neighbours:
    def __init__(self, limits: Limits, max_queue: int = USUAL_QUEUE) -> None:
        host = read_host()
        self.traffic = Traffic(host.total if host.limited else host.free, max_queue)
        self._host_total = host.total
        self.limits = limits  # on all of them together
        # Two loads at once would each plan with the memory that the other is about to take.
        self.turn = asyncio.Lock()
        self.inboxes: dict[str, Inbox] = {}
        self.started = self.sharing_anew = False
        self.driver_costs: dict[str, int] = {}  # of a context on each kind of card, once any worker has measured it
        self._snapshots: dict[str, Snapshot] = {}
        self._must_stay: set[str] = set()
        self._residents: set[str] = set()  # the models that load at start
        self._shares: dict[str, dict[str, int]] = {}  # kept for each model until it has taken its own
        self._made_way_for: dict[str, str] = {}
        self._news = asyncio.Event()

    @property
    def snapshots(self) -> Mapping[str, Snapshot]:
        return self._snapshots

    @property
    def traffic_bounds(self) -> TrafficBounds:
        """Within the limits, and within the room that each loaded model's plan has left."""
        plans = [
            snapshot.fit.plan for snapshot in self._snapshots.values() if snapshot.fit and snapshot.state in LOADED
        ]
        left = [plan.budget.traffic.memory for plan in plans if plan.budget.traffic]
        return self.traffic.within(self.limits.ram_of(self._host_total), *left).bounds

    def add(self, spec: ModelSpec) -> None:
        self.inboxes[spec.id], self._snapshots[spec.id] = Inbox(), Snapshot()
        self._must_stay |= {spec.id} if spec.load == "start" else set()

    def publish(self, model: str, snapshot: Snapshot) -> None:
        self._snapshots[model] = snapshot
        for victim, claimant in list(self._made_way_for.items()):
            if claimant == model and snapshot.state not in CLAIMING:
                del self._made_way_for[victim]
                self.inboxes[victim].ring()
        self._spread_news()

    async def until(self, holds: Callable[[], bool]) -> None:
        """`holds` is asked again whenever any model has a new snapshot."""
        while not holds():
            await self._news.wait()

    def share_out(self, shares: dict[str, dict[str, int]]) -> None:
        """Keep this much for each model until it has been loaded."""
        self._shares, self._residents = shares, set(shares)

    @contextmanager
    def under_new_limits(self, limits: Limits, shares: dict[str, dict[str, int]]) -> Iterator[None]:
        """Meanwhile each model with a share counts as holding just that, whatever it holds yet."""
        self.limits, self._shares, self.sharing_anew = limits, shares, True
        try:
            yield
        finally:
            self._shares, self.sharing_anew = {}, False

    def has_refitted(self, model: str) -> None:
        self._shares = {name: share for name, share in self._shares.items() if name != model}

    def finish_start(self) -> None:
        self.started, self._shares = True, {}
        for inbox in self.inboxes.values():
            inbox.ring()
        self._spread_news()

    def is_resident(self, model: str) -> bool:
        return model in self._residents

    def may_load(self, model: str) -> bool:
        """One that was evicted waits for its claimant, or the two could take the memory from each other for ever."""
        return self.started and model not in self._made_way_for

    def of(self, model: str) -> tuple[Neighbour, ...]:
        return tuple(self._neighbour(other) for other in self._snapshots if other != model)

    def held_beside(self, model: str) -> Counter[str]:
        return sum((Counter(each.held) for each in self.of(model)), Counter())

    async def evict(self, victims: Sequence[str], claimant: str, *, idle_only: bool) -> None:
        """Returns once their memory is free. Do not hold the turn, which a victim may need to finish its answers."""
        if idle_only:  # one may have got a request since it was chosen
            victims = [each for each in victims if self._neighbour(each).idle]
        self._made_way_for |= dict.fromkeys(victims, claimant)
        why = f"unloaded to make room for {claimant}"
        await asyncio.gather(*(self.inboxes[each].ask(Evict(why, claimant)) for each in victims))

    def _spread_news(self) -> None:
        self._news.set()
        self._news.clear()

    def _neighbour(self, model: str) -> Neighbour:
        snapshot = self._snapshots[model]
        if not snapshot.fit or snapshot.state not in LOADED:
            return Neighbour(
                model=model, promised={} if snapshot.state is State.FAILED else self._shares.get(model, {})
            )
        plan = snapshot.fit.plan
        if snapshot.state is State.RECOVERING:
            held, promised = {}, footprints(snapshot.memory)
        else:  # mapped weights, an empty prompt cache and scratch memory that grows with use all look free
            held = {usage.device: usage.anonymous for usage in snapshot.memory}
            promised = {usage.device: usage.scratch for usage in plan.memory}
            promised[HOST] = sum(usage.mapped for usage in snapshot.memory) + plan.settings.prompt_cache
        held = with_host_share(held, plan.budget.devices) if held else {}
        promised = with_host_share(promised, plan.budget.devices)
        if self.sharing_anew and (share := self._shares.get(model)):
            promised = {name: size - held.get(name, 0) for name, size in share.items()}
        return Neighbour(
            model=model,
            held=held,
            promised=promised,
            evictable=model not in self._must_stay,
            idle=snapshot.state is State.READY and not snapshot.in_use,
            last_used=snapshot.last_used,
        )

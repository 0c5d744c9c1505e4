"""Start workers on the cards that have room, and keep track of the rest without touching them.

A process pays for the driver's context on each card that it so much as asks, and may abort if that does not fit.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from fitserve.fit.budget import Limits
from fitserve.fit.memory import USUAL_DRIVER_BYTES, Device
from fitserve.fit.sizes import GiB
from fitserve.hardware.devices import nvml_free
from fitserve.protocol import messages as m
from fitserve.worker.process import RefusedError, Worker, WorkerFailedError
from fitserve.worker.visible_gpus import EVERY_CARD, CardView, in_usual_names

StartWorker = Callable[[CardView], Awaitable[Worker]]

MOST_DRIVER_BYTES = 3 * GiB  # past that, another program allocated between two readings


class _Reading(NamedTuple):
    free: int  # with no context of this worker's on it
    ours: int  # what our other workers held there then
    refusal: str


class Cards:
    """One worker's cards, through its restarts."""

    def __init__(
        self,
        start_scout: StartWorker,
        named: Collection[str] | None,
        costs: dict[str, int] | None = None,
        ours: Callable[[], Mapping[str, int]] = dict,
        limits: Callable[[], Limits] = Limits,
    ) -> None:
        """`costs` gathers a context's size on each kind of card. `ours` tells what our other workers hold."""
        self._start_scout, self.named, self._ours = start_scout, named, ours
        self._limits = limits  # a card that they bar is never touched
        self._costs = {} if costs is None else costs
        self._started: m.Started | None = None
        self._cards: dict[str, Device] = {}
        self._readings: dict[str, _Reading] = {}
        self._worker: Worker | None = None
        self._touched: list[str] = []

    @property
    def engine(self) -> m.Started:
        """As it starts with no card hidden."""
        assert self._started, "a worker has been started"
        return self._started

    @property
    def touched(self) -> Sequence[str]:
        return self._touched

    def among(self, devices: Collection[str]) -> list[str]:
        return [name for name in self._cards if name in devices]

    def cost_is_measured(self, name: str) -> bool:
        return self._cards[name].description in self._costs

    async def open(self, start: StartWorker, cards: Collection[str] | None = None) -> Worker:
        """A worker that has touched these cards, less any that refuse, and no others. By default, all with room.

        The present worker goes on if it can. `start` must stop it, and start the next.
        """
        if self._started is None:
            self._started = await (await self._replace(start, EVERY_CARD)).call(m.Start(), m.Started)
            self._cards = {card.name: card for card in self._started.cards}
        wanted = self._worth_trying() if cards is None else self.among(cards)
        while True:
            view = EVERY_CARD if len(wanted) == len(self._cards) else CardView(tuple(wanted))
            worker = self._worker
            if worker is None or not self._can_go_on(worker, wanted, view):
                worker = await self._replace(start, view)
            refusing = await self._touch_all(worker, wanted)
            if refusing is None:
                return worker
            wanted.remove(refusing)

    async def look_again(self) -> None:
        """Read the allowed cards that are not in use. Where NVML cannot tell, a process that may abort asks them."""
        await self._read_unused(self._allowed_cards(self._limits()))

    async def look_at_newly_allowed(self, limits: Limits) -> None:
        """Read the cards that the limits in force bar, and these would not."""
        allowed_now = self._allowed_cards(self._limits())
        await self._read_unused([name for name in self._allowed_cards(limits) if name not in allowed_now])

    async def _read_unused(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._touched:
                continue
            free = self._nvml_free(name)
            if free is None or (self._untouched(name).refusal and free >= self._cost(name)):
                self._note_reading(name, await self._scout(name))

    def complete(self, surveyed: Sequence[Device]) -> list[Device]:
        """The worker's own survey, with the cards that it has not touched."""
        by_name = {device.name: device for device in surveyed}
        cards = [by_name.pop(name) if name in by_name else self._untouched(name) for name in self._cards]
        devices = [replace(card, driver=self._cost(card.name)) for card in cards]
        seen = {card.pci_id for card in cards}
        for device in by_name.values():
            is_under_two_backends = bool(device.pci_id) and device.pci_id in seen and not device.endpoint
            if not is_under_two_backends:
                devices.append(device)
                seen.add(device.pci_id)
        return devices

    def _can_go_on(self, worker: Worker, wanted: Collection[str], view: CardView) -> bool:
        """A process cannot give a card's context back, nor come to see other cards."""
        holds_unwanted = any(name not in wanted for name in self._touched)
        sees_wrong_cards = bool(wanted) and worker.view != view
        return not (worker.failure or holds_unwanted or sees_wrong_cards)

    async def _touch_all(self, worker: Worker, names: Sequence[str]) -> str | None:
        """Returns the first card that refuses."""
        for name in names:
            if name not in self._touched and not await self._touch(worker, name):
                return name
        return None

    async def _replace(self, start: StartWorker, view: CardView) -> Worker:
        self._worker, self._touched = None, []
        self._worker = await start(view)
        return self._worker

    def _allowed_cards(self, limits: Limits) -> list[str]:
        named = self.among(self._cards if self.named is None else self.named)
        return [name for name in named if not limits.bars(self._cards[name])]

    def _worth_trying(self) -> list[str]:
        readings = ((name, self._nvml_free(name)) for name in self._allowed_cards(self._limits()))
        return [name for name, free in readings if free is None or free > self._cost(name)]

    async def _touch(self, worker: Worker, name: str) -> bool:
        before = self._nvml_free(name)
        card = await _ask(worker, name)
        if isinstance(card, str):
            self._note_reading(name, card)
            return False
        self._touched.append(name)
        self._cards[name] = replace(card, untouched=True)
        if card.description not in self._costs:
            await self._measure_cost(card, before)
        self._note_reading(name, card)
        return True

    async def _measure_cost(self, card: Device, before: int | None) -> None:
        """Measure a context's size: by NVML before and after the touch, or else by what a second process takes."""
        used = card.total - card.free
        if before is not None and (after := self._nvml_free(card.name)) is not None:
            cost = before - after
        elif not used:
            cost = 0
        elif isinstance(second := await self._scout(card.name), Device) and second.free:
            cost = card.free - second.free
        else:
            return
        if 0 <= cost <= min(used, MOST_DRIVER_BYTES):
            self._costs[card.description] = cost

    async def _scout(self, name: str) -> Device | str:
        """Touch the card from a short-lived worker, whose abort costs nothing."""
        scout = await self._start_scout(CardView((name,)))
        try:
            return await _ask(scout, name)
        except WorkerFailedError as error:  # no fault of the worker that asked
            return str(error)
        finally:
            await scout.stop()

    def _note_reading(self, name: str, found: Device | str) -> None:
        ours = self._ours().get(name, 0)
        if isinstance(found, str):
            self._readings[name] = _Reading(0, ours, refusal=found)
        else:
            free = found.free + self._cost(name) if found.free else 0
            self._readings[name] = _Reading(free, ours, refusal="")

    def _untouched(self, name: str) -> Device:
        """The card as NVML or its last reading shows it, corrected by what our other workers have taken since."""
        card, free, seen = self._cards[name], self._nvml_free(name), self._readings.get(name)
        if seen and (free is None or seen.refusal):
            likely = max(0, seen.free + seen.ours - self._ours().get(name, 0))
            free = likely if free is None else min(free, likely)
        refusal = seen.refusal if seen else ""
        return replace(card, free=min(free or 0, card.total), free_is_known=free is not None, refusal=refusal)

    def _nvml_free(self, name: str) -> int | None:
        return nvml_free([self._cards[name]])[0]

    def _cost(self, name: str) -> int:
        return self._costs.get(self._cards[name].description, USUAL_DRIVER_BYTES)


@asynccontextmanager
async def worker_on_cards(
    start: StartWorker,
    named: Collection[str] | None = None,
    limits: Limits | None = None,
    costs: dict[str, int] | None = None,
) -> AsyncIterator[tuple[Worker, Cards]]:
    """For work that needs devices and no model."""
    workers: list[Worker] = []

    async def stop() -> None:
        while workers:
            await workers.pop().stop()

    async def restart(view: CardView) -> Worker:
        await stop()
        workers.append(await start(view))
        return workers[0]

    cards = Cards(start, named, costs, limits=lambda: limits or Limits())
    try:
        yield await cards.open(restart), cards
    finally:
        await stop()


async def _ask(worker: Worker, name: str) -> Device | str:
    """The card once it is touched, or why it could not be."""
    try:
        return (await worker.call(m.Touch(name, worker.view.engine_name(name)), m.Surveyed)).devices[0]
    except RefusedError as error:
        return in_usual_names(str(error), worker.view)
    except WorkerFailedError as error:
        if error.outside:
            raise
        return " ".join(str(error).split())

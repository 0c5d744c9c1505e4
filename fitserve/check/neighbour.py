"""Play another program on the same GPUs: see what the driver has handed out, and take the rest."""

from collections.abc import Mapping, Sequence

from fitserve.check.report import Finding
from fitserve.fit.memory import Device
from fitserve.fit.plan import no_room
from fitserve.fit.sizes import MiB, mib
from fitserve.protocol import messages as m
from fitserve.worker.gpus import Cards
from fitserve.worker.process import Worker

IN_USE_FROM = 256 * MiB  # a driver keeps some memory of an idle card
PAST_THE_CARD = 64 * MiB


class Neighbour:
    """A worker without a model, on the `named` devices or else on all."""

    def __init__(self, worker: Worker, cards: Cards, named: Sequence[str] | None) -> None:
        self._worker = worker
        self._cards = cards
        self._named = named

    async def devices(self) -> list[Device]:
        survey = await self._worker.call(m.Survey(), m.Surveyed)
        devices = self._cards.complete(survey.devices)
        return [device for device in devices if self._named is None or device.name in self._named]

    async def free(self) -> dict[str, int]:
        """The free bytes of each device that has memory of its own, and that we may touch."""
        devices = await self.devices()
        return {device.name: device.free for device in devices if not device.unified and not device.untouched}

    async def leave_only(self, sizes: Mapping[str, int]) -> None:
        """Fill these devices until only so many bytes are free."""
        free = await self.free()
        await self._hold({name: max(0, free[name] - size) for name, size in sizes.items()})

    def check_driver_context(self, card: Device) -> Finding:
        """Report what a process pays for touching a card."""
        if card.untouched:
            return Finding("context", "failed", no_room(card), card.name)
        if not self._cards.cost_is_measured(card.name):
            return Finding("context", "skipped", "it could not be measured; try again on an idle card", card.name)
        return Finding("context", "ok", f"each process pays {mib(card.driver)}", card.name, {"bytes": card.driver})

    async def check_overflow(self, name: str) -> Finding:
        """Allocate more than a card has. The driver may refuse or spill, as long as a spill shows in its figures."""
        too_much = {name: (await self.free())[name] + PAST_THE_CARD}
        probe = await self._worker.call(m.Probe(too_much), m.Probed)
        if not probe.given:
            return Finding("overflow", "ok", "an allocation past the card's size fails", name, {"spills": 0})

        await self._hold(too_much)
        looks_full = (await self.free())[name] == 0
        await self._hold({})
        spills = "an allocation past the card's size spills to system memory"
        if looks_full:
            return Finding("overflow", "ok", f"{spills}, which fitserve notices", name, {"spills": 1})
        detail = f"{spills}, and the driver's figures do not show it; set --max-vram"
        return Finding("overflow", "failed", detail, name, {"spills": 1})

    async def _hold(self, sizes: dict[str, int]) -> None:
        await self._worker.call(m.Fill(sizes), m.Done)


def why_not_to_fill(device: Device, fill: bool | None) -> str | None:
    """The reason to leave a device alone, if there is one. It must be asked before any model is loaded."""
    if device.untouched:
        return "it is full"
    if device.unified:
        return "its memory is the whole machine's"
    if fill is False:
        return "--no-fill"
    held_by_others = device.total - device.free - device.driver
    if fill is None and held_by_others >= IN_USE_FROM:
        return f"other programs hold {mib(held_by_others)} of it; --fill fills it all the same"
    return None

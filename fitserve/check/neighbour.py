"""A second process on the same devices, which reads what the driver has handed out and can take the rest."""

from collections.abc import Iterator, Mapping, Sequence

from fitserve.check.report import Finding, verdict_on
from fitserve.fit.memory import Device
from fitserve.fit.plan import no_room
from fitserve.fit.sizes import MiB, mib
from fitserve.protocol import messages as m
from fitserve.worker.gpus import Cards
from fitserve.worker.process import Worker

IN_USE_FROM = 256 * MiB  # a driver keeps some memory of an idle card
PAST_THE_CARD = 64 * MiB


class Neighbour:
    def __init__(self, worker: Worker, cards: Cards, named: Sequence[str] | None) -> None:
        self._worker, self._cards, self._named = worker, cards, named

    async def devices(self) -> list[Device]:
        found = self._cards.complete((await self._worker.call(m.Survey(), m.Surveyed)).devices)
        return [device for device in found if self._named is None or device.name in self._named]

    async def free(self) -> dict[str, int]:
        return {device.name: device.free for device in await self.devices() if can_be_filled(device)}

    async def leave_only(self, sizes: Mapping[str, int]) -> None:
        free = await self.free()
        await self._worker.call(m.Fill({name: max(0, free[name] - size) for name, size in sizes.items()}), m.Done)

    def contexts(self, devices: Sequence[Device]) -> Iterator[Finding]:
        for card in (each for each in devices if self._cards.among([each.name])):
            if card.untouched:
                yield Finding("context", "failed", no_room(card), card.name)
            elif self._cards.cost_is_measured(card.name):
                yield Finding(
                    "context", "ok", f"each process pays {mib(card.driver)}", card.name, {"bytes": card.driver}
                )
            else:
                yield Finding("context", "skipped", "it could not be measured; try again on an idle card", card.name)

    async def overflow(self, name: str) -> Finding:
        """Either kind of driver is fine, as long as a spill shows in its figures."""
        free = (await self.free())[name]
        if not (await self._worker.call(m.Probe({name: free + PAST_THE_CARD}), m.Probed)).given:
            return Finding("overflow", "ok", "an allocation past the card's size fails", name, {"spills": 0})
        await self._worker.call(m.Fill({name: free + PAST_THE_CARD}), m.Done)
        shows = (await self.free())[name] == 0
        await self._worker.call(m.Fill({}), m.Done)
        detail = "an allocation past the card's size spills to system memory, " + (
            "which fitserve notices" if shows else "and the driver's figures do not show it; set --max-vram"
        )
        return Finding("overflow", verdict_on(shows), detail, name, {"spills": 1})


def can_be_filled(device: Device) -> bool:
    """Filling unified memory would starve the whole machine."""
    return not (device.unified or device.untouched)


def held_by_others(device: Device) -> int:
    """Before any load. 0 where that is too little to be another program."""
    held = device.total - device.free - device.driver
    return held if held >= IN_USE_FROM else 0

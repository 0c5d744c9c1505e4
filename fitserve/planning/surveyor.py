"""What one model finds on the machine: the worker's survey, with the nodes and host memory that it cannot see."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fitserve.fit.budget import Budget, with_host_share
from fitserve.fit.cards import AssumedCard
from fitserve.fit.memory import HOST, USUAL_DRIVER_BYTES, Device, Hardware, Host, Memory, usage_on
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import GiB
from fitserve.hardware.devices import cross_check
from fitserve.hardware.host import anonymous_bytes, read_host
from fitserve.nodes.client import NodeError, NodeInfo, ask_node
from fitserve.planning.spec import Policy
from fitserve.protocol.messages import ModelInfo, Stamp

logger = logging.getLogger("fitserve")

ASSUMED_SYSTEM_BYTES = 2 * GiB  # what the system takes of an imaginary machine


class WorkerFacts(Struct, frozen=True, kw_only=True):
    """What a model's latest worker found."""

    pid: int | None = None  # while it lives
    engine: str = ""
    info: ModelInfo | None = None
    fingerprint: str = ""
    stamps: dict[str, Stamp | None] = {}  # of the files that it opened
    warnings: tuple[str, ...] = ()  # about the engine and the GPUs that it cannot use
    hardware: Hardware | None = None
    read_at: dict[str, float] = {}  # when each device last said what is free, on the monotonic clock
    ours_when_surveyed: dict[str, int] = {}  # what all of this server's models held then


class Surveyor:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._pid = self._idle_bytes = 0
        self._connected: set[str] = set()
        self._warnings: set[str] = set()

    def record_baseline_rss(self, pid: int) -> None:
        """Note what a worker holds before it has loaded anything."""
        if pid != self._pid:
            self._pid = pid
            self._idle_bytes = anonymous_bytes(pid)
            self._connected = set()

    async def usable_nodes(self, engine_source: str) -> dict[str, NodeInfo]:
        usable = {}
        for endpoint in self._policy.nodes:
            try:
                usable[endpoint] = await ask_node(endpoint, engine_source, ours=endpoint in self._connected)
            except NodeError as error:
                if (warning := f"not using the node {endpoint}: {error}") not in self._warnings:
                    self._warnings.add(warning)
                    logger.warning("%s", warning)
        return usable

    def without_lost_nodes(self, requested: RequestedSettings, budget: Budget) -> RequestedSettings:
        """Leave out the named devices of nodes that are gone, which the planner would take for typing errors."""
        if not requested.devices:
            return requested
        present = {device.name for device in budget.devices}
        kept = (
            name for name in requested.devices if name in present or name.rpartition("/")[0] not in self._policy.nodes
        )
        return replace(requested, devices=tuple(kept))

    def hardware(
        self, found: Sequence[Device], nodes: Mapping[str, NodeInfo], loaded: Memory, others: Counter[str]
    ) -> Hardware:
        """`others` is what our other models hold."""
        self._connected |= nodes.keys()
        if cards := self._policy.assumed_gpus:
            found = [*map(_assumed, cards), *(d for d in found if d.endpoint)]
        devices = cross_check([_within_offer(_beside(device, others), nodes) for device in found])
        held = held_on_host(anonymous_bytes(self._pid) - self._idle_bytes, usage_on(loaded, HOST).anonymous, devices)
        own = anonymous_bytes(os.getpid()) + self._idle_bytes + others[HOST]
        if cards and cards[0].ram:
            return Hardware(devices, Host(total=cards[0].ram, free=cards[0].ram - ASSUMED_SYSTEM_BYTES))
        return Hardware(devices, read_host(own=own, held=held))


def held_on_host(resident: int, reported: int, devices: Sequence[Device]) -> int:
    """A unified device's memory is gone from the host's, but shows in the worker's `resident` on some systems only."""
    shared = with_host_share({device.name: device.held for device in devices}, devices)[HOST]
    return max(0, resident, shared and shared + reported)


def _assumed(card: AssumedCard) -> Device:
    return Device(
        name=card.name,
        description="assumed",
        total=card.size,
        free=card.size,
        driver=0 if card.is_mac else USUAL_DRIVER_BYTES,
        untouched=True,
        unified=bool(card.ram),
        maps_weights=card.is_mac,
        avoids_mmap=bool(card.ram) and not card.is_mac,
        bandwidth=card.bandwidth,
    )


def _beside(device: Device, others: Counter[str]) -> Device:
    return replace(device, free=max(0, device.free - others[device.name])) if device.maps_weights else device


def _within_offer(device: Device, nodes: Mapping[str, NodeInfo]) -> Device:
    if not device.endpoint:
        return device
    offer = nodes[device.endpoint].devices[int(device.name.rpartition("/")[2])]
    total = device.total if offer.limit is None else min(device.total, offer.limit)
    free = device.free if offer.free is None else offer.free
    return replace(device, total=total, free=max(0, min(free, total - device.held)))

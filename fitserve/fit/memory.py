"""What the machine has, and what a load takes of it."""

from collections.abc import Iterable

from msgspec import Struct, field

HOST = "CPU"  # the engine's name for host memory


class Device(Struct, frozen=True, kw_only=True):
    name: str
    description: str = ""
    total: int
    free: int
    # What trial allocations obtained, where they were made. `devices --json` has it under the other name.
    allocatable: int | None = field(default=None, name="gives")
    held: int = 0  # by the model being fitted, which would get it back
    unified: bool = False  # shares the host's memory
    reserved: int = 0  # the part of a unified device that firmware keeps apart from the host's
    pci_id: str | None = None
    endpoint: str | None = None  # HOST:PORT of the node that offers it


class Host(Struct, frozen=True, kw_only=True):
    total: int  # the container's limit, where that is lower
    free: int  # reclaimable page cache counts as free
    limited: bool = False  # by a container, so that no other program needs the rest
    own: int = 0  # what fitserve's processes hold besides the model being fitted
    held: int = 0


class Hardware(Struct, frozen=True):
    devices: tuple[Device, ...]
    host: Host

    def device(self, name: str) -> Device | None:
        return next((device for device in self.devices if device.name == name), None)

    def available_on(self, name: str) -> int:
        """To the model being fitted, what it holds included."""
        if name == HOST:
            return self.host.free + self.host.held
        device = self.device(name)
        return (device.free if device.allocatable is None else device.allocatable) + device.held if device else 0


class Usage(Struct, frozen=True):
    device: str
    weights: int = 0
    cache: int = 0
    compute: int = 0
    mapped: int = 0  # the part of `weights` that is page cache, which the OS can take back

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute

    @property
    def anonymous(self) -> int:
        return self.total - self.mapped


Memory = tuple[Usage, ...]


def usage_on(memory: Memory, device: str) -> Usage:
    return next((usage for usage in memory if usage.device == device), Usage(device))


def totals(memory: Memory) -> dict[str, int]:
    return {usage.device: usage.total for usage in memory}


def combined(parts: Iterable[Usage]) -> Memory:
    """One entry for each device, the host last."""
    sums: dict[str, Usage] = {}
    for part in parts:
        sofar = sums.get(part.device, Usage(part.device))
        sums[part.device] = Usage(
            part.device,
            sofar.weights + part.weights,
            sofar.cache + part.cache,
            sofar.compute + part.compute,
            sofar.mapped + part.mapped,
        )
    return tuple(sorted(sums.values(), key=lambda usage: (usage.device == HOST, usage.device)))

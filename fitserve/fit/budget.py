"""How many bytes each device and the host may give to one model."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import asdict

from fitserve.fit.memory import HOST, Device, Hardware
from fitserve.fit.sizes import Amount, MiB, amount_text
from fitserve.fit.traffic import Traffic

# Backends with a driver's context also keep a pool that no dry run shows. Under max_vram, no margin covers it.
SCRATCH_POOL = 64 * MiB


class Limits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The user's bounds. `max_vram` and `margin` apply to each device by itself."""

    max_vram: Amount | None = None
    max_ram: Amount | None = None
    margin: Amount | None = None

    def ram_of(self, total: int) -> int | None:
        return self.max_ram.of(total) if self.max_ram else None


def changes_in_words(before: Limits, after: Limits) -> str:
    changed = ((name, new) for name, new in asdict(after).items() if new != getattr(before, name))
    said = (f"{name} {amount_text(new)}" if new else f"{name} lifted" for name, new in changed)
    return " and ".join(said) or "shared anew"


class Corrections(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What failures have shown about memory that looks free."""

    withheld: dict[str, int] = {}  # reported as free but not given
    caps: dict[str, int] = {}  # where nothing could be measured
    margin_doublings: dict[str, int] = {}


class DeviceBudget(Struct, frozen=True):
    name: str
    bytes: int
    unified: bool = False
    reserved: int = 0
    remote: bool = False
    maps_weights: bool = False
    avoids_mmap: bool = False


class Budget(Struct, frozen=True):
    devices: tuple[DeviceBudget, ...]
    host: int
    host_limited: bool = False
    capped: tuple[str, ...] = ()  # where max_vram or max_ram allows less than is free
    traffic: Traffic | None = None  # whose peak must fit on the host too
    beyond_cap: int = 0  # host memory that a failure keeps from the model, and not from traffic

    @property
    def for_traffic(self) -> int:
        return self.traffic.bounds.total if self.traffic else 0

    def of(self, device: str) -> int:
        return self.host if device == HOST else next(each.bytes for each in self.devices if each.name == device)

    def binding_limit(self, devices: Collection[str]) -> str | None:
        """The user's limit, if that is what leaves so little to a model on these devices."""
        if any(name in self.capped for name in devices or [each.name for each in self.devices]):
            return "max_vram"
        return "max_ram" if not devices and HOST in self.capped else None


def with_host_share(sizes: Mapping[str, int], devices: Iterable[Device | DeviceBudget]) -> dict[str, int]:
    """What a unified device holds is the host's memory too, beyond the part that firmware reserved for it."""
    shared = sum(max(0, sizes.get(each.name, 0) - each.reserved) for each in devices if each.unified)
    return {**sizes, HOST: sizes.get(HOST, 0) + shared}


def default_margin(total: int) -> int:
    return min(512 * MiB, total // 10)


def budget_for(
    hardware: Hardware, limits: Limits, corrections: Corrections, others: Mapping[str, int], promised: Mapping[str, int]
) -> Budget:
    """`others` is what our other models hold now, and `promised` what must be left for those yet to load."""

    capped: list[str] = []

    def allowed(name: str, total: int, free: int, most: Amount | None, spent: int) -> int:
        margin = limits.margin.of(total) if limits.margin else default_margin(total)
        if doublings := corrections.margin_doublings.get(name, 0):
            margin = max(margin, default_margin(total)) * 2**doublings
        room = free - corrections.withheld.get(name, 0) - margin
        if most and most.of(total) - spent < room:
            room = most.of(total) - spent
            capped.append(name)
        room -= promised.get(name, 0)  # which is negative for a model that is about to shrink
        return max(0, min(room, corrections.caps.get(name, room)))

    def of_device(device: Device) -> DeviceBudget:
        theirs, free = others.get(device.name, 0), device.free + device.held - device.driver_due
        overhead = device.driver and device.driver + SCRATCH_POOL
        return DeviceBudget(
            device.name,
            allowed(device.name, device.total, free, limits.max_vram, theirs + overhead),
            device.unified,
            max(0, device.reserved - theirs),
            remote=device.endpoint is not None,
            maps_weights=device.maps_weights,
            avoids_mmap=device.avoids_mmap,
        )

    devices = tuple(map(of_device, hardware.devices))
    host = hardware.host
    host_bytes = allowed(HOST, host.total, host.free + host.held, limits.max_ram, host.own)
    return Budget(devices, host_bytes, host.limited or limits.max_ram is not None, tuple(capped))

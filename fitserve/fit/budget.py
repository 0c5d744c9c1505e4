"""How many bytes each device and the host may give to one model, and how many are kept back for requests."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import asdict

from fitserve.fit.memory import HOST, Device, Hardware
from fitserve.fit.sizes import Amount, GiB, MiB, amount_text

KiB = 1024
USUAL_QUEUE = 256
QUICK_INTAKES = 3  # processes, beside the one for slow calls
INTAKE_PROCESSES_BYTES = 40 * MiB  # what forks copy of their parent's pages, and their libraries
CONNECTION_BYTES = 224 * KiB  # headers, and what is read or written ahead
UNREAD_TOKEN_BYTES = 130
BYTES_PER_PIXEL = 32  # in a worker, from a picture's decoding to the projector's input
PROJECTOR_PIXELS = 2048 * 2048  # about the most that a projector looks at


class TrafficBounds(Struct, frozen=True, kw_only=True):
    requests: int  # all bodies and answers, with their copies in workers
    uncounted: int  # of each request, so that small ones pass whatever large ones hold
    connections: int
    unread_tokens: int  # of each answer, with their alternatives; a slower reader gives up its slot
    queue: int
    quick_intake: int  # each process
    slow_intake: int
    slow_stack: int  # some tokenizers recurse once for each letter of a word
    grammars: int  # the lexer states of all running answers
    pixels: int  # a larger picture is scaled down as it is decoded

    @property
    def one_request(self) -> int:
        return self.requests * 25 // 32

    @property
    def total(self) -> int:
        """With every bound reached at once, but for pictures, which only some models take."""
        front = self.requests + self.connections * (CONNECTION_BYTES + self.uncounted)
        front += self.queue * self.unread_tokens * UNREAD_TOKEN_BYTES
        intake = QUICK_INTAKES * self.quick_intake + self.slow_intake + self.slow_stack + INTAKE_PROCESSES_BYTES
        return front + intake + self.grammars

    @property
    def pictures(self) -> int:
        return BYTES_PER_PIXEL * self.pixels


@lru_cache(maxsize=8)
def traffic_bounds(memory: int, max_queue: int = USUAL_QUEUE) -> TrafficBounds:
    """Past 1 GiB they grow with the square root of the memory, so that a large machine keeps most for its models."""
    scale = min(memory / GiB, math.sqrt(memory / GiB))

    def scaled(at_one_gib: int, least: int, most: int, unit: int = 1) -> int:
        return unit * max(least, min(most, round(at_one_gib * scale)))

    connections = scaled(256, 64, 1024)
    return TrafficBounds(
        requests=scaled(96, 16, 512, MiB),
        uncounted=scaled(32, 32, 128, KiB),
        connections=max(connections, 2 * max_queue) if max_queue > USUAL_QUEUE else connections,
        unread_tokens=scaled(1024, 256, 4096),
        queue=max_queue,
        quick_intake=scaled(20, 16, 192, MiB),
        slow_intake=scaled(128, 32, 640, MiB),
        slow_stack=scaled(16, 8, 64, MiB),
        grammars=scaled(32, 16, 256, MiB),
        pixels=max(PROJECTOR_PIXELS // 4, min(PROJECTOR_PIXELS, PROJECTOR_PIXELS * memory // (3 * GiB))),
    )


class Traffic(Struct, frozen=True):
    """What a server's bounds follow from."""

    memory: int  # a container's limit, or else what was free at the start; less where that would cramp a model
    max_queue: int = USUAL_QUEUE

    @property
    def bounds(self) -> TrafficBounds:
        return traffic_bounds(self.memory, self.max_queue)

    def within(self, *sizes: int | None) -> "Traffic":
        return Traffic(min([self.memory, *(size for size in sizes if size is not None)]), self.max_queue)

    def smaller(self) -> list["Traffic"]:
        """Each holds about half as much as the one before, down to the least."""
        sizes = [self.memory]
        while traffic_bounds(sizes[-1]) != traffic_bounds(0):
            sizes.append(sizes[-1] // (4 if sizes[-1] > GiB else 2))
        return [self.within(size) for size in sizes[1:]]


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

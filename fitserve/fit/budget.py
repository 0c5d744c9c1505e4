"""How many bytes each device and the host may give to one model, and how many are kept back for traffic."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import asdict

from fitserve.fit.device_amounts import DeviceAmounts, amount_on, device_amounts_text, named_devices
from fitserve.fit.memory import HOST, Device, Hardware
from fitserve.fit.sizes import Amount, GiB, KiB, MiB

# Backends with a driver's context also keep a pool that no dry run shows. Under max_vram, no margin covers it.
SCRATCH_POOL = 64 * MiB


class Limits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The user's limits on memory. `max_vram` and `margin` apply to each device by itself."""

    max_vram: DeviceAmounts | None = None
    max_ram: Amount | None = None
    margin: DeviceAmounts | None = None

    def ceiling_on(self, device: str) -> Amount | None:
        return self.max_ram if device == HOST else amount_on(self.max_vram, device)

    def margin_on(self, device: str) -> Amount | None:
        return amount_on(self.margin, device)

    def bars(self, device: Device) -> bool:
        """Whether nothing at all may be put on the device, not even a driver's context."""
        ceiling = self.ceiling_on(device.name)
        return ceiling is not None and not ceiling.of(device.total)

    def misnamed(self, gpus: Sequence[str], nodes: Collection[str] = ()) -> str:
        """Say which name in a limit is no device's, if any is. A node's devices count even while it is away."""
        for limit, known in (("max_vram", gpus), ("margin", [*gpus, HOST])):
            for name in named_devices(getattr(self, limit)):
                if name.lower() in map(str.lower, known) or name.rpartition("/")[0] in nodes:
                    continue
                if name.upper() == HOST:
                    return f"max_vram names {name}, which is the host; limit that with max_ram"
                there = f"the GPUs are {', '.join(gpus)}" if gpus else "the engine has no GPU"
                return f"{limit} names {name}, but there is no such device; {there}"
        return ""

    def ram_of(self, total: int) -> int | None:
        return self.max_ram.of(total) if self.max_ram else None


def changes_in_words(before: Limits, after: Limits) -> str:
    """As in `max_vram 8GiB and margin lifted`."""
    changes = []
    for name, amount in asdict(after).items():
        if amount != getattr(before, name):
            changes.append(f"{name} {device_amounts_text(amount) if amount else 'lifted'}")
    return " and ".join(changes) or "shared anew"


class Corrections(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What failures have shown about memory that looks free, by device."""

    withheld: dict[str, int] = {}  # bytes that are reported as free but not given
    caps: dict[str, int] = {}  # the most to plan for, where nothing could be measured
    margin_doublings: dict[str, int] = {}


class DeviceBudget(Struct, frozen=True):
    """What one model may take of a device, and the few facts of its `Device` that change a plan."""

    name: str
    bytes: int
    unified: bool = False
    reserved: int = 0  # less what our other models hold
    remote: bool = False
    maps_weights: bool = False
    avoids_mmap: bool = False
    bandwidth: float | None = None


class Budget(Struct, frozen=True):
    """All that the planner knows of the machine."""

    devices: tuple[DeviceBudget, ...]
    host: int
    host_limited: bool = False  # by a container or max_ram, so that no other program needs the rest
    capped: tuple[str, ...] = ()  # where max_vram or max_ram allows less than is free
    traffic: "Traffic | None" = None  # whose peak must fit on the host too
    beyond_cap: int = 0  # host memory that a failure keeps from the model, and not from traffic

    @property
    def for_traffic(self) -> int:
        return self.traffic.bounds.total if self.traffic else 0

    def device(self, name: str) -> DeviceBudget:
        return next(device for device in self.devices if device.name == name)

    def of(self, name: str) -> int:
        """The bytes that the model may take on a device or the host."""
        return self.host if name == HOST else self.device(name).bytes

    def binding_limit(self, devices: Collection[str]) -> str | None:
        """The name of the user's limit, if that is what leaves so little to a model on these devices."""
        gpus = devices or [device.name for device in self.devices]
        if any(name in self.capped for name in gpus):
            return "max_vram"
        if not devices and HOST in self.capped:
            return "max_ram"
        return None


def budget_for(
    hardware: Hardware, limits: Limits, corrections: Corrections, others: Mapping[str, int], promised: Mapping[str, int]
) -> Budget:
    """Work out one model's budget: what is free, less the margin, within the user's limits and what failures taught.

    `others` is what our other models hold now, and `promised` what must be left for those yet to load.
    """
    capped: list[str] = []

    def allowed(name: str, *, total: int, free: int, spent_of_limit: int) -> int:
        margin = _margin(total, limits.margin_on(name), corrections.margin_doublings.get(name, 0))
        room = free - corrections.withheld.get(name, 0) - margin
        limit = limits.ceiling_on(name)
        if limit and (limit.of(total) - spent_of_limit < room or not limit.of(total)):
            room = limit.of(total) - spent_of_limit
            capped.append(name)
        room -= promised.get(name, 0)  # which is negative for a model that is about to shrink
        if name in corrections.caps:
            room = min(room, corrections.caps[name])
        return max(0, room)

    def budget_of(device: Device) -> DeviceBudget:
        held_by_others = others.get(device.name, 0)
        overhead = device.driver + SCRATCH_POOL if device.driver else 0
        free = device.free + device.held - device.driver_due
        size = allowed(device.name, total=device.total, free=free, spent_of_limit=held_by_others + overhead)
        if limits.bars(device) or (device.untouched and free <= 0):  # whatever a neighbour is about to give up
            size = 0
        return DeviceBudget(
            device.name,
            size,
            unified=device.unified,
            reserved=max(0, device.reserved - held_by_others),
            remote=device.endpoint is not None,
            maps_weights=device.maps_weights,
            avoids_mmap=device.avoids_mmap,
            bandwidth=device.bandwidth,
        )

    devices = tuple(budget_of(device) for device in hardware.devices)
    host = hardware.host
    on_host = allowed(HOST, total=host.total, free=host.free + host.held, spent_of_limit=host.own)
    return Budget(devices, on_host, host_limited=host.limited or limits.max_ram is not None, capped=tuple(capped))


def default_margin(total: int) -> int:
    return min(512 * MiB, total // 10)


def _margin(total: int, named: Amount | None, doublings: int) -> int:
    margin = named.of(total) if named else default_margin(total)
    if doublings:  # doubling a tiny margin would change nothing
        return max(margin, default_margin(total)) << doublings
    return margin


def with_host_share(sizes: Mapping[str, int], devices: Iterable[Device | DeviceBudget]) -> dict[str, int]:
    """Add to the host's size what unified devices hold, beyond the part that firmware reserved for them."""
    on_host = sizes.get(HOST, 0)
    for device in devices:
        if device.unified:
            on_host += max(0, sizes.get(device.name, 0) - device.reserved)
    return {**sizes, HOST: on_host}


# Traffic: the host memory that requests and connections may take beside the models

USUAL_QUEUE = 256
QUICK_INTAKES = 3  # processes, beside the one for slow calls
INTAKE_PROCESSES_BYTES = 40 * MiB  # what forks copy of their parent's pages, and their libraries
CONNECTION_BYTES = 224 * KiB  # headers, and what is read or written ahead
UNREAD_TOKEN_BYTES = 130
BYTES_PER_PIXEL = 32  # in a worker, from a picture's decoding to the projector's input
AUDIO_BYTES_PER_SECOND = 32_000  # decoded, at the usual 16 kHz
PROJECTOR_PIXELS = 2048 * 2048  # about the most that a projector looks at


class TrafficBounds(Struct, frozen=True, kw_only=True):
    """The most that each part of the server may hold for its clients. docs/api.md has them in a table."""

    requests: int  # bytes of all bodies and answers, with their copies in workers
    uncounted: int  # bytes of each request, so that small ones pass whatever large ones hold
    connections: int
    unread_tokens: int  # of each answer, with their alternatives; a slower reader gives up its slot
    queue: int  # requests that may wait
    quick_intake: int  # bytes of each such process
    slow_intake: int  # 640 MiB tokenize 15 MiB of ordinary text, but not megabytes without a break
    slow_stack: int  # some tokenizers recurse once for each letter of a word
    grammars: int  # bytes of the lexer states of all running answers
    pixels: int  # a larger picture is scaled down as it is decoded

    @property
    def one_request(self) -> int:
        return self.requests * 25 // 32

    @property
    def total(self) -> int:
        """The bytes with every bound reached at once. Pictures are left out, since only some models take them."""
        front = self.requests + self.connections * (CONNECTION_BYTES + self.uncounted)
        front += self.queue * self.unread_tokens * UNREAD_TOKEN_BYTES
        intake = QUICK_INTAKES * self.quick_intake + self.slow_intake + self.slow_stack + INTAKE_PROCESSES_BYTES
        return front + intake + self.grammars

    @property
    def pictures(self) -> int:
        return BYTES_PER_PIXEL * self.pixels

    @property
    def audio_seconds(self) -> int:
        """Of all clips of one request. Their samples are in the front, on their way, and in the worker."""
        return self.one_request // 4 // AUDIO_BYTES_PER_SECOND // 30 * 30


@lru_cache(maxsize=8)
def traffic_bounds(memory: int, max_queue: int = USUAL_QUEUE) -> TrafficBounds:
    """The bounds for a server with this much memory.

    Past 1 GiB they grow with its square root, so that a large machine keeps most for its models.
    """
    scale = min(memory / GiB, math.sqrt(memory / GiB))

    def scaled(at_one_gib: int, least: int, most: int, unit: int = 1) -> int:
        return unit * max(least, min(most, round(at_one_gib * scale)))

    connections = scaled(256, 64, 1024)
    if max_queue > USUAL_QUEUE:
        connections = max(connections, 2 * max_queue)
    pixels = min(PROJECTOR_PIXELS, PROJECTOR_PIXELS * memory // (3 * GiB))
    return TrafficBounds(
        requests=scaled(96, 16, 512, MiB),
        uncounted=scaled(32, 32, 128, KiB),
        connections=connections,
        unread_tokens=scaled(1024, 256, 4096),
        queue=max_queue,
        quick_intake=scaled(20, 16, 192, MiB),
        slow_intake=scaled(128, 32, 640, MiB),
        slow_stack=scaled(16, 8, 64, MiB),
        grammars=scaled(32, 16, 256, MiB),
        pixels=max(PROJECTOR_PIXELS // 4, pixels),
    )


class Traffic(Struct, frozen=True):
    """The two figures from which a server's `TrafficBounds` follow."""

    memory: int  # a container's limit, or else what was free at the start; less where that would cramp a model
    max_queue: int = USUAL_QUEUE

    @property
    def bounds(self) -> TrafficBounds:
        return traffic_bounds(self.memory, self.max_queue)

    def within(self, *sizes: int | None) -> "Traffic":
        limits = [size for size in sizes if size is not None]
        return Traffic(min([self.memory, *limits]), self.max_queue)

    def smaller(self) -> list["Traffic"]:
        """Ever smaller traffic, each with about half the bounds of the one before, down to the least."""
        smaller = []
        memory = self.memory
        while traffic_bounds(memory) != traffic_bounds(0):
            memory //= 4 if memory > GiB else 2
            smaller.append(self.within(memory))
        return smaller

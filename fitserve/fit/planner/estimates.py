"""Compare settings' dry runs with a budget, sharing the layers out among the GPUs on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from msgspec.structs import replace

from fitserve.fit.budget import Budget, with_host_share
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import HOST, Memory, ModelShape, Usage, footprints, usage_on
from fitserve.fit.plan import EngineRefusesError
from fitserve.fit.settings import Settings

DryRun = Callable[[Settings], Memory]

GPUS = "GPUs"

# Host memory that the engine takes but does not report.
BYTES_PER_VOCABULARY_ENTRY = 400
GRAMMAR_BYTES_PER_VOCABULARY_ENTRY = 360  # the intake's copy of the tokenizer for grammars
BYTES_PER_LOGIT = 4
BYTES_PER_CACHE_CELL = 64


@dataclass(frozen=True)
class Estimate:
    settings: Settings  # as the engine would get them: layers shared out, idle devices left out
    memory: Memory
    room: dict[str, int]  # what would be left under each limit; negative where it is exceeded
    device_room: dict[str, int]

    @property
    def fits(self) -> bool:
        return all(left >= 0 for left in self.room.values())

    def saves_over(self, other: "Estimate") -> int:
        """How much better this is on the limits that `other` exceeds."""
        return sum(self.room[limit] - left for limit, left in other.room.items() if left < 0)


class Estimates:
    def __init__(self, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun) -> None:
        self.budget = budget
        self.paging = False  # whether mapped weights may be left to page from disk
        self.refusal = ""
        self.shares: dict[str, float] = {}  # of the layers, by device, where the user has named them
        self._shape = shape
        self._ceilings = ceilings
        self._dry_run = dry_run
        self._dry_runs: dict[Settings, Memory | None] = {}
        self._last_split: dict[tuple[tuple[str, ...], int], tuple[int, ...]] = {}

    def of(self, settings: Settings) -> Estimate | None:
        """What these settings would take and leave, or None if the engine refuses them."""
        if not settings.devices:
            return self._with_split(settings, ())
        if not settings.gpu_layers:
            roomiest = max(settings.devices, key=self.budget.of)
            return self._with_split(replace(settings, devices=(roomiest,)), (0,))
        if any(shares := [self.shares.get(name, 0) for name in settings.devices]):
            return self._with_split(settings, proportional(settings.gpu_layers, shares))
        key = settings.devices, settings.gpu_layers
        budgets = [self.budget.of(name) for name in settings.devices]
        split = self._last_split.get(key) or proportional(settings.gpu_layers, budgets)
        estimate = self._with_split(settings, split)
        while estimate and (better := self._rebalance(settings, split, estimate)):
            split, estimate = better
        if estimate and estimate.room[GPUS] >= 0:
            self._last_split[key] = split
        return estimate

    def _rebalance(
        self, settings: Settings, split: tuple[int, ...], estimate: Estimate
    ) -> tuple[tuple[int, ...], Estimate] | None:
        """Move layers off the fullest device, if the devices together have room and that helps."""
        rooms = list(estimate.device_room.values())
        if min(rooms) >= 0 or sum(rooms) < 0:
            return None
        source, target = rooms.index(min(rooms)), rooms.index(max(rooms))
        usage = usage_on(estimate.memory, settings.devices[source])
        layer_bytes = max(1, (usage.weights + usage.cache) // split[source])
        count = min(split[source], ceil(-rooms[source] / layer_bytes))
        while count:  # layers differ in size, so the first guess can overshoot
            moved = tuple(n - count * (i == source) + count * (i == target) for i, n in enumerate(split))
            trial = self._with_split(settings, moved)
            if trial and overflow(trial) < overflow(estimate):
                return moved, trial
            count //= 2
        return None

    def _with_split(self, settings: Settings, split: tuple[int, ...]) -> Estimate | None:
        used = [(name, n) for name, n in zip(settings.devices, split, strict=True) if n or not settings.gpu_layers]
        placed = replace(settings, devices=tuple(name for name, _ in used), layer_split=tuple(n for _, n in used))
        memory = self._memory(placed)
        if memory is None:
            return None
        device_room = {name: self.budget.of(name) - usage_on(memory, name).footprint for name in settings.devices}
        together, least = sum(device_room.values()), min(device_room.values(), default=0)
        room = {GPUS: least if least < 0 <= together else together, HOST: self._host_room(placed, memory)}
        for buffer, largest in self._ceilings.largest_buffer.items():
            sizes = (getattr(usage, buffer) for usage in memory if usage.device != HOST)
            room[f"the largest {buffer} buffer"] = largest - max(sizes, default=0)
        return Estimate(placed, memory, room, device_room)

    def _host_room(self, settings: Settings, memory: Memory) -> int:
        host = usage_on(memory, HOST)
        sizes = footprints(memory) | {
            HOST: host.anonymous if self.paging else host.total - self._mapped_twice(settings)
        }
        unreported = self._shape.vocab_size * (BYTES_PER_VOCABULARY_ENTRY + BYTES_PER_LOGIT * settings.outputs)
        unreported += BYTES_PER_CACHE_CELL * settings.context
        taken = with_host_share(sizes, self.budget.devices)[HOST] + unreported + settings.prompt_cache
        return self.budget.host - taken - self._for_traffic(host)

    def _for_traffic(self, host: Usage) -> int:
        """A peak of traffic may borrow the pages of mapped weights, which the system reads back afterwards."""
        if not self.budget.traffic:
            return 0
        bounds = self.budget.traffic.bounds
        peak = bounds.total + GRAMMAR_BYTES_PER_VOCABULARY_ENTRY * self._shape.vocab_size
        if self._shape.has_projector:
            peak += bounds.pictures
        borrowed = 0 if self.paging else host.mapped
        return max(0, peak - borrowed - self.budget.beyond_cap)

    def _mapped_twice(self, settings: Settings) -> int:
        """An embedding table that is also the output matrix is counted on the host and on the last device."""
        last = [each for each in self.budget.devices if each.name in settings.devices[-1:] and each.maps_weights]
        return self._shape.shared_table_bytes if last and settings.gpu_layers and settings.load_mode == "mmap" else 0

    def _memory(self, settings: Settings) -> Memory | None:
        settings = replace(settings, prompt_cache=0)
        if settings not in self._dry_runs:
            try:
                self._dry_runs[settings] = self._dry_run(settings)
            except EngineRefusesError as error:
                self._dry_runs[settings], self.refusal = None, str(error)
        return self._dry_runs[settings]


def overflow(estimate: Estimate) -> int:
    return sum(-left for left in estimate.device_room.values() if left < 0)


def proportional(count: int, weights: Sequence[float]) -> tuple[int, ...]:
    weights = weights if any(weights) else [1] * len(weights)
    ends = [round(count * sum(weights[: index + 1]) / sum(weights)) for index in range(len(weights))]
    return tuple(end - start for start, end in zip([0, *ends], ends, strict=False))

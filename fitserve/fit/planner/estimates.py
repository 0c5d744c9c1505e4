"""Tell whether settings fit: share the layers out among the GPUs, dry-run them, and compare with the budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from msgspec.structs import replace

from fitserve.fit.budget import Budget, with_host_share
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import HOST, Memory, ModelShape, Usage, footprints, usage_on
from fitserve.fit.plan import EngineRefusesError
from fitserve.fit.settings import Settings

DryRun = Callable[[Settings], Memory]  # what the engine would allocate, without allocating it
Split = tuple[int, ...]  # how many layers each device holds

GPUS = "GPUs"  # the name of the limit on all of them together

# Host memory that the engine takes but does not report.
BYTES_PER_VOCABULARY_ENTRY = 400
GRAMMAR_BYTES_PER_VOCABULARY_ENTRY = 360  # the intake's copy of the tokenizer for grammars
BYTES_PER_LOGIT = 4
BYTES_PER_CACHE_CELL = 64


@dataclass(frozen=True)
class Estimate:
    """What some settings would take, and what they would leave of the budget. Negative room is a shortage."""

    settings: Settings  # as the engine would get them: layers shared out, idle devices left out
    memory: Memory
    room: dict[str, int]  # by limit: GPUS, HOST, and any ceiling on one buffer
    device_room: dict[str, int]  # by GPU

    @property
    def fits(self) -> bool:
        return all(left >= 0 for left in self.room.values())

    @property
    def gpu_overflow(self) -> int:
        return sum(-left for left in self.device_room.values() if left < 0)

    def saves_over(self, other: "Estimate") -> int:
        """How many more bytes this leaves under the limits that `other` exceeds."""
        return sum(self.room[limit] - left for limit, left in other.room.items() if left < 0)


class Estimator:
    """Estimates for one model under one budget. It remembers its dry runs, since a search repeats many."""

    def __init__(self, shape: ModelShape, budget: Budget, ceilings: Ceilings, dry_run: DryRun) -> None:
        self.shape = shape
        self.budget = budget
        self.ceilings = ceilings
        self.tensor_split: dict[str, float] = {}  # each device's share of the layers, if the user named them
        self.pages_from_disk = False  # then mapped weights need no room on the host
        self.refusal = ""  # the engine's words for the settings that it last refused
        self._dry_run = dry_run
        self._dry_runs: dict[Settings, Memory | None] = {}
        self._splits_that_fit: dict[tuple[tuple[str, ...], int], Split] = {}  # by devices and gpu_layers

    def estimate(self, settings: Settings) -> Estimate | None:
        """What these settings would take and leave, or None if the engine refuses them.

        The layers are shared out here, unless `layer_split` already places every one.
        """
        if not settings.devices:
            return self._with_split(settings, ())
        if not settings.gpu_layers:  # one GPU is enough to compute for the host's layers
            roomiest = max(settings.devices, key=self.budget.of)
            return self._with_split(replace(settings, devices=(roomiest,)), (0,))
        if len(settings.layer_split) == len(settings.devices) and sum(settings.layer_split) == settings.gpu_layers:
            return self._with_split(settings, settings.layer_split)
        shares = [self.tensor_split.get(name, 0) for name in settings.devices]
        if any(shares):
            return self._with_split(settings, proportional(settings.gpu_layers, shares))
        return self._with_best_split(settings)

    def _with_best_split(self, settings: Settings) -> Estimate | None:
        """Start from the split that last fitted, or else from the budgets, and move layers while that helps."""
        key = settings.devices, settings.gpu_layers
        budgets = [self.budget.of(name) for name in settings.devices]
        split = self._splits_that_fit.get(key) or proportional(settings.gpu_layers, budgets)
        estimate = self._with_split(settings, split)
        while estimate and (better := self._rebalance(settings, split, estimate)):
            split, estimate = better
        if estimate and estimate.room[GPUS] >= 0:
            self._splits_that_fit[key] = split
        return estimate

    def _rebalance(self, settings: Settings, split: Split, estimate: Estimate) -> tuple[Split, Estimate] | None:
        """Move layers from the fullest device to the emptiest, if the devices together have room and that helps."""
        rooms = list(estimate.device_room.values())
        if min(rooms) >= 0 or sum(rooms) < 0:
            return None
        fullest, emptiest = rooms.index(min(rooms)), rooms.index(max(rooms))
        if not split[fullest]:
            return None
        usage = usage_on(estimate.memory, settings.devices[fullest])
        layer_bytes = max(1, (usage.weights + usage.cache) // split[fullest])
        count = min(split[fullest], ceil(-rooms[fullest] / layer_bytes))
        while count:
            layers = list(split)
            layers[fullest] -= count
            layers[emptiest] += count
            trial = self._with_split(settings, tuple(layers))
            if trial and trial.gpu_overflow < estimate.gpu_overflow:
                return tuple(layers), trial
            count //= 2  # layers differ in size, so the first count can overshoot
        return None

    def _with_split(self, settings: Settings, split: Split) -> Estimate | None:
        layers = dict(zip(settings.devices, split, strict=True))
        if settings.gpu_layers:
            layers = {name: count for name, count in layers.items() if count}
        placed = replace(settings, devices=tuple(layers), layer_split=tuple(layers.values()))
        memory = self._memory(placed)
        if memory is None:
            return None

        device_room = {name: self.budget.of(name) - usage_on(memory, name).footprint for name in settings.devices}
        room = {GPUS: _room_on_all(list(device_room.values())), HOST: self._host_room(placed, memory)}
        for buffer, ceiling in self.ceilings.largest_buffer.items():
            largest = max((getattr(usage, buffer) for usage in memory if usage.device != HOST), default=0)
            room[f"the largest {buffer} buffer"] = ceiling - largest
        return Estimate(placed, memory, room, device_room)

    def _memory(self, settings: Settings) -> Memory | None:
        settings = replace(settings, prompt_cache=0)  # it is ours, and changes nothing in the engine
        if settings not in self._dry_runs:
            try:
                self._dry_runs[settings] = self._dry_run(settings)
            except EngineRefusesError as error:
                self._dry_runs[settings] = None
                self.refusal = str(error)
        return self._dry_runs[settings]

    def _host_room(self, settings: Settings, memory: Memory) -> int:
        host = usage_on(memory, HOST)
        sizes = footprints(memory)
        sizes[HOST] = host.anonymous if self.pages_from_disk else host.total - self._counted_twice(settings)
        reported = with_host_share(sizes, self.budget.devices)[HOST]
        unreported = self.shape.vocab_size * (BYTES_PER_VOCABULARY_ENTRY + BYTES_PER_LOGIT * settings.outputs)
        unreported += BYTES_PER_CACHE_CELL * settings.context
        return self.budget.host - reported - unreported - settings.prompt_cache - self._kept_for_traffic(host)

    def _counted_twice(self, settings: Settings) -> int:
        """An embedding table that is also the output matrix is counted on the host and on the last device.

        If that device computes from the mapped file, the two are the same pages.
        """
        if not settings.devices or not settings.gpu_layers or settings.load_mode != "mmap":
            return 0
        last_device = self.budget.device(settings.devices[-1])
        return self.shape.shared_table_bytes if last_device.maps_weights else 0

    def _kept_for_traffic(self, host: Usage) -> int:
        """A peak of traffic may borrow the pages of mapped weights, which the system reads back afterwards."""
        if not self.budget.traffic:
            return 0
        bounds = self.budget.traffic.bounds
        peak = bounds.total + GRAMMAR_BYTES_PER_VOCABULARY_ENTRY * self.shape.vocab_size
        if self.shape.has_projector:
            peak += bounds.pictures
        borrowed = 0 if self.pages_from_disk else host.mapped
        return max(0, peak - borrowed - self.budget.beyond_cap)


def _room_on_all(rooms: Sequence[int]) -> int:
    """The GPUs' room together. If that is enough but one of them overflows, it is that one's shortage."""
    together = sum(rooms)
    least = min(rooms, default=0)
    return least if least < 0 <= together else together


def proportional(count: int, weights: Sequence[float]) -> Split:
    """Split `count` into whole parts in proportion to `weights`, or evenly if they are all zero."""
    if not any(weights):
        weights = [1] * len(weights)
    parts: list[int] = []
    for index in range(len(weights)):
        end = round(count * sum(weights[: index + 1]) / sum(weights))
        parts.append(end - sum(parts))
    return tuple(parts)

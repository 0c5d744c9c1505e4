"""Measure the devices, correct predicted speeds by measured ones, and keep both in a file."""

import asyncio
import hashlib
import math
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar, cast

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from fitserve.fit.memory import HOST, usage_on
from fitserve.fit.plan import Plan
from fitserve.fit.planner.speed import LOGIT_SECONDS, Correction, Speedometer, places
from fitserve.fit.planner.throughput import NOMINAL_HOST, Throughput
from fitserve.fit.planner.work import devices_at_work, work_of
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import MiB
from fitserve.planning.spec import Policy
from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol import messages as m
from fitserve.protocol.contention import cpu_wait_seconds

T = TypeVar("T")
Measure = Callable[[m.MeasureThroughput], Awaitable[m.Timed]]

HOLDS_SECONDS = 30 * 86400
PROBE_BYTES = 256 * MiB  # more than most caches
TOKENS_TO_TRUST = 8
HALF_LIFE_SECONDS = 5  # of decoding
NOTABLE_CHANGE = 0.05
RETRY_SECONDS = 60  # after a disturbed measurement
MOST_WAIT = 0.25  # for a core, as a share of the time of answers that may correct a prediction
BANDWIDTH = cast(type[float], Annotated[float, Meta(gt=0)])


class SpeedBook:
    """Stores measurements, one small file for each, so that servers which share the folder overwrite nothing else."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    async def read(self, key: object, kind: type[T]) -> T | None:
        def load(path: Path) -> T | None:
            with suppress(OSError, msgspec.DecodeError):
                if time.time() - path.stat().st_mtime < HOLDS_SECONDS:
                    return msgspec.json.decode(path.read_bytes(), type=kind)
            return None

        return await asyncio.to_thread(load, path) if (path := self._path(key)) else None

    def write(self, key: object, value: object) -> None:
        def save(path: Path) -> None:
            with suppress(OSError):  # the ledger warns of a folder that cannot be written
                path.parent.mkdir(parents=True, exist_ok=True)
                (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(msgspec.json.encode(value))
                partial.replace(path)

        if path := self._path(key):
            asyncio.get_running_loop().run_in_executor(None, save, path)

    def _path(self, key: object) -> Path | None:
        return self._folder and self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json"


class Speeds:
    def __init__(self, policy: Policy, threads: int) -> None:
        self.drafted: Counter[str] = Counter()  # draft tokens, by source
        self.accepted: Counter[str] = Counter()
        self._book, self.threads = SpeedBook(policy.speeds_folder), threads
        self._throughputs = {gpu.name: gpu.throughput for gpu in policy.assumed_gpus if gpu.throughput}
        if any(gpu.ram for gpu in policy.assumed_gpus):  # this machine's CPU says nothing of that one's
            self._throughputs[HOST] = NOMINAL_HOST
        self._assumed = set(self._throughputs)
        self._next_try: dict[object, float] = {}  # on the monotonic clock
        self._corrections: dict[str, Correction] = {}
        self._stored: dict[object, Correction | None] = {}
        self._tokens = self._seconds = 0.0
        self._waited = 0.0  # by the worker for its cores, until the latest tally

    @property
    def measured(self) -> float | None:
        """Tokens a second lately, of an answer that was decoded alone."""
        return self._tokens / self._seconds if self._seconds else None

    def meter(self, facts: WorkerFacts) -> Speedometer:
        assert facts.info, "it has been opened"
        return Speedometer(facts.info.shape, self._throughputs, self._corrections)

    def start_measuring(self, facts: WorkerFacts) -> None:
        """Forget the answers of earlier loads."""
        self._tokens = self._seconds = 0.0
        self._waited = cpu_wait_seconds(facts.pid)

    async def prepare(self, plan: Plan, facts: WorkerFacts, measure: Measure) -> None:
        """Measure the devices for a plan's predicted speed, taking no more of a device than the plan would."""
        shape, hardware = self.meter(facts).shape, facts.hardware
        if not shape.reads or not hardware or plan.pages_from_disk:
            return
        for name in devices_at_work(shape, plan.settings):
            device = hardware.device(name)
            if name not in self._assumed and not (device and (device.untouched or device.endpoint)):
                room = min(usage_on(plan.memory, name).total, (device or hardware.host).free // 2)
                await self._find_throughput(name, room, facts, measure)

        key = self._correction_key(plan.settings, facts)
        if key not in self._stored:
            stored = await self._book.read(key, Correction) or await self._older_correction(plan.settings, facts)
            self._stored[key] = stored
            self._corrections[places(shape, plan.settings)] = stored or Correction()

    def note(self, tally: m.Tally, settings: Settings, facts: WorkerFacts) -> None:
        """Take in the worker's latest measurements, and move the predictions' correction towards them."""
        self.drafted.update(tally.drafted)
        self.accepted.update(tally.accepted)
        kept = 0.5 ** (tally.seconds / HALF_LIFE_SECONDS)
        self._tokens = self._tokens * kept + tally.tokens
        self._seconds = self._seconds * kept + tally.seconds

        waited_before, self._waited = self._waited, cpu_wait_seconds(facts.pid)
        meter = self.meter(facts)
        predicted = meter.step_seconds(settings, tally.depth)
        if not (predicted and tally.step_seconds and tally.tokens >= TOKENS_TO_TRUST):
            return
        if self._waited - waited_before > MOST_WAIT * tally.seconds:
            return
        where, key = places(meter.shape, settings), self._correction_key(settings, facts)
        stored = self._stored.get(key)
        old = self._corrections.get(where, Correction())
        new = old.towards(tally.step_seconds / predicted, tally.head_gain, share=1 - kept if stored else 1)
        self._corrections[where] = new
        if not stored or new.differs_from(stored, NOTABLE_CHANGE):
            self._stored[key] = new
            if not meter.is_disturbed(settings):
                self._book.write(key, new)

    async def _find_throughput(self, name: str, room: int, facts: WorkerFacts, measure: Measure) -> None:
        """Read it from the book, or measure it. Only a full and undisturbed measurement is stored."""
        reads = self.meter(facts).shape.reads
        key = *self._probe_key(name, facts), reads and reads.head_size
        if time.monotonic() < self._next_try.get((name, key), 0):
            return
        self._next_try[name, key] = math.inf  # first, so that a measurement which kills the worker is not repeated
        if stored := await self._book.read(key, Throughput):
            self._throughputs[name] = stored
            return

        enough = _probe_bytes(facts)
        size = min(enough, room)
        throughput = (await measure(m.MeasureThroughput(name, size))).throughput
        if not throughput:  # the card is about to cause a fallback, whose cost a rough figure still shows
            size //= 8
            throughput = (await measure(m.MeasureThroughput(name, size))).throughput
        if not throughput:
            return
        self._throughputs[name] = throughput
        if throughput.disturbed:
            self._next_try[name, key] = time.monotonic() + RETRY_SECONDS
        elif size == enough:
            self._book.write(key, throughput)

    async def _older_correction(self, settings: Settings, facts: WorkerFacts) -> Correction | None:
        """Migrate one that was stored beside bare bandwidths, so that it stands for the same time of a step."""
        meter = self.meter(facts)
        work = work_of(meter.shape, settings, 0)
        bandwidths = {name: await self._book.read(self._probe_key(name, facts), BANDWIDTH) for name in sorted(work)}
        key = facts.fingerprint, *((self._identity(name, facts), bandwidth) for name, bandwidth in bandwidths.items())
        correction = await self._book.read(key, Correction)
        seconds_now = meter.step_seconds(settings, 0)
        if not correction or not seconds_now:
            return None
        seconds_then = 15e-6 * meter.shape.layers + LOGIT_SECONDS * meter.shape.vocab_size
        for name, part in work.items():
            bandwidth = (bandwidths[name] or math.inf) * (0.85 if name == HOST else 1)
            seconds_then += (part.weights + part.experts + part.cache) / bandwidth
        return replace(correction, step_factor=correction.step_factor * seconds_then / seconds_now)

    def _probe_key(self, name: str, facts: WorkerFacts) -> tuple[object, ...]:
        reads = self.meter(facts).shape.reads
        return self._identity(name, facts), reads and reads.matrix, _probe_bytes(facts)

    def _correction_key(self, settings: Settings, facts: WorkerFacts) -> object:
        names = devices_at_work(self.meter(facts).shape, settings)
        return facts.fingerprint, *((self._identity(name, facts), self._throughputs.get(name)) for name in names)

    def _identity(self, name: str, facts: WorkerFacts) -> object:
        """For the host, the engine's build stands for the processor's features."""
        device = facts.hardware.device(name) if facts.hardware and name != HOST else None
        return facts.engine, self.threads, *((device.description, device.total) if device else ())


def _probe_bytes(facts: WorkerFacts) -> int:
    """A model that a processor's cache can hold is measured at its own size."""
    reads = facts.info.shape.reads if facts.info else None
    return min(PROBE_BYTES, sum(reads.layers) + sum(reads.experts)) if reads else 0

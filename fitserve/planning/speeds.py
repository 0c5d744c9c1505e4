"""Measure the devices' bandwidths, correct predicted speeds by measured ones, and keep both in a file."""

import asyncio
import hashlib
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar, cast

import msgspec
from msgspec import Meta

from fitserve.fit.memory import HOST, usage_on
from fitserve.fit.plan import Plan
from fitserve.fit.planner.speed import Correction, Speedometer, bytes_read, places
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import MiB
from fitserve.planning.spec import Policy
from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol import messages as m

T = TypeVar("T")

HOLDS_SECONDS = 30 * 86400
PROBE_BYTES = 256 * MiB  # more than most caches
TOKENS_TO_TRUST = 8
HALF_LIFE_SECONDS = 5  # of decoding
NOTABLE_CHANGE = 0.05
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
        self._book, self._threads = SpeedBook(policy.speeds_folder), threads
        self._bandwidths = {gpu.name: gpu.bandwidth for gpu in policy.assumed_gpus if gpu.bandwidth}
        self._tried: set[object] = set()
        self._corrections: dict[str, Correction] = {}
        self._stored: dict[object, Correction | None] = {}
        self._tokens = self._seconds = 0.0

    @property
    def measured(self) -> float | None:
        """Tokens a second lately, of an answer that was decoded alone."""
        return self._tokens / self._seconds if self._seconds else None

    def meter(self, facts: WorkerFacts) -> Speedometer:
        assert facts.info, "it has been opened"
        return Speedometer(facts.info.shape, self._bandwidths, self._corrections)

    def forget_measured(self) -> None:
        self._tokens = self._seconds = 0.0

    async def prepare(
        self, plan: Plan, facts: WorkerFacts, measure: Callable[[m.MeasureThroughput], Awaitable[m.Timed]]
    ) -> None:
        """Measure the bandwidths for a plan's predicted speed, taking no more of a device than the plan would."""
        shape, hardware = self.meter(facts).shape, facts.hardware
        if not shape.reads or not hardware or plan.pages_from_disk:
            return
        enough = min(PROBE_BYTES, sum(shape.reads.layers) + sum(shape.reads.experts))
        for name in bytes_read(shape, plan.settings, 0):
            device = hardware.device(name)
            key = self._identity(name, facts), shape.reads.matrix, enough
            if (name, key) in self._tried or (device and (device.untouched or device.endpoint)):
                continue
            self._tried.add((name, key))  # first, so that a measurement which kills the worker is not repeated
            bandwidth = await self._book.read(key, BANDWIDTH)
            if not bandwidth:
                size = min(enough, usage_on(plan.memory, name).total, (device or hardware.host).free // 2)
                found = (await measure(m.MeasureThroughput(name, size))).throughput
                if found and size == enough and not found.disturbed:
                    self._book.write(key, found.bandwidth)
                if not found:  # the card is about to cause a fallback, whose cost a rough figure still shows
                    found = (await measure(m.MeasureThroughput(name, size // 8))).throughput
                bandwidth = found.bandwidth if found else None
            if bandwidth:
                self._bandwidths[name] = bandwidth

        correction_key = self._key(plan.settings, facts)
        if correction_key not in self._stored:
            stored = self._stored[correction_key] = await self._book.read(correction_key, Correction)
            self._corrections[places(shape, plan.settings)] = stored or Correction()

    def note(self, tally: m.Tally, settings: Settings, facts: WorkerFacts) -> None:
        """Take in the worker's latest measurements, and move the predictions' correction towards them."""
        self.drafted.update(tally.drafted)
        self.accepted.update(tally.accepted)
        kept = 0.5 ** (tally.seconds / HALF_LIFE_SECONDS)
        self._tokens = self._tokens * kept + tally.tokens
        self._seconds = self._seconds * kept + tally.seconds

        meter = self.meter(facts)
        predicted = meter.reading_seconds(settings, tally.depth)
        if not (predicted and tally.step_seconds and tally.tokens >= TOKENS_TO_TRUST):
            return
        where, key = places(meter.shape, settings), self._key(settings, facts)
        stored = self._stored.get(key)
        old = self._corrections.get(where, Correction())
        new = old.towards(tally.step_seconds / predicted, tally.head_gain, share=1 - kept if stored else 1)
        self._corrections[where] = new
        if not stored or new.differs_from(stored, NOTABLE_CHANGE):
            self._stored[key] = new
            self._book.write(key, new)

    def _key(self, settings: Settings, facts: WorkerFacts) -> object:
        names = sorted(bytes_read(self.meter(facts).shape, settings, 0))
        return facts.fingerprint, *((self._identity(name, facts), self._bandwidths.get(name)) for name in names)

    def _identity(self, name: str, facts: WorkerFacts) -> object:
        """For the host, the engine's build stands for the processor's features."""
        device = facts.hardware.device(name) if facts.hardware and name != HOST else None
        return facts.engine, self._threads, *((device.description, device.total) if device else ())

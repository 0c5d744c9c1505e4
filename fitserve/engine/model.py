"""A model with its head, draft and projector, through dry runs, loads and reloads."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from fitserve.engine import bandwidth
from fitserve.engine.adapters import Adapters
from fitserve.engine.context import Context
from fitserve.engine.devices import Devices
from fitserve.engine.estimator import Estimator
from fitserve.engine.guessing.draft import DraftGuesser, check_draft
from fitserve.engine.guessing.head import HeadGuesser
from fitserve.engine.guessing.head_file import HeadFile
from fitserve.engine.model_file import ModelFile
from fitserve.engine.proof import prove, prove_guesses, prove_head
from fitserve.engine.scheduler import Scheduler
from fitserve.engine.sequence import Sequence
from fitserve.engine.spill import SpillWatch
from fitserve.engine.traits import SMALLEST, full_shape
from fitserve.engine.weights import Weights
from fitserve.fit.memory import Memory, Usage, combined, usage_on
from fitserve.fit.plan import EngineRefusesError
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import MiB
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import DiskCache, Generate, ModelFiles

if TYPE_CHECKING:  # imported where first needed, to start sooner
    from fitserve.engine.grammar import Grammars
    from fitserve.engine.pictures import Projector, ProjectorFile, Tile
    from fitserve.engine.reuse.archive import Archive
    from fitserve.engine.reuse.disk import Entry

MOST_ROUNDING = 64 * MiB  # of weights to the driver's pages; more went to another program during the long read


class NotLoadedError(Exception):
    """A call met a reload. The front sends it again."""


class Model:
    def __init__(
        self,
        files: ModelFiles,
        devices: Devices,
        threads: int,
        *,
        pooling: str | None = None,
        like: ModelFile | None = None,
    ) -> None:
        self._devices, self._threads, self.stamps = devices, threads, files.stamps
        self.file = ModelFile(files.model, devices, like, pooling)
        self._adapters, self._adapter_handles = Adapters(files.adapters, self.file), list[object]()
        self._head_file = HeadFile(self.file, files.head, devices, is_named=files.head_is_named)
        self._estimator = Estimator(self.file, devices, self._head_file)
        self._draft_file = ModelFile(files.draft, devices) if files.draft else None
        self._draft_estimator = self._draft_file and Estimator(self._draft_file, devices)
        if self._draft_file:
            check_draft(self.file, self._draft_file)
        self._projector_file: ProjectorFile | None = None
        if files.projector:
            from fitserve.engine import pictures

            self._projector_file = pictures.ProjectorFile(files.projector, devices)
        self.shape = replace(
            full_shape(self.file, self._head_file, devices),
            has_draft=self._draft_file is not None,
            has_projector=self._projector_file is not None,
            min_ubatch=self._projector_file.min_ubatch if self._projector_file else 1,
        )

        self.held: Memory = ()
        self.grammar_bytes = 0  # for each answer
        self.context: Context | None = None
        self.scheduler: Scheduler | None = None
        self.spill_watch: SpillWatch | None = None
        self.archive: Archive | None = None
        self._weights: Weights | None = None
        self._weights_memory: Memory = ()
        self._contexts = ExitStack()  # with the weights of a draft or a head
        self._projector: Projector | None = None
        self._projector_lock = threading.Lock()  # pictures are split off the decode thread

    def try_head(self, known_problem: str) -> None:
        try:
            if not known_problem:
                self._estimator.dry_run(replace(SMALLEST, mtp=True, speculation=1))
        except EngineRefusesError as error:
            known_problem = str(error)
        self.shape = replace(self.shape, head_problem=known_problem)

    def measure_bandwidth(self, device: str, size: int) -> float | None:
        reads = self.shape.reads
        return bandwidth.measure(self._devices.handle(device), reads.matrix, size, self._threads) if reads else None

    def dry_run(self, settings: Settings) -> Memory:
        parts = [
            *self._estimator.dry_run(settings),
            *self._adapters.weights(settings),
            *self._adapters.workspace(settings),
        ]
        if settings.draft and self._draft_file and self._draft_estimator:
            parts += self._draft_estimator.dry_run(self._draft_file.as_draft(settings))
        return combined([*parts, *self._projector_memory(settings)])

    def attention_on_cpu(self, settings: Settings) -> bool:
        return self._estimator.attention_on_cpu(settings)

    def forget_stand_ins(self) -> None:
        self.end_dry_runs()
        if self._projector_file:
            self._projector_file.forget_sizes()

    def end_dry_runs(self) -> None:
        for estimator in (self._estimator, self._draft_estimator):
            if estimator:
                estimator.release()

    def close(self, *, keep: ModelFile | None) -> None:
        """Of one that was only planned for."""
        self.end_dry_runs()
        for file in (each for each in (self.file, self._draft_file) if each and each is not keep):
            file.header.free()

    def load(self, settings: Settings) -> Memory:
        self.unload()
        if self._weights and self._weights.placement != settings.placement:
            self._weights.free()
            self._weights, self._weights_memory, self.held = None, (), ()
        weights = self._weights or self._load_weights(settings)
        self.end_dry_runs()
        return self._measured(settings, lambda: self._start(weights, settings))

    def use_disk(self, wanted: DiskCache, warn: Callable[[str], None], wake: Callable[[], None]) -> None:
        from fitserve.engine.reuse.archive import Archive

        if self.context and self.scheduler:
            self.archive = Archive(self.context, self.scheduler.cache, wanted, warn, wake)

    def start_head(self) -> Memory:
        context, weights, scheduler = self.context, self._weights, self.scheduler
        if not (context and weights and scheduler):
            raise NotLoadedError

        def work() -> Memory:
            head, memory = self._head_file.start(context, weights, self._threads, self._contexts)
            prove_head(context, guesser := HeadGuesser(head, context))
            scheduler.guesser.add(guesser)
            return combined([*(replace(usage, scratch=0) for usage in self.held), *memory])

        return self._measured(context.settings, work)

    def prove_guesses(self) -> Memory:
        if (context := self.context) is None:
            raise NotLoadedError

        def work() -> Memory:
            prove_guesses(context)
            return tuple(replace(usage, scratch=0) for usage in self.held)

        return self._measured(context.settings, work)

    def _load_weights(self, settings: Settings) -> Weights:
        # Sizes can be read only through a context, and that is what may fail next.
        own = (Usage(u.device, u.weights, mapped=u.mapped) for u in self._estimator.dry_run(settings))
        expected = combined([*own, *self._adapters.weights(settings)])
        before = self._devices.free(settings.devices)
        weights = Weights(self.file.path, settings, self._devices, dry=False)
        try:
            self._adapter_handles, self._weights = self._adapters.load(weights), weights
        except BaseException:
            weights.free()
            raise
        self.held = self._weights_memory = self._with_scratch(expected, before, most=MOST_ROUNDING)
        return weights

    def _measured(self, settings: Settings, work: Callable[[], Memory]) -> Memory:
        before = self._devices.free(settings.devices)
        try:
            reported = work()
            self.spill_watch = SpillWatch(self._devices, list(before)) if before else None
            if self.spill_watch:
                self.spill_watch.look(in_a_row=1)
        except BaseException:
            self.unload()
            raise
        self.held = self._with_scratch(reported, before)
        return self.held

    def _with_scratch(self, reported: Memory, free_before: dict[str, int], most: int = sys.maxsize) -> Memory:
        """What a device has lost since, beyond the buffers that the engine reports, is scratch memory."""
        parts = list(reported)
        for name, free in self._devices.free(free_before).items():
            had = usage_on(self.held, name)
            lost = free_before[name] - free - (usage_on(reported, name).total - had.total)
            parts.append(Usage(name, scratch=had.scratch + min(max(0, lost), most)))
        return combined(parts)

    def unload(self) -> None:
        """Everything but the weights."""
        with self._projector_lock:
            if self._projector:
                self._projector.free()
            self._projector = None
        self._contexts.close()
        self.context, self.scheduler, self.held = None, None, self._weights_memory
        self.spill_watch = self.archive = None

    def _start(self, weights: Weights, settings: Settings) -> Memory:
        context = self.context = Context(self.file, weights, settings, self._threads)
        self._contexts.callback(context.free)
        context.attach_adapters(self._adapter_handles, self._adapters.scales)
        draft, draft_memory = self._start_draft(settings)
        if self._projector_file:
            from fitserve.engine import pictures

            self._projector = pictures.Projector(self._projector_file, self.file, settings, self._threads)
            self._projector.prove(context)
            context.clear()
        findings = prove(context)
        if not self.shape.embedding:
            self.scheduler = Scheduler(context, findings, projector=self._projector)
            if draft:
                self.scheduler.guesser.add(draft)
        measured = context.memory(self._devices)
        context.scale_adapters(None)
        return (
            combined([*measured, *self._adapters.weights(settings), *draft_memory, *self._projector_memory(settings)])
            if measured
            else self.dry_run(replace(settings, mtp=False))
        )

    def _start_draft(self, main: Settings) -> tuple[DraftGuesser | None, Memory]:
        if not (main.draft and self._draft_file):
            return None, ()
        settings = self._draft_file.as_draft(main)
        weights = Weights(self._draft_file.path, settings, self._devices, dry=False)
        self._contexts.callback(weights.free)
        context = Context(self._draft_file, weights, settings, self._threads)
        self._contexts.callback(context.free)
        prove(context)
        return DraftGuesser(context, self.file.vocabulary.size), context.memory(self._devices)

    def _projector_memory(self, settings: Settings) -> Memory:
        return self._projector_file.memory(settings) if self._projector_file else ()

    # What follows runs off the decode thread.

    @cached_property
    def grammars(self) -> "Grammars":
        from fitserve.engine.grammar import Grammars

        return Grammars(self.file.vocabulary)

    def check_grammar(self, grammar: str) -> None:
        self.grammars.constraint(grammar, []).mask(np.zeros(self.file.vocabulary.size, np.float32))

    def sequence(self, order: Generate, entry: "Entry | None" = None) -> Sequence:
        grammar = order.sampling.grammar
        constraint = self.grammars.constraint(grammar, order.answer.tolist(), self.grammar_bytes) if grammar else None
        tiles = [tile for data in order.prompt.pictures for tile in self.split(data)[1]]
        sequence = Sequence(order, self.file.vocabulary, constraint, tiles)
        if entry and (archive := self.archive):
            sequence.fetched = archive.disk.read(entry)
        return sequence

    def split(self, picture: bytes) -> tuple[list[int], "list[Tile]"]:
        if not self._projector_file:
            raise BadInputError("this model has no projector, so it cannot see pictures; name one with --projector")
        with self._projector_lock:
            if not self._projector:
                raise NotLoadedError
            return self._projector.split(picture)

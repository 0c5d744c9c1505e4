"""A model with its draft and projector, through dry runs, loads and reloads."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from fitserve.engine.context import Context
from fitserve.engine.devices import Devices
from fitserve.engine.draft import DraftGuesser, check_draft
from fitserve.engine.estimator import Estimator
from fitserve.engine.model_file import ModelFile
from fitserve.engine.proof import prove
from fitserve.engine.scheduler import Scheduler
from fitserve.engine.sequence import Sequence
from fitserve.engine.weights import Weights
from fitserve.errors import BadInputError
from fitserve.fit.memory import Memory, Usage, combined
from fitserve.fit.settings import Settings
from fitserve.messages import Generate, ModelFiles

if TYPE_CHECKING:  # imported where first needed, to start sooner
    from fitserve.engine.grammar import Grammars
    from fitserve.engine.pictures import Projector, ProjectorFile, Tile


class NotLoadedError(Exception):
    """A call met a reload. The front sends it again."""


class Model:
    def __init__(self, files: ModelFiles, devices: Devices, threads: int) -> None:
        self._devices, self._threads, self.stamps = devices, threads, files.stamps
        self.file = ModelFile(files.model, devices)
        self._estimator = Estimator(self.file, devices)
        self._draft_file = ModelFile(files.draft, devices) if files.draft else None
        self._draft_estimator = self._draft_file and Estimator(self._draft_file, devices)
        if self._draft_file:
            check_draft(self.file, self._draft_file)
        self._projector_file: ProjectorFile | None = None
        if files.projector:
            from fitserve.engine import pictures

            self._projector_file = pictures.ProjectorFile(files.projector, devices)
        self.shape = replace(
            self.file.shape,
            has_draft=self._draft_file is not None,
            has_projector=self._projector_file is not None,
            min_ubatch=self._projector_file.min_ubatch if self._projector_file else 1,
        )

        self.held: Memory = ()
        self.context: Context | None = None
        self.scheduler: Scheduler | None = None
        self._weights: Weights | None = None
        self._weights_memory: Memory = ()
        self._extras: list[Context | Weights] = []  # the draft's
        self._projector: Projector | None = None
        self._projector_lock = threading.Lock()  # pictures are split off the decode thread

    def dry_run(self, settings: Settings) -> Memory:
        parts = list(self._estimator.dry_run(settings))
        if settings.draft and self._draft_file and self._draft_estimator:
            parts += self._draft_estimator.dry_run(self._draft_file.as_draft(settings))
        return combined([*parts, *self._projector_memory(settings)])

    def end_dry_runs(self) -> None:
        for estimator in (self._estimator, self._draft_estimator):
            if estimator:
                estimator.release()

    def load(self, settings: Settings) -> Memory:
        self.unload()
        if self._weights and self._weights.placement != settings.placement:
            self._weights.free()
            self._weights, self._weights_memory, self.held = None, (), ()
        if self._weights is None:
            expected = self._estimator.dry_run(settings)
            self._weights = Weights(self.file.path, settings, self._devices, dry=False)
            # Sizes can be read only through a context, and that is what may fail next.
            self.held = self._weights_memory = tuple(Usage(u.device, u.weights, mapped=u.mapped) for u in expected)
        self.end_dry_runs()
        try:
            self.held = self._start(self._weights, settings)
        except BaseException:
            self.unload()
            raise
        return self.held

    def unload(self) -> None:
        """Everything but the weights."""
        with self._projector_lock:
            if self._projector:
                self._projector.free()
            self._projector = None
        for part in (*reversed(self._extras), self.context):
            if part:
                part.free()
        self._extras, self.context, self.scheduler, self.held = [], None, None, self._weights_memory

    def _start(self, weights: Weights, settings: Settings) -> Memory:
        context = self.context = Context(self.file, weights, settings, self._threads)
        guesser, draft_memory = self._start_draft(settings)
        if self._projector_file:
            from fitserve.engine import pictures

            self._projector = pictures.Projector(self._projector_file, self.file, settings, self._threads)
            self._projector.prove(context)
            context.clear()
        findings = prove(context)
        if not self.shape.embedding:
            self.scheduler = Scheduler(context, findings, draft=guesser, projector=self._projector)
        measured = context.memory(self._devices)
        return (
            combined([*measured, *draft_memory, *self._projector_memory(settings)])
            if measured
            else self.dry_run(settings)
        )

    def _start_draft(self, main: Settings) -> tuple[DraftGuesser | None, Memory]:
        if not (main.draft and self._draft_file):
            return None, ()
        settings = self._draft_file.as_draft(main)
        weights = Weights(self._draft_file.path, settings, self._devices, dry=False)
        self._extras.append(weights)
        context = Context(self._draft_file, weights, settings, self._threads)
        self._extras.append(context)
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

    def sequence(self, order: Generate) -> Sequence:
        grammar = order.sampling.grammar
        constraint = self.grammars.constraint(grammar, order.answer.tolist()) if grammar else None
        tiles = [tile for data in order.prompt.pictures for tile in self.split(data)[1]]
        return Sequence(order, self.file.vocabulary, constraint, tiles)

    def split(self, picture: bytes) -> tuple[list[int], "list[Tile]"]:
        if not self._projector_file:
            raise BadInputError("this model has no projector, so it cannot see pictures; name one with --projector")
        with self._projector_lock:
            if not self._projector:
                raise NotLoadedError
            return self._projector.split(picture)

"""A model with its head, draft model, adapters and projector, through dry runs, loads and reloads."""

import sys
import threading
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from fitserve.engine.binding.context import Context
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.speed_probe import measure_throughput
from fitserve.engine.binding.weights import ModelFile, Weights
from fitserve.engine.decode.embedding import embed
from fitserve.engine.decode.scheduler import Scheduler
from fitserve.engine.decode.sequence import Sequence
from fitserve.engine.measure import proof
from fitserve.engine.measure.adapters import AdapterSizes
from fitserve.engine.measure.dry_run import SMALLEST, DryRunner, measure_shape
from fitserve.engine.measure.spill import SpillWatch
from fitserve.engine.prefix_cache.kept import KeptConversations
from fitserve.engine.speculative.draft_model import ModelDrafter, check_draft_model, draft_model_settings
from fitserve.engine.speculative.head_file import HeadFile
from fitserve.fit.budget import Budget
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import Memory, Usage, combined, usage_on
from fitserve.fit.plan import EngineRefusesError, Plan
from fitserve.fit.planner.planner import make_plan
from fitserve.fit.planner.throughput import Throughput
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sizes import MiB
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import DiskCache, Generate, ModelFiles, ModelInfo
from fitserve.protocol.tokens import Media, TokenIds

if TYPE_CHECKING:  # imported where first needed, to start sooner
    from fitserve.engine.binding.projector import Projector, ProjectorFile, Tile
    from fitserve.engine.decode.grammar import Grammars
    from fitserve.engine.prefix_cache.archive import Archive
    from fitserve.engine.prefix_cache.disk import Entry

KEPT_DRY_RUNS = 1024
MOST_ROUNDING = 64 * MiB  # of weights to the driver's pages; more went to another program during the long read


class NotLoadedError(Exception):
    """A call met a reload. The front sends it again."""


class Model:
    """Opening one reads only its files' headers. Its weights outlast reloads for as long as their placement does."""

    def __init__(
        self,
        files: ModelFiles,
        devices: Devices,
        threads: int,
        *,
        pooling: str | None = None,
        like: ModelFile | None = None,
        host_memory: int | None = None,
    ) -> None:
        self.files = files
        self.conversations = KeptConversations(host_memory)  # they outlast every load
        self.file = ModelFile(files.model, devices, like, pooling)
        self._devices = devices
        self._threads = threads
        self._adapter_sizes = AdapterSizes(files.adapters, self.file)
        self._head_file = HeadFile(self.file, files.head, devices, is_named=files.head_is_named)
        self._dry_runner = DryRunner(self.file, devices, self._head_file)
        self._draft_dry_runner: DryRunner | None = None
        if files.draft:
            self._draft_dry_runner = DryRunner(ModelFile(files.draft, devices), devices)
            check_draft_model(self.file, self._draft_dry_runner.file)
        self._projector_file: ProjectorFile | None = None
        if files.projector:
            from fitserve.engine.binding import projector

            self._projector_file = projector.ProjectorFile(files.projector, devices)
        self.shape = replace(
            measure_shape(self.file, self._head_file, devices),
            has_draft=self._draft_dry_runner is not None,
        )
        if self._projector_file:
            self.shape = self._projector_file.added_to(self.shape)

        self._dry_run_once = lru_cache(KEPT_DRY_RUNS)(self.dry_run)  # answers pause for a plan, and plans share many

        # What lasts as long as the weights:
        self._weights: Weights | None = None
        self._weights_memory: Memory = ()
        self._adapters: list[object] = []

        # What lasts for one load:
        self.held: Memory = ()
        self.grammar_bytes = 0  # for each answer
        self.context: Context | None = None
        self.scheduler: Scheduler | None = None
        self.spill_watch: SpillWatch | None = None
        self.archive: Archive | None = None
        self._loaded = ExitStack()  # frees the contexts, and the weights of a draft model or a head
        self._projector: Projector | None = None
        self._projector_lock = threading.Lock()  # pictures are split off the decode thread

    def info(self, chat_template: str | None) -> ModelInfo:
        """Describe the model for the front. `chat_template` replaces the file's."""
        info = replace(self.file.info(self.shape), adapters=self.files.adapters)
        if chat_template:
            return replace(info, chat_template=chat_template, tool_template=None)
        if info.chat_template or info.tool_template or info.shape.embedding:
            return info
        return with_found_template(info, self.file.vocabulary.special_texts, self.files.ollama_template)

    def close(self, *, keep: ModelFile | None) -> None:
        """Free a model that was only planned for, except for a file whose vocabulary others borrow."""
        self._release_dry_runs()
        for runner in self._dry_runners():
            if runner.file is not keep:
                runner.file.header.free()

    # Planning

    def plan(self, requested: RequestedSettings, ceilings: Ceilings, budget: Budget) -> Plan:
        """Run the planner here, where its many dry runs need no messages."""

        def dry_run(settings: Settings) -> Memory:
            is_planners_choice = settings.kv_type != (requested.kv_type or "f16")
            if is_planners_choice and self._dry_runner.attention_on_cpu(settings):
                raise EngineRefusesError(f"a {settings.kv_type} cache would put attention on the CPU")
            return self._dry_run_once(settings)

        plan = make_plan(requested, self.shape, budget, ceilings, dry_run)
        return replace(plan, attention_on_cpu=self._dry_runner.attention_on_cpu(plan.settings))

    def dry_run(self, settings: Settings) -> Memory:
        """What the model and all its companions would take."""
        parts = list(self._dry_runner.memory(settings))
        parts += self._adapter_sizes.weights(settings)
        parts += self._adapter_sizes.workspace(settings)
        if settings.draft and (draft := self._draft_dry_runner):
            parts += draft.memory(draft_model_settings(draft.file, settings))
        parts += self._projector_memory(settings)
        return combined(parts)

    def try_head(self, known_problem: str) -> None:
        """Dry-run the head unless it is known not to work, and note any problem in the shape."""
        problem = known_problem
        if not problem:
            try:
                self._dry_runner.memory(replace(SMALLEST, mtp=True, speculation=1))
            except EngineRefusesError as error:
                problem = str(error)
        self.shape = replace(self.shape, head_problem=problem)

    def measure_throughput(self, device: str, size: int) -> Throughput | None:
        if not self.shape.reads:
            return None
        return measure_throughput(self._devices.handle(device), self.shape.reads, size, self._threads)

    def forget_assumed_gpus(self) -> None:
        """Drop what was dry-run so far, since a real card is about to replace its assumed GPU."""
        self._dry_run_once.cache_clear()
        self._release_dry_runs()
        if self._projector_file:
            self._projector_file.forget_dry_runs()

    def _dry_runners(self) -> list[DryRunner]:
        return [runner for runner in (self._dry_runner, self._draft_dry_runner) if runner]

    def _release_dry_runs(self) -> None:
        for runner in self._dry_runners():
            runner.release()

    def _projector_memory(self, settings: Settings) -> Memory:
        return self._projector_file.memory(settings) if self._projector_file else ()

    # Loading. Each step returns all that the model then holds.

    def load(self, settings: Settings) -> Memory:
        """Load and prove these settings, with the present weights if they are in the right places."""
        self.unload()
        self.conversations.shrink_to(settings.prompt_cache)
        if self._weights and self._weights.placement != settings.placement:
            self._weights.free()
            self._weights = None
            self.held = self._weights_memory = ()
        weights = self._weights or self._load_weights(settings)
        self._release_dry_runs()
        return self._measure(settings, lambda: self._start(weights, settings))

    def start_head(self) -> Memory:
        context, weights, scheduler = self.context, self._weights, self.scheduler
        if not (context and weights and scheduler):
            raise NotLoadedError

        def start() -> Memory:
            before = [Usage(usage.device, compute=-usage.compute) for usage in context.buffers(self._devices)]
            head = self._head_file.start(context, weights, self._threads, self._loaded)
            proof.prove_head(context, head)
            scheduler.speculator.add(head)
            # The model's own workspace has grown, by what it now keeps for the head.
            after = [Usage(usage.device, compute=usage.compute) for usage in context.buffers(self._devices)]
            head_memory = self._head_file.memory(context, head.context)
            return combined([*_without_scratch(self.held), *before, *after, *head_memory])

        return self._measure(context.settings, start)

    def prove_drafts(self) -> Memory:
        context = self._loaded_context()

        def prove() -> Memory:
            proof.prove_drafts(context)
            return _without_scratch(self.held)

        return self._measure(context.settings, prove)

    def use_disk(self, wanted: DiskCache, warn: Callable[[str], None], wake: Callable[[], None]) -> None:
        from fitserve.engine.prefix_cache.archive import Archive

        if self.context and self.scheduler:
            self.archive = Archive(self.context, self.scheduler.cache, wanted, warn, wake)

    def pause(self) -> None:
        """Move every conversation to the host, from where it goes on after the next load, and drop every request."""
        if self.scheduler:
            self.scheduler.cache.save_all()
        self.stop_serving()

    def stop_serving(self) -> None:
        """Drop every request, and keep the memory."""
        self.scheduler = self.spill_watch = self.archive = None

    def unload(self) -> None:
        """Free everything but the weights."""
        with self._projector_lock:
            if self._projector:
                self._projector.free()
            self._projector = None
        self._loaded.close()
        self.stop_serving()
        self.context = None
        self.held = self._weights_memory

    def _loaded_context(self) -> Context:
        if self.context is None:
            raise NotLoadedError
        return self.context

    def _load_weights(self, settings: Settings) -> Weights:
        # Sizes can be read only through a context, and that is what may fail next.
        sized = self._dry_runner.memory(settings, with_head=False)  # a head's own file is loaded later
        own = [Usage(usage.device, usage.weights, mapped=usage.mapped) for usage in sized]
        expected = combined([*own, *self._adapter_sizes.weights(settings)])
        free_before = self._devices.free_bytes(settings.devices)
        # All text goes through the file's vocabulary, so the weights need none of their own.
        weights = Weights(self.file.path, settings, self._devices, dry=False, overrides=self._dry_runner.overrides)
        try:
            self._adapters = weights.load_adapters(adapter.path for adapter in self.files.adapters)
        except BaseException:
            weights.free()
            raise
        self._weights = weights
        self.held = self._weights_memory = self._with_scratch(expected, free_before, most=MOST_ROUNDING)
        return weights

    def _start(self, weights: Weights, settings: Settings) -> Memory:
        context = self.context = Context(self.file, weights, settings, self._threads)
        self._loaded.callback(context.free)
        context.attach_adapters(self._adapters, [adapter.scale for adapter in self.files.adapters])
        drafter, draft_memory = self._start_draft_model(settings)
        self._start_projector(context)
        can_truncate, batch_cost = proof.prove(context)
        self.conversations.keep_for(settings)
        if not self.shape.embedding:
            self.scheduler = Scheduler(
                context, batch_cost, self.conversations, can_truncate=can_truncate, projector=self._projector
            )
            if drafter:
                self.scheduler.speculator.add(drafter)

        reported = context.memory(self._devices)
        context.scale_adapters(self.conversations.lora)
        if not reported:  # this build's sizes cannot be read
            return self.dry_run(replace(settings, mtp=False))
        adapters = self._adapter_sizes.weights(settings)
        return combined([*reported, *adapters, *draft_memory, *self._projector_memory(settings)])

    def _start_draft_model(self, main: Settings) -> tuple[ModelDrafter | None, Memory]:
        if not (main.draft and self._draft_dry_runner):
            return None, ()
        file = self._draft_dry_runner.file
        settings = draft_model_settings(file, main)
        weights = Weights(file.path, settings, self._devices, dry=False)
        self._loaded.callback(weights.free)
        context = Context(file, weights, settings, self._threads)
        self._loaded.callback(context.free)
        proof.prove(context)
        return ModelDrafter(context, self.file.vocabulary.size), context.memory(self._devices)

    def _start_projector(self, context: Context) -> None:
        if self._projector_file:
            from fitserve.engine.binding import projector

            self._projector = projector.Projector(self._projector_file, self.file, context.settings, self._threads)
            self._projector.prove(context)

    def _measure(self, settings: Settings, load_step: Callable[[], Memory]) -> Memory:
        """Run a step of a load, check that no card has spilled, and note what is held. A failure unloads."""
        free_before = self._devices.free_bytes(settings.devices)
        try:
            reported = load_step()
            if free_before:
                self.spill_watch = SpillWatch(self._devices, list(free_before))
                self.spill_watch.look(in_a_row=1)
        except BaseException:
            self.unload()
            raise
        self.held = self._with_scratch(reported, free_before)
        return self.held

    def _with_scratch(self, reported: Memory, free_before: dict[str, int], most: int = sys.maxsize) -> Memory:
        """Add as scratch memory what each device has lost since, beyond the buffers that the engine reports."""
        parts = list(reported)
        for name, free in self._devices.free_bytes(free_before).items():
            held_before = usage_on(self.held, name)
            reported_growth = usage_on(reported, name).total - held_before.total
            unexplained = free_before[name] - free - reported_growth
            parts.append(Usage(name, scratch=held_before.scratch + min(max(0, unexplained), most)))
        return combined(parts)

    # Serving

    def embed(self, inputs: list[TokenIds]) -> list[bytes]:
        return embed(self._loaded_context(), inputs)

    # What follows may run off the decode thread.

    @cached_property
    def grammars(self) -> "Grammars":
        from fitserve.engine.decode.grammar import Grammars

        return Grammars(self.file.vocabulary)

    def check_grammar(self, grammar: str) -> None:
        """Raise `BadInputError` unless the grammar compiles and can mask a first token."""
        self.grammars.constraint(grammar, []).mask(np.zeros(self.file.vocabulary.size, np.float32))

    def sequence(self, order: Generate, entry: "Entry | None" = None) -> Sequence:
        """Prepare a request for the scheduler: compile its grammar, split its media, and read `entry` from disk."""
        constraint = None
        if order.sampling.grammar:
            constraint = self.grammars.constraint(order.sampling.grammar, order.answer.tolist(), self.grammar_bytes)
        tiles: list[Tile] = []
        for item in order.prompt.media:
            _, its_tiles = self.split_media(item)
            tiles += its_tiles
        sequence = Sequence(order, self.file.vocabulary, constraint, tiles)
        if entry and (archive := self.archive):
            sequence.fetched = archive.disk.read(entry)
        return sequence

    def split_media(self, media: Media) -> tuple[list[int], "list[Tile]"]:
        if not self._projector_file:
            raise BadInputError("this model has no projector, so it takes only text; name one with --projector")
        with self._projector_lock:
            if not self._projector:
                raise NotLoadedError
            return self._projector.split(media)


def _without_scratch(memory: Memory) -> Memory:
    return tuple(replace(usage, scratch=0) for usage in memory)


def with_found_template(info: ModelInfo, special_tokens: Container[str], ollamas: str | None) -> ModelInfo:
    """Give a file without a chat template the one that Ollama's manifest or its vocabulary shows, if either does."""
    from fitserve.chat.render import named_templates, ollama_template

    if ollamas and ollama_template.is_a_format(ollamas):
        template = ollama_template.as_jinja(ollamas, special_tokens)
        return replace(info, chat_template=template, template_source="the one in Ollama's manifest" if template else "")
    if name := named_templates.name_shown_by(special_tokens):
        template = named_templates.FORMATS[name].template
        return replace(info, chat_template=template, template_source=f"{name}, which its vocabulary shows")
    return info

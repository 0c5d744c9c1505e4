"""Find out what kind of head a model has and whether it can be used, size it, and start it."""

from contextlib import ExitStack

from msgspec.structs import replace

from fitserve.engine.binding.context import Context
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import EngineError
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.weights import ON_THE_HOST, ModelFile, Overrides, TensorInfo, Weights, block_of
from fitserve.engine.speculative.block import Block, BlockDrafter
from fitserve.engine.speculative.chain import Eagle3Drafter, MtpDrafter
from fitserve.engine.speculative.head import Head
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.planner.work import homes
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError

LARGEST_UBATCH = 128  # its workspace grows with the context, as the model's does
MOST_OUTPUTS_BESIDES_SLOTS = 16
MOST_BLOCK_OUTPUTS_BESIDES_SLOTS = 32
FLOAT_BYTES = 4


class HeadFile:
    """Where a model's head is, and whether it can be used.

    `path` is a head in a file of its own, which is used if the user named it or if the model has none.
    """

    def __init__(self, model: ModelFile, path: str | None, devices: Devices, *, is_named: bool) -> None:
        self.exists = False
        self.kind = MtpDrafter.name
        self.block: Block | None = None
        self.problem = ""
        self.bytes_read = 0  # in one pass
        self._model = model
        self._own_path = path  # None for a head in the model's file
        self._devices = devices
        self._layers = 0
        self._target_layers: tuple[int, ...] = ()  # the model's layers whose inputs it reads
        self._overrides: Overrides = {}
        try:
            with engine_log.quiet():
                if model.header.head_blocks and not is_named:
                    self._inspect(model.path)
                if self.exists:
                    self._own_path = None
                elif path:
                    self._inspect(path)
        except (EngineError, BadInputError) as error:
            self.exists = True
            self.problem = engine_log.errors() or str(error)

    def dry_run(self, main: Context, weights: Weights, stack: ExitStack) -> Memory:
        """The memory that the head would add to a dry context."""
        context = self._open(main, weights, 1, stack, dry=True)
        return combined([*self.memory(main, context), *self._kept_layer_inputs(main.settings)])

    def start(self, main: Context, weights: Weights, threads: int, stack: ExitStack) -> Head:
        """Load the head beside the model. `stack` frees it."""
        context = self._open(main, weights, threads, stack, dry=False)
        if self.block:
            return BlockDrafter(context, main, self._target_layers, self.block)
        if self._target_layers:
            return Eagle3Drafter(context, main, self._target_layers)
        return MtpDrafter(context, main)

    def memory(self, main: Context, head: Context) -> list[Usage]:
        """What the head's own context holds."""
        usages = head.buffers(self._devices)
        if not self._own_path:  # the model has counted these weights
            usages = [replace(usage, weights=0, mapped=0) for usage in usages]
        # The engine allocates room for these at the next decode, and does not report it.
        floats = self._model.hidden_size * main.settings.batch
        if self._target_layers:
            floats *= 2 * len(self._target_layers)  # the backlog is a second copy
            floats += self._model.vocabulary.size * (head.settings.outputs if self.block else head.settings.batch)
        return [*usages, Usage(HOST, scratch=FLOAT_BYTES * floats)]

    def _kept_layer_inputs(self, main: Settings) -> list[Usage]:
        """What the model's workspace grows by. A dry context is sized before it can be told to keep them."""
        devices = homes(self._model.shape, main)
        size = FLOAT_BYTES * self._model.header.width * main.ubatch
        return [Usage(devices[max(0, layer - 1)], compute=size) for layer in self._target_layers]

    def _open(self, main: Context, weights: Weights, threads: int, stack: ExitStack, *, dry: bool) -> Context:
        settings = self._settings(main.settings)
        if self._own_path:
            weights = Weights(self._own_path, settings, self._devices, dry=dry, overrides=self._overrides)
            stack.callback(weights.free)
        context = Context(self._model, weights, settings, threads, head_of=main)
        stack.callback(context.free)
        return context

    def _inspect(self, path: str) -> None:
        model = self._model
        is_models_file = path == model.path
        overrides = model.without_vocabulary(model.architecture) if is_models_file else {}
        weights = Weights(path, replace(ON_THE_HOST, mtp=True), self._devices, dry=True, overrides=overrides)
        try:
            tensors = weights.tensors()
            architecture = weights.metadata("general.architecture") or ""
            self._layers = weights.blocks + 1
            self._target_layers = weights.target_layers
            if self._target_layers:
                self.exists = True
                self.block = Block.of(weights) if architecture == "dflash" else None
                self.kind = self.block.kind if self.block else Eagle3Drafter.name
                self.bytes_read = self._count_bytes_read(tensors, first_block=0)
            else:
                self.exists = any("nextn." in name for name in tensors)
                self.bytes_read = self._count_bytes_read(tensors, first_block=weights.blocks - weights.head_blocks)
            if not is_models_file:
                if not (self.exists and self._fits_the_model(weights, architecture)):
                    raise BadInputError(f"{path} is no head for this model")
                self._overrides = model.without_vocabulary(architecture)
        finally:
            weights.free()

    def _fits_the_model(self, head: Weights, architecture: str) -> bool:
        model = self._model.header
        if head.vocab_size != self._model.vocabulary.size:
            return False
        if not self._target_layers:
            return head.hidden_size == model.hidden_size
        width = int(head.metadata(f"{architecture}.target_hidden_size") or head.width)
        has_the_layers = all(0 <= layer <= model.blocks - model.head_blocks for layer in self._target_layers)
        return width == model.width and has_the_layers

    def _count_bytes_read(self, tensors: dict[str, TensorInfo], first_block: int) -> int:
        """Add up the head's own blocks and an output matrix, which is the model's if the head has none."""
        total = _output_bytes(tensors) or _output_bytes(self._model.tensors)
        for name, tensor in tensors.items():
            block = block_of(name)
            if block is not None and block >= first_block:
                total += self._model.bytes_read(name, tensor)
        return total

    def _settings(self, main: Settings) -> Settings:
        ubatch = min(main.ubatch, LARGEST_UBATCH)
        most = MOST_BLOCK_OUTPUTS_BESIDES_SLOTS if self.block else MOST_OUTPUTS_BESIDES_SLOTS
        draft_tokens = min(main.most_draft_tokens, most)
        batch = max(ubatch, main.parallel + draft_tokens)
        if self._target_layers:  # an encoder, and attention that is not causal, take a batch in one piece
            ubatch = batch
        settings = replace(main, ubatch=ubatch, batch=batch, speculation=draft_tokens, rollback=0, moe_cache=0)
        if self._own_path and main.gpu_layers:  # it goes whole where the model's output layer is
            whole = replace(settings, gpu_layers=self._layers, cpu_moe_layers=0, cpu_ffn_layers=0)
            return replace(whole, devices=main.devices[-1:], layer_split=(self._layers,))
        return settings


def _output_bytes(tensors: dict[str, TensorInfo]) -> int:
    output = tensors.get("output.weight") or tensors.get("token_embd.weight")
    return output.size if output else 0

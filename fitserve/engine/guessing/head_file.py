"""Where a model's head is, whether it can be used, and its context."""

from contextlib import ExitStack

from msgspec.structs import replace

from fitserve.engine.binding.library import EngineError, llama
from fitserve.engine.context import Context
from fitserve.engine.devices import Devices
from fitserve.engine.log import engine_log
from fitserve.engine.model_file import ON_THE_HOST, ModelFile
from fitserve.engine.reads import head_bytes
from fitserve.engine.weights import Weights
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError

UBATCH = 128  # its workspace grows with the context, as the model's does
MOST_OUTPUTS_BESIDES_SLOTS = 16


class HeadFile:
    """`path` is a head in a file, which is used if the user named it or the model has no head of its own."""

    def __init__(self, model: ModelFile, path: str | None, devices: Devices, *, is_named: bool) -> None:
        self._model, self._path, self._devices = model, path, devices
        self._overrides: dict[str, int | str] = {}
        self.exists, self.problem, self.bytes_read = False, "", 0
        try:
            with engine_log.quiet():
                if model.head_blocks and not is_named:
                    self._look(model.path)
                if self.exists:
                    self._path = None
                elif path:
                    self._look(path)
        except (EngineError, BadInputError) as error:
            self.exists, self.problem = True, engine_log.errors() or str(error)

    def start(
        self, main: Context, weights: Weights, threads: int, stack: ExitStack, *, dry: bool = False
    ) -> tuple[Context, Memory]:
        """`stack` frees it."""
        settings = self._settings(main.settings)
        if self._path:
            weights = Weights(self._path, settings, self._devices, dry=dry, overrides=self._overrides)
            stack.callback(weights.free)
        head = Context(self._model, weights, settings, threads, head_of=main)
        stack.callback(head.free)
        usages = [each if self._path else replace(each, weights=0, mapped=0) for each in head.buffers(self._devices)]
        # The model's hidden rows for a batch, which the engine allocates at the next decode and does not report.
        rows = Usage(HOST, scratch=4 * self._model.hidden_size * main.settings.batch)
        return head, combined([*usages, rows])

    def _look(self, path: str) -> None:
        own = path == self._model.path
        overrides = self._model.without_vocabulary(self._model.architecture) if own else {}
        with ExitStack() as stack:
            weights = Weights(path, replace(ON_THE_HOST, mtp=True), self._devices, dry=True, overrides=overrides)
            stack.callback(weights.free)
            tensors, blocks = weights.tensors(), llama.llama_model_n_layer_nextn(weights.handle)
            self.exists = any("nextn." in name for name, _ in tensors)
            self._layers = llama.llama_model_n_layer(weights.handle) + blocks + 1
            self.bytes_read = head_bytes(self._model, tensors, first_block=self._layers - 1 - blocks)
            if not own:
                self._check(path, weights)

    def _check(self, path: str, weights: Weights) -> None:
        vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights.handle))
        width = llama.llama_model_n_embd_out(weights.handle)
        if not self.exists or (vocabulary, width) != (self._model.vocabulary.size, self._model.hidden_size):
            raise BadInputError(f"{path} is no head for this model")
        self._overrides = self._model.without_vocabulary(weights.metadata("general.architecture") or "")

    def _settings(self, main: Settings) -> Settings:
        """A head in a file goes whole where the model's output layer is."""
        ubatch, guesses = min(main.ubatch, UBATCH), min(main.guesses, MOST_OUTPUTS_BESIDES_SLOTS)
        batch = max(ubatch, main.parallel + guesses)
        settings = replace(main, ubatch=ubatch, batch=batch, speculation=guesses, rollback=0, moe_cache=0)
        if not (self._path and main.gpu_layers):
            return settings
        place = {"devices": main.devices[-1:], "layer_split": (self._layers,), "gpu_layers": self._layers}
        return replace(settings, cpu_moe_layers=0, **place)

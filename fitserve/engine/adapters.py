"""LoRA adapters: what they take, and loading them onto a model's weights."""

import os
import re
from collections import Counter
from collections.abc import Sequence

from fitserve.engine.binding.library import llama
from fitserve.engine.log import engine_log
from fitserve.engine.model_file import ModelFile
from fitserve.engine.reads import BLOCK
from fitserve.engine.weights import EXPERT_TENSORS, Weights
from fitserve.fit.causes import Cause
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.planner.speed import homes
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import Adapter

FLOAT_BYTES = 4


class Adapters:
    """The engine cannot dry-run one, so sizes come from its header. A tensor lives beside the one it adapts."""

    def __init__(self, adapters: Sequence[Adapter], file: ModelFile) -> None:
        self._adapters, self._shape = adapters, file.shape
        self.scales = tuple(each.scale for each in adapters)
        self._sizes = Counter[tuple[int, bool]]()  # by layer, and whether they adapt experts
        self._widest = self._output_rows = 0
        for adapter in adapters:
            self._measure(adapter.path, file)

    def weights(self, settings: Settings) -> Memory:
        places = [*homes(self._shape, settings), HOST]
        return combined(
            Usage(HOST if experts and layer < settings.cpu_moe_layers else places[layer], weights=size)
            for (layer, experts), size in self._sizes.items()
        )

    def workspace(self, settings: Settings) -> Memory:
        """An adapter's product is held beside the one that it is added to."""
        size = FLOAT_BYTES * max(self._widest * settings.ubatch, self._output_rows * settings.outputs)
        return tuple(Usage(each.device, compute=size) for each in self.weights(settings))

    def load(self, weights: Weights) -> list[object]:
        """The weights own them."""
        handles = [llama.llama_adapter_lora_init(weights.handle, os.fsencode(each.path)) for each in self._adapters]
        if not all(handles):
            raise engine_log.error("the engine could not load an adapter", otherwise=Cause.NOT_MEMORY)
        return handles

    def _measure(self, path: str, file: ModelFile) -> None:
        from gguf import GGUFReader  # slow to import

        for tensor in GGUFReader(path).tensors:
            base, _, half = tensor.name.rpartition(".")
            if file.tensors and base not in file.tensors:
                raise BadInputError(
                    f"{path} adapts {base}, which this model lacks; use an adapter that was made for it"
                )
            block, experts = BLOCK.match(base), bool(re.search(EXPERT_TENSORS, base))
            self._sizes[int(block[1]) if block else -1 if "embd" in base else -2, experts] += tensor.n_bytes
            if half == "lora_b" and block:
                used = file.number("expert_used_count") if experts else 1
                self._widest = max(self._widest, int(tensor.shape[1]) * used)
            elif half == "lora_b":
                self._output_rows = max(self._output_rows, int(tensor.shape[1]))

"""Size LoRA adapters from their headers, since the engine cannot dry-run one."""

from collections import Counter
from collections.abc import Sequence

from fitserve.engine.binding.weights import ModelFile, block_of, holds_dense_ffn, holds_experts
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.planner.work import homes
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import Adapter

FLOAT_BYTES = 4
OUTPUT_LAYER, INPUT_LAYER = -2, -1  # their places after the blocks


class AdapterSizes:
    """The memory of a model's adapters. Each tensor lives on the device of the one that it adapts."""

    def __init__(self, adapters: Sequence[Adapter], file: ModelFile) -> None:
        self._shape = file.shape
        self._sizes = Counter[tuple[int, bool, bool]]()  # by layer, and by whether they adapt experts or a dense FFN
        self._widest_product = 0  # in a block
        self._output_rows = 0
        for adapter in adapters:
            self._add(adapter.path, file)

    def weights(self, settings: Settings) -> Memory:
        layer_devices = [*homes(self._shape, settings), HOST]
        usages = []
        for (layer, of_experts, of_ffn), size in self._sizes.items():
            kept_layers = settings.cpu_moe_layers if of_experts else settings.cpu_ffn_layers
            stays_on_host = (of_experts or of_ffn) and layer < kept_layers
            usages.append(Usage(HOST if stays_on_host else layer_devices[layer], weights=size))
        return combined(usages)

    def workspace(self, settings: Settings) -> Memory:
        """Room for an adapter's product, which is held beside the one that it is added to."""
        size = FLOAT_BYTES * max(self._widest_product * settings.ubatch, self._output_rows * settings.outputs)
        return tuple(Usage(usage.device, compute=size) for usage in self.weights(settings))

    def _add(self, path: str, file: ModelFile) -> None:
        from gguf import GGUFReader  # slow to import

        for tensor in GGUFReader(path).tensors:
            base, _, half = tensor.name.rpartition(".")
            if file.tensors and base not in file.tensors:
                raise BadInputError(
                    f"{path} adapts {base}, which this model lacks; use an adapter that was made for it"
                )
            layer = block_of(base)
            if layer is None:
                layer = INPUT_LAYER if "embd" in base else OUTPUT_LAYER
            self._sizes[layer, holds_experts(base), holds_dense_ffn(base)] += tensor.n_bytes
            if half != "lora_b":
                continue
            rows = int(tensor.shape[1])
            if layer in (INPUT_LAYER, OUTPUT_LAYER):
                self._output_rows = max(self._output_rows, rows)
            else:
                experts_used = file.number("expert_used_count") if holds_experts(base) else 1
                self._widest_product = max(self._widest_product, rows * experts_used)

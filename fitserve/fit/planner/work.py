"""Count what each device must read and compute for one token, given where the settings put the model."""

from collections import defaultdict
from dataclasses import dataclass

from fitserve.fit.memory import HOST, ModelShape
from fitserve.fit.settings import Settings, kv_bits

USUAL_WINDOW_TOKENS = 1024


@dataclass
class Work:
    """One device's part of a token."""

    weights: int = 0  # bytes, besides experts
    experts: int = 0  # bytes of those that are active
    cache: int = 0  # bytes of the KV cache and the recurrent state
    dense_blocks: int = 0
    expert_blocks: int = 0
    visits: int = 0  # to a block that is on another device, for its experts or its feed-forward weights
    weight_flop: float = 0  # in the blocks, since a prefill runs the output layer only once
    expert_flop: float = 0
    attention_flop: float = 0


def work_of(shape: ModelShape, settings: Settings, depth: float) -> dict[str, Work]:
    """The work of each device that has any, for a token that follows `depth` others."""
    reads = shape.reads
    if not reads:
        return {}
    work: dict[str, Work] = defaultdict(Work)

    blocks = max(1, sum(1 for size in reads.layers[:-1] if size))
    growing = reads.cache_a_token * depth
    window = reads.window * min(1, depth / USUAL_WINDOW_TOKENS)
    recurrent_state = 2 * reads.state  # it is written back too
    cache_per_block = int((growing + window) * kv_bits(settings.kv_type) / 16 + recurrent_state) // blocks
    # Each query multiplies and adds each cached value, which is two bytes.
    attention_per_block = (growing * reads.queries_a_key + window * reads.queries_a_window_key) / blocks
    flop_per_byte = 2 * reads.parameters / max(1, sum(reads.layers[:-1]))
    flop_per_expert_byte = 2 * reads.expert_parameters / max(1, sum(reads.experts))

    for layer, device in enumerate(homes(shape, settings)):
        size, experts = reads.layers[layer], reads.experts[layer]
        if not size:
            continue
        home = work[device]
        if layer == shape.blocks:  # the output layer
            home.weights += size
            continue
        home.cache += cache_per_block
        home.attention_flop += attention_per_block

        ffn_on_host = reads.ffn[layer] if layer < settings.cpu_ffn_layers and device != HOST else 0
        home.weights += size - ffn_on_host
        home.weight_flop += (size - ffn_on_host) * flop_per_byte
        if ffn_on_host:
            work[HOST].weights += ffn_on_host
            work[HOST].weight_flop += ffn_on_host * flop_per_byte
            work[HOST].visits += 1

        if not experts:
            home.dense_blocks += 1
            continue
        home.expert_blocks += 1
        holder = work[HOST] if layer < settings.cpu_moe_layers else home
        holder.experts += experts
        holder.expert_flop += experts * flop_per_expert_byte
        if holder is not home:
            holder.visits += 1
    return dict(work)


def homes(shape: ModelShape, settings: Settings) -> list[str]:
    """The device of each layer. The GPUs hold the last ones, and any that the split leaves out go to the first GPU."""
    on_gpus: list[str] = []
    for device, count in zip(settings.devices, settings.layer_split, strict=False):
        on_gpus += [device] * count
    left_out = settings.gpu_layers - len(on_gpus)
    if left_out < 0:
        on_gpus = on_gpus[-left_out:]
    elif settings.devices:
        on_gpus = [settings.devices[0]] * left_out + on_gpus
    return [HOST] * (shape.layers - len(on_gpus)) + on_gpus


def devices_at_work(shape: ModelShape, settings: Settings) -> list[str]:
    return sorted(work_of(shape, settings, 0))

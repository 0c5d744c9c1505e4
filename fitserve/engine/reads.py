"""How many bytes a model reads for one token."""

import re
from collections import Counter
from collections.abc import Iterable

from fitserve.engine.binding.library import Tensor, ggml
from fitserve.engine.model_file import ModelFile
from fitserve.engine.weights import EXPERT_TENSORS
from fitserve.fit.memory import Reads

LOOKED_UP = re.compile(r"token_embd|position_embd|token_types|embed_tokens")  # a token reads one row of these
BLOCK = re.compile(r"blk\.(\d+)\.")


def reads_of(file: ModelFile, cache_bytes: tuple[int, int], *, head: int) -> Reads | None:
    """`cache_bytes` is what one slot's cache takes for each token, and what besides."""
    layers, experts, kinds = [0] * file.shape.layers, [0] * file.shape.layers, Counter[tuple[int, int, int]]()
    for name, tensor in file.tensors.items():
        if size := _bytes_read(file, name, tensor):
            index = min(int(block[1]), file.shape.blocks) if (block := BLOCK.match(name)) else -1
            (experts if re.search(EXPERT_TENSORS, name) else layers)[index] += size
            about = Tensor.from_address(tensor)
            kinds[about.type, about.shape[0], about.shape[1]] += size * bool(block)
    if not kinds:
        return None
    layers[-1] += file.shape.shared_table_bytes
    if (stored := file.number("block_count")) and stored < file.shape.blocks:  # they are looped through
        layers[:-1] = (layers[index % stored] for index in range(file.shape.blocks))
    a_token, fixed = cache_bytes
    recurrent = file.shape.recurrent
    return Reads(
        layers=tuple(layers),
        experts=tuple(experts),
        head=head,
        cache_a_token=a_token,
        window=0 if recurrent else fixed,
        state=fixed if recurrent else 0,
        matrix=kinds.most_common(1)[0][0],
    )


def head_bytes(file: ModelFile, tensors: Iterable[tuple[str, int]], first_block: int) -> int:
    """For one guess: the head's own blocks, and an output matrix."""
    named = dict(tensors)
    own = (name for name in named if (block := BLOCK.match(name)) and int(block[1]) >= first_block)
    output = named.get("output.weight") or named.get("token_embd.weight")
    return sum(_bytes_read(file, name, named[name]) for name in own) + (ggml.nbytes(output) if output else 0)


def _bytes_read(file: ModelFile, name: str, tensor: int) -> int:
    size: int = 0 if LOOKED_UP.search(name) else ggml.nbytes(tensor)
    if file.shape.experts and re.search(EXPERT_TENSORS, name):
        return size * file.number("expert_used_count") // file.shape.experts
    return size

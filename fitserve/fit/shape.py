"""What a model is like."""

from msgspec import Struct


class Reads(Struct, frozen=True, kw_only=True):
    """The bytes that computing one token reads."""

    layers: tuple[int, ...]  # of each layer's weights besides its experts; the output layer last
    experts: tuple[int, ...]  # of each layer's experts that are active
    head: int = 0  # for one guess
    cache_a_token: int = 0  # at 16 bits, of the layers that see the whole context
    window: int = 0  # at 16 bits, of those that see a sliding window, once it is full
    state: int = 0
    matrix: tuple[int, int, int]  # a typical one: ggml's number for its type, its columns and its rows


class ModelShape(Struct, frozen=True, kw_only=True):
    """The few facts about a model that the planner needs beyond its dry runs."""

    blocks: int
    trained_context: int
    vocab_size: int = 0
    experts: int = 0
    shared_table_bytes: int = 0  # of the embedding table, if that is the output matrix too
    sliding: bool = False
    recurrent: bool = False
    embedding: bool = False
    has_projector: bool = False
    has_draft: bool = False
    has_head: bool = False  # for multi-token prediction
    head_problem: str = ""  # why that cannot be used
    takes_rollback: bool = False  # the engine can keep copies of its recurrent state, to take guesses back
    reads: Reads | None = None
    min_ubatch: int = 1  # some projectors need a whole image in one ubatch

    @property
    def layers(self) -> int:
        """As llama.cpp counts them: the output layer is one more."""
        return self.blocks + 1

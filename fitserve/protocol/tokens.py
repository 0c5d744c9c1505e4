"""What prompts and answers are made of, in the front and in a worker."""

from array import array
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Literal, TypeAlias

from msgspec import Struct

# Token ids as array("i"): a list takes ten times the memory, which counts in a prompt of a million.
if TYPE_CHECKING:
    TokenIds: TypeAlias = array[int]
else:
    TokenIds = array


class Text(Struct, frozen=True, tag=True):
    text: str
    trusted: bool  # only the template's own text may yield control tokens


class Picture(Struct, frozen=True, tag=True):
    data: bytes  # an encoded image file


Part = Text | Picture
Task = Literal["text", "embedding", "rerank"]  # what a model can do


class Place(IntEnum):
    """A kind of place where a later prompt may part from this one."""

    OPENING = auto()  # after the system prompt and the tools
    TURN = auto()
    QUESTION = auto()  # after the user's last message, from where templates drop reasoning once another comes
    END = auto()  # after the last message
    FORK = auto()  # where two prompts were seen to part


class Mark(Struct, frozen=True, array_like=True):
    length: int  # of what comes before it
    place: Place


def visible_bytes(text: bytes) -> int:
    """A measure on which a text and its tokens agree, though tokenizers add and strip whitespace."""
    return len(text.translate(None, b" \t\n\v\f\r"))


class Prompt(Struct, frozen=True):
    ids: TokenIds  # a picture stands here as negative ids, one for each cache cell that it takes
    pictures: list[bytes] = []
    marks: list[Mark] = []  # in tokens
    is_chat: bool = False  # so a next turn is likely


class ReasoningBudget(Struct, frozen=True):
    tokens: int
    message: str  # written into reasoning that is cut short
    opener: str
    closer: str
    opened: bool = False  # by the prompt
    next_message: str = ""  # what follows the closer, where an answer is a series of messages


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The defaults are llama-server's. Random draws depend only on the seed and the position in the answer."""

    seed: int = 0  # any signed or unsigned 64-bit number
    temperature: float = 0.8
    top_k: int = 40  # 0 or less keeps all
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # the window of `repeat_penalty`, prompt included; -1 is everything
    presence_penalty: float = 0.0  # these two count the whole answer so far, as OpenAI's do
    frequency_penalty: float = 0.0
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logit_bias: dict[int, float] = {}
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report; None reports no logprobs at all
    grammar: str | None = None  # in llguidance's Lark dialect
    reasoning_budget: ReasoningBudget | None = None
    logprobs_after_sampling: bool = False  # of the candidates that the samplers left, and not of the model
    cache_prompt: bool = True
    cache_scope: str = ""  # prefixes are shared only within one
    lora: tuple[float, ...] | None = None  # a scale for each adapter; None is the configured ones

    @property
    def uses_other_samplers(self) -> bool:
        filters = self.typical_p < 1 or self.top_n_sigma > 0 or self.xtc_probability
        return bool(filters or self.dynatemp_range or self.dry_multiplier or self.mirostat)


class Alternative(Struct, frozen=True, array_like=True):
    id: int
    piece: bytes
    logprob: float


class Token(Struct, frozen=True, array_like=True):
    """A token that ends the answer is never sent."""

    id: int
    piece: bytes  # a control token comes as its own text, for parsers to see
    control: bool = False
    logprob: float | None = None
    alternatives: list[Alternative] = []
    mu: float | None = None  # mirostat's state after it, from which a replay goes on

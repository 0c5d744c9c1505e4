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


class Clip(Struct, frozen=True, tag=True):
    data: bytes  # an audio file, or once decoded one channel of 16-bit samples at the projector's rate
    is_decoded: bool = False


SAMPLE_BYTES = 2
WINDOW_SECONDS = 30  # the most audio that is encoded in one go, which is what the engine's dry run has

Media = Picture | Clip
Part = Text | Media
Task = Literal["text", "embedding", "rerank", "transcription"]  # what a model can do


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
    ids: TokenIds  # a picture or a clip stands here as negative ids, one for each cache cell that it takes
    media: list[Media] = []
    marks: list[Mark] = []  # in tokens
    is_chat: bool = False  # so a next turn is likely


class ReasoningBudget(Struct, frozen=True):
    tokens: int
    message: str  # written into reasoning that is cut short
    opener: str
    closer: str
    opened: bool = False  # by the prompt
    next_message: str = ""  # what follows the closer, where an answer is a series of messages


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

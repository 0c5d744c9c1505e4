"""What the generating routes have in common."""

from typing import Annotated

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.request_parts import Alternative, Token

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it

TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenCount = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
TopCount = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Divisor = Annotated[float, Meta(ge=0.01, le=10)]
Stop = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
# A text, some texts, one list of token ids, or several.
Inputs = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]


class ModelRequest(Struct, kw_only=True):
    model: Annotated[str | None, Meta(description="An id or alias. With one model, any value reaches it.")] = None


class GenerationRequest(ModelRequest, kw_only=True):
    stream: bool | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1, description="Random when absent or -1.")] | None = None
    temperature: Annotated[float, Meta(ge=0, le=10)] | None = None
    top_k: Annotated[TokenCount, Meta(description="0 or -1 keeps every token.")] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: Divisor | None = None
    repetition_penalty: Annotated[Divisor, Meta(description="Another name for repeat_penalty.")] | None = None
    repeat_last_n: Annotated[TokenCount, Meta(description="The window of repeat_penalty; -1 is all.")] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesRequest(GenerationRequest, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] | None = None
    stream_options: StreamOptions | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprob(token: Token) -> TokenLogprob:
    top = [TopLogprob(piece_text(other), finite_logprob(other), list(other.piece)) for other in token.alternatives]
    return TokenLogprob(piece_text(token), finite_logprob(token), list(token.piece), top)


def finite_logprob(token: Token | Alternative) -> float:
    return LEAST_LOGPROB if token.logprob is None else max(LEAST_LOGPROB, token.logprob)


def piece_text(token: Token | Alternative) -> str:
    """Part of a character is escaped, so that different tokens keep different names."""
    return token.piece.decode(errors="backslashreplace")

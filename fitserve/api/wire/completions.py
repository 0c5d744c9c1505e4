"""/v1/completions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.api.wire.common import ChoicesRequest, Inputs, TokenCount, TokenUsage, TopCount
from fitserve.api.wire.formats import ResponseFormat


class CompletionRequest(ChoicesRequest, kw_only=True):
    prompt: Annotated[Inputs, Meta(description="A text, texts, token ids, or lists of token ids.")]
    max_tokens: Annotated[TokenCount | None, Meta(description="With null or -1, until the context is full.")] = 16
    logprobs: Annotated[TopCount, Meta(description="How many alternatives to give for each token.")] | None = None
    echo: Annotated[bool | None, Meta(description="Begin with the prompt. Not together with logprobs.")] = None
    best_of: Annotated[int | None, Meta(description="Only 1, or the value of n.")] = None
    response_format: ResponseFormat | None = None


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class Completion(Struct, tag_field="object", tag="text_completion", omit_defaults=True):
    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: TokenUsage | None = None

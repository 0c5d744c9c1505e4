"""The JSON of Ollama's generating routes, and what all its routes share."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.dialects.common import TokenLogprob
from fitserve.api.dialects.openai.chat import ChatTool
from fitserve.api.errors import ApiError
from fitserve.api.params import Effort, GenerationParams, JsonObject, TokenCount, TokenId, TopCount

ModelName = Annotated[str, Meta(max_length=1024, description="An id or an alias, with or without `:latest`.")]
KeepAlive = Annotated[
    float | Annotated[str, Meta(max_length=100)] | None,
    Meta(description="How long the model stays loaded when idle: seconds, or as in 10m. Negative is for ever."),
]
Images = Annotated[list[str] | None, Meta(description="Each is a file in base64.")]


class OllamaError(Struct):
    error: str

    @classmethod
    def of(cls, error: ApiError) -> "OllamaError":
        return cls(str(error))


# Requests


class OllamaFunctionCall(Struct, omit_defaults=True):
    name: str
    arguments: JsonObject | str | None = None
    index: int | None = None


class OllamaToolCall(Struct):
    function: OllamaFunctionCall
    id: str | None = None


class OllamaMessage(Struct, omit_defaults=True):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: Images = None
    tool_calls: list[OllamaToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaParams(GenerationParams, kw_only=True):
    model: ModelName | None = None
    stream: bool | None = True
    options: Annotated[
        JsonObject | tuple[()] | None,
        Meta(description="The sampling fields, `seed`, `stop` and `num_predict`. Those for loading are ignored."),
    ] = None
    format: Annotated[Literal["", "json"] | JsonObject | None, Meta(description="`json`, or a JSON schema.")] = None
    think: bool | Effort | None = None
    keep_alive: KeepAlive = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    max_tokens: Annotated[TokenCount, Meta(description="Another name for options.num_predict.")] | None = None

    @property
    def schema(self) -> JsonObject | None:
        if isinstance(self.format, dict):
            return self.format
        return {"type": "object"} if self.format else None


class OllamaChatRequest(OllamaParams, kw_only=True):
    messages: Annotated[list[OllamaMessage] | None, Meta(description="Without any, the model is only loaded.")] = None
    tools: Annotated[list[ChatTool], Meta(max_length=limits.TOOLS)] | None = None


class OllamaGenerateRequest(OllamaParams, kw_only=True):
    prompt: Annotated[str | None, Meta(description="Without one, the model is only loaded.")] = None
    system: str | None = None
    images: Images = None
    suffix: Annotated[str | None, Meta(description="What follows the answer, for a code model.")] = None
    raw: Annotated[bool | None, Meta(description="Use no chat template, and take control tokens as such.")] = None
    template: Annotated[str | None, Meta(description="Only `{{ .Prompt }}`, which means raw.")] = None
    context: Annotated[list[TokenId] | None, Meta(description="That of the answer to go on from.")] = None


# Responses


class OllamaResponse(Struct, kw_only=True, omit_defaults=True):
    """A line of a stream, or a whole answer. Only the last line has the counts, and durations in nanoseconds."""

    model: str
    created_at: datetime
    message: Annotated[OllamaMessage | None, Meta(description="From /api/chat.")] = None
    response: Annotated[str | None, Meta(description="From /api/generate, like thinking and context.")] = None
    thinking: str | None = None
    logprobs: list[TokenLogprob] | None = None
    done: bool
    done_reason: Literal["stop", "length", "load", "unload"] | None = None
    context: list[int] | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


def nanoseconds(seconds: float) -> int:
    """At least 1, since clients divide by durations."""
    return max(1, round(seconds * 1e9))

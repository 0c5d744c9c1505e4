"""/v1/chat/completions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.wire.common import ChoicesRequest, TokenCount, TokenLogprob, TokenUsage, TopCount
from fitserve.api.wire.formats import JsonObject, Parameters, ToolName
from fitserve.api.wire.timings import PromptProgress, Timings
from fitserve.api.wire.unsupported import CONVERSATION, Unsupported

FinishReason = Literal["stop", "length", "tool_calls"]
UNSUPPORTED = CONVERSATION | {
    "prompt": Unsupported("Use `messages`, or /v1/completions."),
}


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class ImageUrl(Struct):
    url: Annotated[str, Meta(description="A base64 data: URL. The server fetches nothing.")]


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class FunctionCall(Struct):
    name: str
    arguments: str | JsonObject | None = None


class ChatToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart | RefusalPart] | None = None
    reasoning_content: str | None = None
    reasoning: Annotated[str | None, Meta(description="Another name for reasoning_content.")] = None
    refusal: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Parameters | None = None
    strict: bool | None = None


class ChatTool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class NamedChatTool(Struct, tag="function"):
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedChatTool]


class AllowedChatTools(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatRequest(ChoicesRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Annotated[TokenCount, Meta(description="By default, all that fit.")] | None = None
    max_tokens: Annotated[TokenCount, Meta(description="The older name of max_completion_tokens.")] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChatTool | AllowedChatTools | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: Annotated[bool | None, Meta(description="Open a turn for the assistant.")] = None
    continue_final_message: Annotated[bool | None, Meta(description="Write on from the last message.")] = None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class AnswerMessage(Struct, tag_field="role", tag="assistant", omit_defaults=True):
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None


class ChatChoice(Struct):
    index: int
    message: AnswerMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatCompletion(Struct, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: TokenUsage
    timings: Timings


class FunctionDelta(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ToolCallDelta(Struct, omit_defaults=True):
    index: int
    function: FunctionDelta
    id: str | None = None
    type: Literal["function"] | None = None


class MessageDelta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class ChunkChoice(Struct):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | None = None


class ChatCompletionChunk(Struct, tag_field="object", tag="chat.completion.chunk", omit_defaults=True):
    id: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: TokenUsage | None = None
    timings: Timings | None = None
    prompt_progress: PromptProgress | None = None

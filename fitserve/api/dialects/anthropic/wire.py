"""The JSON of /v1/messages."""

from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.dialects.common import Parameters, ToolName
from fitserve.api.dialects.unsupported import CONVERSATION, refused_in
from fitserve.api.errors import ApiError
from fitserve.api.http.body import Unsupported
from fitserve.api.params import Effort, GenerationParams, JsonObject, Stop, TokenCount, TypeName
from fitserve.protocol.errors import ContextExceededError

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


# The request


class Source(Struct):
    type: Annotated[TypeName, Meta(description="base64 for an image; text or content for a document.")]
    data: str | None = None
    url: Annotated[str | None, Meta(description="Only a data: URL. The server fetches nothing.")] = None
    content: str | list["InputBlock"] | None = None


# One struct and not a tagged union, because a history may hold blocks that only Anthropic's own tools make.
class InputBlock(Struct):
    type: TypeName
    text: str | None = None
    thinking: str | None = None
    source: Source | str | None = None
    title: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: str | list["InputBlock"] | JsonObject | None = None
    is_error: bool | None = None
    tool_name: str | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class MessagesTool(Struct):
    type: TypeName | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Parameters | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_server_tool(self) -> bool:
        """Whether only Anthropic can run it, as with web search."""
        return self.type not in (None, "custom", "function") and self.input_schema is None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(GenerationParams, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[InputBlock] | None = None
    max_tokens: Annotated[TokenCount, Meta(description="A ceiling. By default, all that fit.")] | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: Annotated[OutputFormat | None, Meta(description="The older name of output_config.format.")] = None

    @property
    def stop_strings(self) -> list[str]:
        sequences = [stop for stop in self.stop_sequences or () if stop]
        return (sequences + super().stop_strings)[: limits.STOPS]


_OWN_UNSUPPORTED = {
    "container": Unsupported("No code runs here."),
    "mcp_servers": Unsupported("Connect to them yourself, and offer their tools in `tools`."),
}
UNSUPPORTED = refused_in(MessagesRequest, CONVERSATION | _OWN_UNSUPPORTED)


# The response


class TextBlock(Struct, tag="text"):
    text: str = ""


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: JsonObject = {}


Block = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: Annotated[int, Meta(description="Those that were computed. The prompt is these and the cached.")]
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0


class AssistantMessage(Struct, tag="message"):
    id: str
    model: str
    usage: MessageUsage
    role: Literal["assistant"] = "assistant"
    content: list[Block] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class MessageEvent(Struct, omit_defaults=True, kw_only=True):
    """Which fields an event has depends on its type, as at Anthropic."""

    type: str
    message: AssistantMessage | None = None
    index: int | None = None
    content_block: Block | None = None
    delta: JsonObject | None = None
    usage: MessageUsage | None = None


class TokensCounted(Struct):
    input_tokens: int


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail

    @classmethod
    def of(cls, error: ApiError) -> Self:
        other_type = "invalid_request_error" if error.status < 500 else "api_error"
        message = str(error)
        if isinstance(cause := error.__cause__, ContextExceededError):
            # Claude Code compacts on these words, and by the difference. A full context leaves no room to answer.
            tokens = max(cause.tokens, cause.context + 1)
            message = f"prompt is too long: {tokens} tokens > {cause.context} maximum. {message}"
        return cls(MessagesErrorDetail(ERROR_TYPES.get(error.status, other_type), message))

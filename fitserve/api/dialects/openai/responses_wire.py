"""The JSON of /v1/responses."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from fitserve.api import limits
from fitserve.api.dialects.common import Parameters, TokenLogprob, ToolName
from fitserve.api.dialects.unsupported import CONVERSATION, refused_in
from fitserve.api.errors import ErrorDetail
from fitserve.api.generation import CompletionDetails
from fitserve.api.http.body import Unsupported
from fitserve.api.params import (
    GenerationParams,
    JsonObject,
    JsonObjectFormat,
    TextFormat,
    TokenCount,
    TopCount,
    TypeName,
)

ItemStatus = Literal["in_progress", "completed", "incomplete"]
LOGPROBS = "message.output_text.logprobs"
# The types of input items that are read, and what each must have.
REQUIRED_FIELDS = {
    "message": "`role` and `content`",
    "function_call": "`call_id` and `name`",
    "function_call_output": "`call_id` and `output`",
    "custom_tool_call": "`call_id` and `name`",
    "custom_tool_call_output": "`call_id` and `output`",
    "tool_search_call": "`call_id`",
    "tool_search_output": "`call_id` and `tools`",
}


# The request


class InputAudio(Struct):
    data: Annotated[str, Meta(description="An audio file in base64. Its content tells its format.")]


class InputPart(Struct):
    type: Literal[
        "input_text",
        "output_text",
        "reasoning_text",
        "summary_text",
        "text",
        "refusal",
        "input_image",
        "input_file",
        "input_audio",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[str | None, Meta(description="A base64 data: URL. The server fetches nothing.")] = None
    input_audio: InputAudio | None = None
    filename: str | None = None
    file_data: Annotated[str | None, Meta(description="A text file, in base64.")] = None


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


# These are single structs and not tagged unions, because `type` may be left out, or be one that only OpenAI knows.
class ResponseTool(Struct):
    type: Annotated[TypeName, Meta(description="function, custom, namespace or tool_search.")] = "function"
    name: ToolName | None = None
    description: str | None = None
    parameters: Parameters | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: Annotated[list["ResponseTool"], Meta(max_length=limits.TOOLS, description="Of a namespace.")] = []
    execution: Annotated[str | None, Meta(description="Of tool_search: only `client` is offered.")] = None
    defer_loading: bool | None = None


class InputItem(Struct):
    type: TypeName = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None
    output: str | list[InputPart] | JsonObject | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=limits.TOOLS)] | None = None
    execution: str | None = None


class ChosenTool(Struct, omit_defaults=True):
    type: Annotated[TypeName, Meta(description="That of a tool, or allowed_tools.")]
    name: ToolName | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["ChosenTool"] | None = None


ToolChoice = Literal["auto", "none", "required"] | ChosenTool


class SchemaFormat(Struct, tag="json_schema"):
    schema: JsonObject
    name: str = "answer"
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | JsonObjectFormat | SchemaFormat | None = None
    verbosity: Annotated[Literal["low", "medium", "high"], Meta(description="Passed to the chat template.")] | None = (
        None
    )


class ResponseRequest(GenerationParams, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[TokenCount, Meta(description="By default, all that fit.")] | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    include: Annotated[list[str] | None, Meta(description=f"{LOGPROBS} turns logprobs on.")] = None
    top_logprobs: TopCount | None = None
    metadata: Annotated[dict[str, str] | None, Meta(description="Echoed in the answer.")] = None


_STATELESS = Unsupported("Nothing is stored here: send the whole conversation as `input`.")
_OWN_UNSUPPORTED = {
    "background": Unsupported("Use `stream`.", (False,)),
    "context_management": Unsupported("Shorten `input` yourself."),
    "conversation": _STATELESS,
    "previous_response_id": _STATELESS,
    "prompt": _STATELESS,
    "max_tool_calls": Unsupported("Use `parallel_tool_calls`."),
    "truncation": Unsupported("Shorten `input` yourself.", ("disabled",)),
}
UNSUPPORTED = refused_in(ResponseRequest, CONVERSATION | _OWN_UNSUPPORTED)


# The response


class OutputText(Struct, tag="output_text"):
    text: str = ""
    logprobs: list[TokenLogprob] = []
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str = ""


class MessageItem(Struct, tag="message"):
    id: str
    content: list[OutputText] = []
    role: Literal["assistant"] = "assistant"
    status: ItemStatus = "in_progress"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    content: list[ReasoningText] = []
    summary: tuple[()] = ()
    status: ItemStatus = "in_progress"


class CallItem(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET
    arguments: str = ""
    status: ItemStatus = "in_progress"


class CustomCallItem(Struct, tag="custom_tool_call"):
    id: str
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET
    input: str = ""
    status: ItemStatus = "in_progress"


class SearchCallItem(Struct, tag="tool_search_call"):
    id: str
    call_id: str
    arguments: JsonObject = {}
    execution: Literal["client"] = "client"
    status: ItemStatus = "in_progress"


OutputItem = MessageItem | ReasoningItem | CallItem | CustomCallItem | SearchCallItem


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: CompletionDetails


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"]


class ResponseError(Struct):
    code: Literal["server_error", "invalid_prompt", "context_length_exceeded"]
    message: str


class Response(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: Annotated[list[JsonObject], Meta(description="Those that the model was offered.")]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    text: TextOptions
    metadata: dict[str, str]
    store: bool = False


class ResponseEvent(Struct, omit_defaults=True, kw_only=True):
    """Which fields an event has depends on its type, as at OpenAI."""

    type: str
    sequence_number: int
    response: Response | None = None
    output_index: int | None = None
    item: OutputItem | None = None
    item_id: str | None = None
    content_index: int | None = None
    part: OutputText | ReasoningText | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: list[TokenLogprob] | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    code: str | None = None
    message: str | None = None
    error: ErrorDetail | None = None


class InputTokens(Struct, tag_field="object", tag="response.input_tokens"):
    input_tokens: int

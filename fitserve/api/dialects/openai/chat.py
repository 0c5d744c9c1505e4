"""/v1/chat/completions: its JSON, its routes, and how it is converted to a conversation and back."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.dialects.common import (
    Parameters,
    TokenLogprob,
    ToolMode,
    ToolName,
    arguments_text,
    clip_from_text,
    content_of,
    keep_allowed_tools,
    picture_from_url,
    token_logprob,
    whole_calls,
)
from fitserve.api.dialects.openai.foreign_parts import (
    ForeignPart,
    ReadablePart,
    Thought,
    ToolResultPart,
    ToolUsePart,
    read_part,
)
from fitserve.api.dialects.openai.responses_wire import InputAudio, InputTokens
from fitserve.api.dialects.unsupported import CHANGES_THE_PROMPT, CONVERSATION, refused_in
from fitserve.api.errors import ApiError
from fitserve.api.generation import (
    Choice,
    Formatter,
    Generation,
    GenerationRequest,
    PromptProgress,
    Timings,
    TokenUsage,
    generate,
)
from fitserve.api.http.body import Unsupported
from fitserve.api.http.events import DONE, event
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import CompletionParams, JsonObject, TokenCount, TopCount, token_limit
from fitserve.api.prompts import count_prompt_tokens, render_chat
from fitserve.chat import (
    CallArguments,
    CallStart,
    Content,
    Conversation,
    Delta,
    Message,
    NamedTool,
    Reasoning,
    Tool,
    ToolCall,
)
from fitserve.protocol.tokens import Media, Token

FinishReason = Literal["stop", "length", "tool_calls"]


# The request


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class DataUrl(Struct):
    url: Annotated[str, Meta(description="A base64 data: URL. The server fetches nothing.")]


class ImagePart(Struct, tag="image_url"):
    image_url: DataUrl | str


class AudioPart(Struct, tag="input_audio"):
    input_audio: InputAudio


class AudioUrlPart(Struct, tag="audio_url"):
    """As vLLM takes audio."""

    audio_url: DataUrl


ContentPart = TextPart | ImagePart | AudioPart | AudioUrlPart | RefusalPart


class FunctionCall(Struct):
    name: str
    arguments: str | JsonObject | None = None


class ChatToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart | ForeignPart] | None = None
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


class ChatRequest(CompletionParams, kw_only=True):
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


UNSUPPORTED = refused_in(ChatRequest, CONVERSATION | {"prompt": Unsupported("Use `messages`, or /v1/completions.")})


# The response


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


# The routes


@model_route(
    "/v1/chat/completions",
    ChatRequest,
    ChatCompletion,
    events=ChatCompletionChunk,
    unsupported=UNSUPPORTED,
    also=["/chat/completions"],
)
async def create_chat_completion(body: ChatRequest, ctx: RequestContext) -> object:
    """Answer a conversation, through the model's chat template."""
    request = GenerationRequest(
        params=body,
        prepare_prompts=lambda model: render_chat(ctx, model, lambda: to_conversation(body)),
        logprobs=_top_logprobs(body),
        max_tokens=_max_tokens(body),
        n=body.n or 1,
        reports_progress=bool(body.return_progress),
    )
    return await generate(ctx, request, ChatFormatter(ctx, body, with_logprobs=request.logprobs is not None))


@model_route(
    "/v1/chat/completions/input_tokens",
    ChatRequest,
    InputTokens,
    unsupported=CHANGES_THE_PROMPT,
    also=["/chat/completions/input_tokens"],
)
async def count_chat_tokens(body: ChatRequest, ctx: RequestContext) -> InputTokens:
    """The length of the prompt that a chat request makes, whether or not it fits."""
    return InputTokens(await count_prompt_tokens(ctx, body.model, lambda: to_conversation(body)))


def _max_tokens(body: ChatRequest) -> int | None:
    for name in ("max_completion_tokens", "max_tokens", "n_predict"):
        if (count := getattr(body, name)) is not None:
            return token_limit(count, name)
    return None


def _top_logprobs(body: ChatRequest) -> int | None:
    if body.logprobs:
        return body.top_logprobs or 0
    if body.top_logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    return body.n_probs or None


# From the request to a conversation


def to_conversation(body: ChatRequest) -> Conversation:
    if body.continue_final_message and body.add_generation_prompt:
        message = "`continue_final_message` cannot go with `add_generation_prompt`. Set the second to false."
        raise ApiError(message, param="add_generation_prompt")
    messages = [message for sent in body.messages for message in _to_messages(sent)]
    tools, mode = _tools_and_mode(body)
    return Conversation(
        messages=messages,
        tools=tools,
        tool_choice=mode,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        schema=body.schema,
        strict_schema=body.has_strict_schema,
        gbnf=body.grammar,
        reasoning_effort=body.effort,
        template_kwargs=body.template_kwargs,
        continues=bool(body.continue_final_message),
        may_prefill=body.continue_final_message is None and body.add_generation_prompt is None,
        opens_a_turn=body.add_generation_prompt is not False,
    )


def _to_messages(message: ChatMessage) -> Iterator[Message]:
    """One message for each tool result among its parts, and then one for the rest."""
    parts: list[str | Media] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    has_results = False
    for part in message.content if isinstance(message.content, list) else ():
        match part:
            case Thought():
                thoughts.append(part.as_text())
            case ToolUsePart():
                calls.append(ToolCall(part.id, part.name, arguments_text(part.input)))
            case ToolResultPart():
                has_results = True
                yield Message("tool", part.as_content(), tool_call_id=part.tool_use_id)
            case _:
                parts.append(_to_part(part))
    if has_results and not parts and not calls:
        return

    content = parts if isinstance(message.content, list) else message.content
    yield Message(
        role=message.role,
        content=message.refusal if content is None else content,
        # A client that sends both has sent the same twice.
        reasoning=message.reasoning_content or message.reasoning or "\n".join(filter(None, thoughts)) or None,
        tool_calls=[_to_tool_call(call) for call in message.tool_calls or ()] or calls,
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _to_part(part: ContentPart | ReadablePart) -> str | Media:
    match part:
        case TextPart():
            return part.text
        case RefusalPart():
            return part.refusal
        case ImagePart(image):
            return picture_from_url(image if isinstance(image, str) else image.url)
        case AudioPart(InputAudio(text)) | AudioUrlPart(DataUrl(text)):
            return clip_from_text(text)
    return read_part(part)


def _to_tool_call(call: ChatToolCall) -> ToolCall:
    return ToolCall(call.id or "", call.function.name, arguments_text(call.function.arguments))


def to_tool(function: Function) -> Tool:
    return Tool(function.name, function.description or "", dict(function.parameters or {}), bool(function.strict))


def _tools_and_mode(body: ChatRequest) -> tuple[list[Tool], ToolMode]:
    tools = [to_tool(tool.function) for tool in body.tools or ()]
    match body.tool_choice:
        case NamedChatTool(function):
            return tools, NamedTool(function.name)
        case AllowedChatTools(allowed):
            return keep_allowed_tools(tools, {tool.function.name for tool in allowed.tools}), allowed.mode
        case mode:
            return tools, mode or "auto"


# From the answer to chunks or one completion


class ChatFormatter(Formatter):
    def __init__(self, ctx: RequestContext, body: ChatRequest, *, with_logprobs: bool) -> None:
        self._ctx = ctx
        self._body = body
        self._with_logprobs = with_logprobs
        self._id = f"chatcmpl-{ctx.id}"

    def on_start(self, generation: Generation) -> bytes:
        opening = MessageDelta(role="assistant", content="")
        return b"".join(event(self._chunk([ChunkChoice(choice.index, opening)])) for choice in generation.choices)

    def on_progress(self, choice: Choice, progress: PromptProgress) -> bytes:
        chunk = self._chunk([ChunkChoice(choice.index, MessageDelta())])
        chunk.prompt_progress = progress
        return event(chunk)

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        if not self._body.stream:
            choice.deltas += deltas
            if self._with_logprobs:
                choice.tokens += tokens
            return b""

        updates = [ChunkChoice(choice.index, _to_message_delta(delta)) for delta in deltas]
        if self._with_logprobs and tokens:
            updates = updates or [ChunkChoice(choice.index, MessageDelta())]
            updates[0].logprobs = _logprobs(tokens)
        if choice.finish:
            updates.append(ChunkChoice(choice.index, MessageDelta(), finish_reason=_finish_reason(choice)))
        chunks = [self._chunk([update]) for update in updates]
        if chunks and (choice.finish or self._body.timings_per_token):
            chunks[-1].timings = choice.timings()
        return b"".join(map(event, chunks))

    def on_end(self, generation: Generation) -> bytes:
        if not self._body.streams_usage:
            return DONE
        chunk = self._chunk([])
        chunk.usage = generation.usage()
        chunk.timings = generation.choices[0].timings()
        return event(chunk) + DONE

    def response(self, generation: Generation) -> ChatCompletion:
        return ChatCompletion(
            id=self._id,
            created=self._ctx.created,
            model=self._ctx.model_id,
            choices=[self._whole_choice(choice) for choice in generation.choices],
            usage=generation.usage(),
            timings=generation.choices[0].timings(),
        )

    def _chunk(self, choices: list[ChunkChoice]) -> ChatCompletionChunk:
        return ChatCompletionChunk(self._id, self._ctx.created, self._ctx.model_id, choices)

    def _whole_choice(self, choice: Choice) -> ChatChoice:
        content = content_of(choice.deltas)
        reasoning = "".join(delta.text for delta in choice.deltas if isinstance(delta, Reasoning))
        calls = [
            ChatToolCall(id=call.id, function=FunctionCall(call.name, call.arguments))
            for call in whole_calls(choice.deltas)
        ]
        message = AnswerMessage(None if calls and not content else content, reasoning or None, calls or None)
        logprobs = _logprobs(choice.tokens) if self._with_logprobs else None
        return ChatChoice(choice.index, message, logprobs, _finish_reason(choice))


def _to_message_delta(delta: Delta) -> MessageDelta:
    match delta:
        case Content():
            return MessageDelta(content=delta.text)
        case Reasoning():
            return MessageDelta(reasoning_content=delta.text)
        case CallStart():
            start = ToolCallDelta(delta.index, FunctionDelta("", delta.name), delta.id, "function")
            return MessageDelta(tool_calls=[start])
        case CallArguments():
            return MessageDelta(tool_calls=[ToolCallDelta(delta.index, FunctionDelta(delta.text))])


def _logprobs(tokens: list[Token]) -> ChatLogprobs:
    return ChatLogprobs([token_logprob(token) for token in tokens])


def _finish_reason(choice: Choice) -> FinishReason | None:
    """A call that the token limit cut off stays "length", so that no client runs it."""
    return "tool_calls" if choice.called_tools and choice.finish == "stop" else choice.finish

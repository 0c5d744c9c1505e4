"""/v1/messages: from content blocks to a conversation, and from the answer to content blocks."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fitserve.api.dialects.anthropic import wire
from fitserve.api.dialects.anthropic.wire import (
    Block,
    InputBlock,
    InputMessage,
    MessagesError,
    MessagesRequest,
    Source,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from fitserve.api.dialects.common import (
    ToolMode,
    describe_found_tools,
    log_server_tools,
    merge_assistant_turns,
    parse_arguments,
    picture_from_base64,
    picture_from_url,
)
from fitserve.api.errors import ApiError
from fitserve.api.generation import Choice, Formatter, Generation, GenerationRequest, generate
from fitserve.api.http.events import named_event
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import token_limit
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

# Claude Code's differs between sessions, and would keep any of the prompt from being reused.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
EFFORTS_ABOVE_HIGH = ("xhigh", "max")  # which chat templates do not know
# For each kind of block, the type of its deltas and the field that holds their text.
DELTA_FORMS = {
    TextBlock: ("text_delta", "text"),
    ThinkingBlock: ("thinking_delta", "thinking"),
    ToolUseBlock: ("input_json_delta", "partial_json"),
}


@model_route(
    "/v1/messages",
    MessagesRequest,
    wire.AssistantMessage,
    events=wire.MessageEvent,
    unsupported=wire.UNSUPPORTED,
    error=MessagesError,
)
async def create_message(body: MessagesRequest, ctx: RequestContext) -> object:
    """Answer a conversation, as Anthropic's Messages API does."""
    request = GenerationRequest(
        params=body,
        prepare_prompts=lambda model: render_chat(ctx, model, lambda: to_conversation(body)),
        max_tokens=token_limit(body.max_tokens, "max_tokens"),
    )
    log_server_tools(ctx, {tool.type for tool in body.tools or () if tool.type and tool.is_server_tool})
    return await generate(ctx, request, MessageFormatter(ctx, streaming=bool(body.stream)))


@model_route("/v1/messages/count_tokens", MessagesRequest, wire.TokensCounted, error=MessagesError)
async def count_tokens(body: MessagesRequest, ctx: RequestContext) -> wire.TokensCounted:
    """The length of the prompt that /v1/messages would make of this, whether or not it fits."""
    return wire.TokensCounted(await count_prompt_tokens(ctx, body.model, lambda: to_conversation(body)))


# From the request to a conversation


def to_conversation(body: MessagesRequest) -> Conversation:
    tools = ToolSet(body.tools or [])
    sent = [InputMessage("system", body.system or ""), *body.messages]
    messages = merge_assistant_turns(message for item in sent for message in _to_messages(item, tools))
    while messages and _is_empty_assistant_turn(messages[-1]):
        messages.pop()
    continues = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
    mode = _tool_mode(body)

    config = body.output_config or wire.OutputConfig()
    output_format = config.format or body.output_format
    if output_format and continues:
        raise ApiError("An output format cannot go with a last assistant turn. Leave one out.", param="messages")
    effort = config.effort or body.effort
    thinks = body.effort not in (None, "none")  # as at Anthropic, it is off unless something asks for it
    return Conversation(
        messages=messages,
        tools=tools.offered(mode),
        tool_choice=mode,
        parallel_tool_calls=not (body.tool_choice and body.tool_choice.disable_parallel_tool_use),
        schema=output_format.schema if output_format else None,
        reasoning_effort="high" if effort in EFFORTS_ABOVE_HIGH else effort,
        template_kwargs={"enable_thinking": thinks} | body.template_kwargs,
        continues=continues,
    )


class ToolSet:
    """The tools of one request. A deferred tool is described where a result refers to it, and then can be called."""

    def __init__(self, tools: Sequence[wire.MessagesTool]) -> None:
        client_tools = [tool for tool in tools if not tool.is_server_tool]
        if not all(tool.name for tool in client_tools):
            raise ApiError("A tool needs `name` and `input_schema`.", param="tools")
        # Without a search that the client runs, nothing could find a deferred tool.
        searches_on_server = any(tool.is_server_tool and "tool_search" in (tool.type or "") for tool in tools)
        can_defer = not searches_on_server and not all(tool.defer_loading for tool in client_tools)
        self._tools = [
            Tool(
                tool.name or "",
                tool.description or "",
                dict(tool.input_schema or {}),
                bool(tool.strict),
                listed=not (can_defer and tool.defer_loading),
            )
            for tool in client_tools
        ]
        self._deferred = {tool.name: tool for tool in self._tools if not tool.listed}
        self._found: set[str] = set()

    def refer_to(self, name: str) -> str:
        """The text of a `tool_reference`. The first one to a deferred tool describes it."""
        if name not in self._deferred or name in self._found:
            return f"You can call the tool {name}."
        self._found.add(name)
        return describe_found_tools([self._deferred[name]])

    def offered(self, mode: ToolMode) -> list[Tool]:
        offered = [tool for tool in self._tools if tool.listed or tool.name in self._found]
        if isinstance(mode, NamedTool) and mode.name in self._deferred and mode.name not in self._found:
            offered.append(replace(self._deferred[mode.name], listed=True))
        return offered


def _tool_mode(body: MessagesRequest) -> ToolMode:
    choice = body.tool_choice
    if not choice:
        return "auto"
    if choice.type == "any":
        return "required"
    if choice.type != "tool":
        return choice.type
    if not choice.name:
        raise ApiError("A `tool_choice` of the type `tool` needs `name`.", param="tool_choice")
    if any(tool.is_server_tool and tool.name == choice.name for tool in body.tools or ()):
        raise ApiError(f"Only Anthropic can run the tool {choice.name!r}. Choose another.", param="tool_choice")
    return NamedTool(choice.name)


def _is_empty_assistant_turn(message: Message) -> bool:
    return message.role == "assistant" and not message.content and not message.tool_calls


def _to_messages(message: InputMessage, tools: ToolSet) -> Iterator[Message]:
    """One message for each tool result in it, and then one for the rest."""
    parts: list[str | Media] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    results: list[Message] = []
    for block in _as_blocks(message.content):
        match block:
            case InputBlock(type="thinking"):
                thoughts.append(block.thinking or "")
            case InputBlock(type="tool_use", id=str(call_id), name=str(name)):
                calls.append(ToolCall(call_id, name, msgspec.json.encode(block.input or {}).decode()))
            case InputBlock(type="tool_result", tool_use_id=str(call_id)):
                results.append(Message("tool", _tool_result_parts(block, tools), tool_call_id=call_id))
            case _ if not _is_anthropics_own(block):
                parts += _to_parts(block, tools)
    yield from results
    if message.role == "system":
        parts = [BILLING_LINE.sub("", part) if isinstance(part, str) else part for part in parts]
    parts = [part for part in parts if part]
    if parts or calls or thoughts or (message.role == "user" and not results):
        yield Message(message.role, parts, "\n".join(thoughts) or None, calls)


def _as_blocks(content: object) -> list[InputBlock]:
    if isinstance(content, str):
        return [InputBlock("text", content)]
    return content if isinstance(content, list) else []


def _is_anthropics_own(block: InputBlock) -> bool:
    """Whether only Anthropic can read it, in a session that began there."""
    return block.type in ("redacted_thinking", "mcp_tool_listing", "fallback") or block.type.endswith(
        ("_tool_use", "_tool_result")
    )


def _tool_result_parts(result: InputBlock, tools: ToolSet) -> list[str | Media]:
    """A block that cannot be read becomes a note, since the agent would send it and be refused with every turn."""
    parts: list[str | Media] = ["Error:"] if result.is_error else []
    for block in _as_blocks(result.content):
        try:
            parts += _to_parts(block, tools)
        except ApiError as error:
            parts.append(f"[A part of the result is left out. {error}]")
    return parts


def _to_parts(block: InputBlock, tools: ToolSet) -> list[str | Media]:
    match block:
        case InputBlock(type="text", text=str(text)):
            return [text]
        case InputBlock(type="image", source=Source(type="base64", data=str(data))):
            return [picture_from_base64(data)]
        case InputBlock(type="image", source=Source(url=url)):
            return [picture_from_url(url or "")]
        case InputBlock(type="tool_reference", tool_name=str(name)):
            return [tools.refer_to(name)]
        case InputBlock(type="document", source=Source(type="text" | "content") as source):
            return _document_parts(block.title, source.content or source.data, tools)
        case InputBlock(type="search_result"):
            return _document_parts(block.title, block.content, tools)
        case InputBlock(type="compaction", content=str() | None as summary):
            return [summary or ""]
        case InputBlock(type="document"):
            raise ApiError("This server reads no PDFs and fetches no files. Send the text.", param="messages")
    raise ApiError(f"A `{block.type}` block is unknown or lacks its fields. See /docs.", param="messages")


def _document_parts(title: str | None, content: object, tools: ToolSet) -> list[str | Media]:
    parts: list[str | Media] = [title] if title else []
    for block in _as_blocks(content):
        parts += _to_parts(block, tools)
    return parts


# From the answer to content blocks


class MessageFormatter(Formatter):
    """Builds the message block by block, with an event for each step."""

    def __init__(self, ctx: RequestContext, *, streaming: bool) -> None:
        self._ctx = ctx
        self._streaming = streaming
        self._generation: Generation | None = None
        self._has_started = False
        self._blocks: list[Block] = []
        self._texts: list[list[str]] = []  # of each block, unless it is streamed

    def on_start(self, generation: Generation) -> bytes:
        """`message_start` waits for the first token if it can, to say how much of the prompt was reused."""
        self._generation = generation
        return b""

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        events = [self._start_message()]
        for delta in deltas:
            open_block = self._blocks[-1] if self._blocks else None
            match delta:
                case CallStart():
                    events.append(self._open_block(ToolUseBlock(delta.id, delta.name)))
                case CallArguments():
                    if isinstance(open_block, ToolUseBlock):
                        events.append(self._add_text(delta.text))
                case Content():
                    if not isinstance(open_block, TextBlock):
                        events.append(self._open_block(TextBlock()))
                    events.append(self._add_text(delta.text))
                case Reasoning():
                    if not isinstance(open_block, ThinkingBlock):
                        events.append(self._open_block(ThinkingBlock()))
                    events.append(self._add_text(delta.text))
        return b"".join(events)

    def on_end(self, generation: Generation) -> bytes:
        stop = {"stop_reason": _stop_reason(generation), "stop_sequence": generation.choices[0].stop_string}
        message_delta = self._event("message_delta", delta=stop, usage=self._usage())
        return self._close_block() + message_delta + self._event("message_stop")

    def response(self, generation: Generation) -> wire.AssistantMessage:
        for block, texts in zip(self._blocks, self._texts, strict=True):
            match block:
                case TextBlock():
                    block.text = "".join(texts)
                case ThinkingBlock():
                    block.thinking = "".join(texts)
                case ToolUseBlock():
                    block.input = parse_arguments("".join(texts))
        message = self._empty_message()
        message.content = self._blocks
        message.stop_reason = _stop_reason(generation)
        message.stop_sequence = generation.choices[0].stop_string
        return message

    def keep_alive(self) -> bytes:
        return self._start_message() + super().keep_alive() + self._event("ping")

    def error_event(self, error: ApiError) -> bytes:
        return named_event("error", MessagesError.of(error))

    def _empty_message(self) -> wire.AssistantMessage:
        return wire.AssistantMessage(f"msg_{self._ctx.id}", self._ctx.model_id, self._usage())

    def _start_message(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        return self._event("message_start", message=self._empty_message())

    def _open_block(self, block: Block) -> bytes:
        closing = self._close_block()
        self._blocks.append(block)
        self._texts.append([])
        return closing + self._event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _add_text(self, text: str) -> bytes:
        if not self._streaming:
            self._texts[-1].append(text)
            return b""
        delta_type, field = DELTA_FORMS[type(self._blocks[-1])]
        return self._event("content_block_delta", index=len(self._blocks) - 1, delta={"type": delta_type, field: text})

    def _close_block(self) -> bytes:
        return self._event("content_block_stop", index=len(self._blocks) - 1) if self._blocks else b""

    def _usage(self) -> wire.MessageUsage:
        if not self._generation:
            return wire.MessageUsage(0, 0, 0)
        usage = self._generation.usage()
        cached = usage.prompt_tokens_details.cached_tokens
        return wire.MessageUsage(usage.prompt_tokens - cached, usage.completion_tokens, cached)

    def _event(self, event_type: str, **fields: Any) -> bytes:
        return named_event(event_type, wire.MessageEvent(type=event_type, **fields)) if self._streaming else b""


def _stop_reason(generation: Generation) -> wire.StopReason:
    """A call that was cut off is no `tool_use`, so that no client runs it."""
    (choice,) = generation.choices
    if choice.finish == "length":
        return "model_context_window_exceeded" if generation.filled_context(choice) else "max_tokens"
    if choice.stop_string:
        return "stop_sequence"
    return "tool_use" if choice.called_tools else "end_turn"

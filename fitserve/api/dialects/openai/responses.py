"""/v1/responses, without stored state: from input items to a conversation, and from the answer to output items."""

import secrets
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from fitserve.api.dialects.common import (
    TokenLogprob,
    clip_from_text,
    describe_found_tools,
    log_server_tools,
    merge_assistant_turns,
    parse_arguments,
    picture_from_url,
    text_of_file,
    token_logprob,
)
from fitserve.api.dialects.openai import responses_wire as wire
from fitserve.api.dialects.openai.responses_tools import TOOL_SEARCH, ToolSet, flatten_tools, full_name
from fitserve.api.dialects.openai.responses_wire import (
    CallItem,
    CustomCallItem,
    InputItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ResponseRequest,
    SearchCallItem,
)
from fitserve.api.dialects.unsupported import CHANGES_THE_PROMPT
from fitserve.api.errors import ApiError
from fitserve.api.generation import Choice, Formatter, Generation, GenerationRequest, generate
from fitserve.api.http.events import named_event
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import JsonObject, TextFormat, schema_of, token_limit
from fitserve.api.prompts import count_prompt_tokens, render_chat
from fitserve.chat import (
    FREE_TEXT,
    CallArguments,
    CallStart,
    Content,
    Conversation,
    Delta,
    Message,
    Reasoning,
    ToolCall,
)
from fitserve.protocol.tokens import Media, Token


@model_route(
    "/v1/responses",
    ResponseRequest,
    wire.Response,
    events=wire.ResponseEvent,
    unsupported=wire.UNSUPPORTED,
    also=["/responses"],
)
async def create_response(body: ResponseRequest, ctx: RequestContext) -> object:
    """Answer a list of input items. Nothing is stored, so each request holds the whole conversation."""
    tools = await ctx.compute(lambda: ToolSet(body))
    request = GenerationRequest(
        params=body,
        prepare_prompts=lambda model: render_chat(ctx, model, lambda: to_conversation(body, tools)),
        max_tokens=token_limit(body.max_output_tokens, "max_output_tokens"),
        logprobs=_top_logprobs(body),
    )
    log_server_tools(ctx, tools.server_tool_types)
    return await generate(ctx, request, ResponseFormatter(ctx, body, request, tools))


@model_route(
    "/v1/responses/input_tokens",
    ResponseRequest,
    wire.InputTokens,
    unsupported=CHANGES_THE_PROMPT,
    also=["/responses/input_tokens"],
)
async def count_response_tokens(body: ResponseRequest, ctx: RequestContext) -> wire.InputTokens:
    """The length of the prompt that a request for a response makes, whether or not it fits."""
    return wire.InputTokens(await count_prompt_tokens(ctx, body.model, lambda: to_conversation(body, ToolSet(body))))


def _top_logprobs(body: ResponseRequest) -> int | None:
    if body.top_logprobs:
        return body.top_logprobs
    return 0 if wire.LOGPROBS in (body.include or ()) else None


# From the request to a conversation


def to_conversation(body: ResponseRequest, tools: ToolSet) -> Conversation:
    messages = [Message("system", body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        messages.append(Message("user", body.input))
    else:
        messages += merge_assistant_turns(_to_message(item) for item in body.input if not _is_server_tool_item(item))
    functions, mode = tools.tools_and_mode()

    text = body.text or wire.TextOptions()
    if isinstance(text.format, wire.SchemaFormat):
        schema: JsonObject | None = text.format.schema
        is_strict = bool(text.format.strict)
    else:
        schema = schema_of(text.format)
        is_strict = False
    verbosity = {"verbosity": text.verbosity} if text.verbosity else {}
    return Conversation(
        messages=messages,
        tools=functions,
        tool_choice=mode,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        schema=schema,
        strict_schema=is_strict,
        reasoning_effort=body.effort,
        template_kwargs=verbosity | body.template_kwargs,
    )


def _is_server_tool_item(item: InputItem) -> bool:
    """Whether it is a call or a result of a tool that only OpenAI runs, from a session that began there."""
    if item.type in wire.REQUIRED_FIELDS:
        return item.execution == "server"
    return item.type.endswith(("_call", "_call_output")) or item.type.startswith("mcp_")


def _to_message(item: InputItem) -> Message:
    match item:
        case InputItem(type="message", role=str(role), content=str() | list() as content):
            return Message(role, _to_content(content))
        case InputItem(type="reasoning"):
            parts = _to_content(item.content or item.summary or "")
            return Message("assistant", reasoning="".join(part for part in parts if isinstance(part, str)))
        case InputItem(type="function_call", call_id=str(call_id), name=str(name)):
            return _call_message(call_id, full_name(item.namespace, name), item.arguments)
        case InputItem(type="custom_tool_call", call_id=str(call_id), name=str(name)):
            return _call_message(call_id, full_name(item.namespace, name), {FREE_TEXT: item.input or ""})
        case InputItem(type="tool_search_call", call_id=str(call_id)):
            return _call_message(call_id, TOOL_SEARCH, item.arguments)
        case InputItem(
            type="function_call_output" | "custom_tool_call_output",
            call_id=str(call_id),
            output=str() | list() as output,
        ):
            return Message("tool", _result_content(output), tool_call_id=call_id)
        case InputItem(type="tool_search_output", call_id=str(call_id), tools=list(tools)):
            found = describe_found_tools([declared.function for declared in flatten_tools(tools)])
            return Message("tool", found or "No tool was found.", tool_call_id=call_id)
    if item.type in wire.REQUIRED_FIELDS:
        raise ApiError(f"A `{item.type}` item needs {wire.REQUIRED_FIELDS[item.type]}.", param="input")
    message = f"`input` has a `{item.type}` item. Nothing is stored here: send the messages and calls themselves."
    raise ApiError(message, param="input")


def _call_message(call_id: str, name: str, arguments: object) -> Message:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()
    return Message("assistant", tool_calls=[ToolCall(call_id, name, text)])


def _to_content(content: str | list[wire.InputPart]) -> str | list[str | Media]:
    return content if isinstance(content, str) else [_to_part(part) for part in content]


def _result_content(output: str | list[wire.InputPart]) -> str | list[str | Media]:
    """A part that cannot be read becomes a note, since the agent would send it and be refused with every turn."""
    if isinstance(output, str):
        return output
    parts: list[str | Media] = []
    for part in output:
        try:
            parts.append(_to_part(part))
        except ApiError as error:
            parts.append(f"[A part of the result is left out. {error}]")
    return parts


def _to_part(part: wire.InputPart) -> str | Media:
    if part.type == "input_image":
        return picture_from_url(part.image_url or "")
    if part.type == "input_audio":
        if not part.input_audio:
            raise ApiError("An `input_audio` part has no `input_audio`. Put the base64 in its `data`.", param="input")
        return clip_from_text(part.input_audio.data)
    if part.type == "input_file":
        return text_of_file(part.filename, part.file_data)
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise ApiError(f"A `{part.type}` part has no text.", param="input")
    return text


# From the answer to output items


class ResponseFormatter(Formatter):
    """Builds the response item by item, and emits an event for each step."""

    keeps_whole_answer = True  # the last event repeats all of it

    def __init__(self, ctx: RequestContext, body: ResponseRequest, request: GenerationRequest, tools: ToolSet) -> None:
        self._ctx = ctx
        self._tools = tools
        self._streaming = bool(body.stream)
        self._with_logprobs = request.logprobs is not None
        self._events: list[bytes] = []
        self._sequence_number = 0
        self._open_item: OutputItem | None = None
        self._open_texts: list[str] = []
        self._pending_logprobs: list[TokenLogprob] = []  # of tokens whose text is still held back
        numbers = body.sampling_numbers()
        self._response = wire.Response(
            id=f"resp_{ctx.id}",
            created_at=ctx.created,
            model="",  # known once the request has been routed
            instructions=body.instructions,
            max_output_tokens=request.max_tokens,
            temperature=numbers.get("temperature"),
            top_p=numbers.get("top_p"),
            tools=tools.echo(),
            tool_choice=body.tool_choice or "auto",
            parallel_tool_calls=body.parallel_tool_calls is not False,
            text=body.text or wire.TextOptions(TextFormat()),
            metadata=body.metadata or {},
        )

    def on_start(self, generation: Generation) -> bytes:
        self._response.temperature = generation.sampling.temperature
        self._response.top_p = generation.sampling.top_p
        self._emit_created()
        self._emit("response.in_progress", response=self._response)
        return self._take_events()

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        if self._with_logprobs:
            self._pending_logprobs += map(token_logprob, tokens)
        for delta in deltas:
            match delta:
                case Content(text):
                    self._add_content(text)
                case Reasoning(text):
                    if not isinstance(self._open_item, ReasoningItem):
                        self._open(ReasoningItem(_item_id("rs")))
                    self._add_text("response.reasoning_text.delta", text, content_index=0)
                case CallStart():
                    self._open(self._call_item(delta))
                case CallArguments(text=text) if isinstance(self._open_item, CallItem):
                    self._add_text("response.function_call_arguments.delta", text)
                case CallArguments(text=text) if isinstance(self._open_item, CustomCallItem | SearchCallItem):
                    self._open_texts.append(text)  # sent in one piece, once it can be parsed
        if deltas:
            self._pending_logprobs = []
        return self._take_events()

    def on_end(self, generation: Generation) -> bytes:
        if not self._response.output:
            self._open(MessageItem(_item_id("msg")))
        status: wire.ItemStatus = "completed"
        if generation.choices[0].finish == "length":
            status = "incomplete"
            self._response.incomplete_details = wire.IncompleteDetails("max_output_tokens")
        self._close(status)

        usage = generation.usage()
        self._response.status = status
        self._response.usage = wire.ResponseUsage(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            input_tokens_details=wire.InputDetails(usage.prompt_tokens_details.cached_tokens, cache_write_tokens=0),
            output_tokens_details=usage.completion_tokens_details,
        )
        self._emit(f"response.{status}", response=self._response)
        return self._take_events()

    def response(self, generation: Generation) -> wire.Response:
        return self._response

    def keep_alive(self) -> bytes:
        """A comment and an event, since only an event resets Codex's idle timer. It leaves out what could be large."""
        self._emit_created()
        if self._response.status == "in_progress":
            self._emit("response.in_progress", response=replace(self._response, instructions=None, tools=[], output=[]))
        return super().keep_alive() + self._take_events()

    def error_event(self, error: ApiError) -> bytes:
        """Two events: some clients watch for `response.failed`, and the openai package raises on an `error`."""
        detail = error.body.error
        self._emit_created()
        self._close("incomplete")
        self._response.status = "failed"
        if error.status >= 429:
            self._response.error = wire.ResponseError("server_error", detail.message)
        elif detail.code == "context_length_exceeded":
            self._response.error = wire.ResponseError("context_length_exceeded", detail.message)
        else:
            self._response.error = wire.ResponseError("invalid_prompt", detail.message)
        self._emit("response.failed", response=self._response)
        self._emit("error", code=detail.code, message=detail.message, error=detail)
        return self._take_events()

    def _call_item(self, start: CallStart) -> OutputItem:
        declared = self._tools.find(start.name)
        if not declared:
            return CallItem(_item_id("fc"), start.id, start.name)
        if declared.tool.type == TOOL_SEARCH:
            return SearchCallItem(_item_id("tsc"), start.id)
        name = declared.tool.name or ""
        if declared.tool.type == "custom":
            return CustomCallItem(_item_id("ctc"), start.id, name, declared.namespace or UNSET)
        return CallItem(_item_id("fc"), start.id, name, declared.namespace or UNSET)

    def _add_content(self, text: str) -> None:
        item = self._open_item
        if not isinstance(item, MessageItem):
            item = MessageItem(_item_id("msg"))
            self._open(item)
        item.content[0].logprobs += self._pending_logprobs
        self._add_text("response.output_text.delta", text, content_index=0, logprobs=self._pending_logprobs)
        self._pending_logprobs = []

    def _add_text(self, event_type: str, text: str, **fields: Any) -> None:
        self._open_texts.append(text)
        self._emit_in_item(event_type, delta=text, **fields)

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._emit("response.output_item.added", output_index=len(self._response.output), item=item)
        self._open_item = item
        self._response.output.append(item)
        if isinstance(item, MessageItem):
            item.content.append(wire.OutputText())
        elif isinstance(item, ReasoningItem):
            item.content.append(wire.ReasoningText())
        else:
            return
        self._emit_in_item("response.content_part.added", content_index=0, part=item.content[0])

    def _close(self, status: wire.ItemStatus) -> None:
        item = self._open_item
        if item is None:
            return
        item.status = status
        text = "".join(self._open_texts)
        match item:
            case CallItem():
                item.arguments = text
                self._emit_in_item("response.function_call_arguments.done", name=item.name, arguments=text)
            case CustomCallItem():
                free_text = parse_arguments(text).get(FREE_TEXT)
                item.input = free_text if isinstance(free_text, str) else text
                self._emit_in_item("response.custom_tool_call_input.delta", delta=item.input)
                self._emit_in_item("response.custom_tool_call_input.done", input=item.input)
            case SearchCallItem():
                item.arguments = parse_arguments(text)
            case MessageItem(content=[output]):
                output.text = text
                self._emit_in_item("response.output_text.done", content_index=0, text=text, logprobs=output.logprobs)
                self._emit_in_item("response.content_part.done", content_index=0, part=output)
            case ReasoningItem(content=[reasoning]):
                reasoning.text = text
                self._emit_in_item("response.reasoning_text.done", content_index=0, text=text)
                self._emit_in_item("response.content_part.done", content_index=0, part=reasoning)
        self._emit("response.output_item.done", output_index=len(self._response.output) - 1, item=item)
        self._open_item = None
        self._open_texts = []

    def _emit_created(self) -> None:
        """Emit the first event, unless a keep-alive already has."""
        self._response.model = self._ctx.model_id
        if self._sequence_number == 0:
            self._emit("response.created", response=self._response)

    def _emit_in_item(self, event_type: str, **fields: Any) -> None:
        output = self._response.output
        self._emit(event_type, item_id=output[-1].id, output_index=len(output) - 1, **fields)

    def _emit(self, event_type: str, **fields: Any) -> None:
        """Encode an event at once, because the items in it change afterwards."""
        if self._streaming:
            data = wire.ResponseEvent(type=event_type, sequence_number=self._sequence_number, **fields)
            self._events.append(named_event(event_type, data))
            self._sequence_number += 1

    def _take_events(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events


def _item_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"

"""Reads the input items of /v1/responses."""

import msgspec

from fitserve.api.conversation.history import as_turns
from fitserve.api.conversation.pictures import picture_from_url
from fitserve.api.conversation.tools import described
from fitserve.api.dialects.responses import wire
from fitserve.api.dialects.responses.tools import SEARCH, Toolbox, declared, full_name
from fitserve.api.dialects.responses.wire import InputItem
from fitserve.api.errors import ApiError
from fitserve.api.wire.formats import schema_of
from fitserve.chat import FREE_TEXT, Conversation, Message, ToolCall
from fitserve.protocol.tokens import Picture


def from_responses(request: wire.ResponseRequest, toolbox: Toolbox) -> Conversation:
    messages = [Message("system", request.instructions)] if request.instructions else []
    if isinstance(request.input, str):
        messages.append(Message("user", request.input))
    else:
        messages += as_turns(_to_message(item) for item in request.input if not _is_providers(item))
    tools, mode = toolbox.offered()
    text = request.text or wire.TextOptions()
    return Conversation(
        messages=messages,
        tools=tools,
        tool_choice=mode,
        parallel_tool_calls=request.parallel_tool_calls is not False,
        schema=text.format.schema if isinstance(text.format, wire.SchemaFormat) else schema_of(text.format),
        strict_schema=isinstance(text.format, wire.SchemaFormat) and bool(text.format.strict),
        reasoning_effort=request.effort,
        template_kwargs=({"verbosity": text.verbosity} if text.verbosity else {}) | request.template_variables,
    )


def _is_providers(item: InputItem) -> bool:
    """Whether it is the trace of a tool that is left out, in a session that began with another server."""
    if item.type in wire.NEEDED_FIELDS:
        return item.execution == "server"
    return item.type.endswith(("_call", "_call_output")) or item.type.startswith("mcp_")


def _to_message(item: InputItem) -> Message:
    match item:
        case InputItem(type="message", role=str(role), content=str() | list() as content):
            return Message(role, _content(content))
        case InputItem(type="reasoning"):
            parts = _content(item.content or item.summary or "")
            return Message("assistant", reasoning="".join(part for part in parts if isinstance(part, str)))
        case InputItem(type="function_call", call_id=str(call_id), name=str(name)):
            return _call(call_id, full_name(item.namespace, name), item.arguments)
        case InputItem(type="custom_tool_call", call_id=str(call_id), name=str(name)):
            return _call(call_id, full_name(item.namespace, name), {FREE_TEXT: item.input or ""})
        case InputItem(type="tool_search_call", call_id=str(call_id)):
            return _call(call_id, SEARCH, item.arguments)
        case InputItem(
            type="function_call_output" | "custom_tool_call_output",
            call_id=str(call_id),
            output=str() | list() as output,
        ):
            return Message("tool", _content(output), tool_call_id=call_id)
        case InputItem(type="tool_search_output", call_id=str(call_id), tools=list(tools)):
            found = described([each.function for each in declared(tools)])
            return Message("tool", found or "No tool was found.", tool_call_id=call_id)
    if item.type not in wire.NEEDED_FIELDS:
        message = f"`input` has a `{item.type}` item. Nothing is stored here: send the messages and calls themselves."
        raise ApiError(message, param="input")
    raise ApiError(f"A `{item.type}` item needs {wire.NEEDED_FIELDS[item.type]}.", param="input")


def _call(call_id: str, name: str, arguments: object) -> Message:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()
    return Message("assistant", tool_calls=[ToolCall(call_id, name, text)])


def _content(content: str | list[wire.InputPart]) -> str | list[str | Picture]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: wire.InputPart) -> str | Picture:
    if part.type == "input_image":
        return picture_from_url(part.image_url or "")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise ApiError(f"A `{part.type}` part has no text.", param="input")
    return text

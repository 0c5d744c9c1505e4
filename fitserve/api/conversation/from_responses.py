"""Reads the input items and tools of /v1/responses."""

from msgspec.structs import replace

from fitserve.api.conversation.pictures import picture_from_url
from fitserve.api.conversation.tools import Mode, offered_tools
from fitserve.api.errors import ApiError
from fitserve.api.wire import responses as wire
from fitserve.api.wire.chat import schema_of
from fitserve.chat import Conversation, Message, NamedTool, ToolCall
from fitserve.request_parts import Picture


def from_responses(request: wire.ResponseRequest) -> Conversation:
    messages = [Message("system", request.instructions)] if request.instructions else []
    if isinstance(request.input, str):
        messages.append(Message("user", request.input))
    else:
        for item in request.input:
            _append(messages, _to_message(item))
    mode, allowed = _tool_choice(request)
    text_format = request.text.format if request.text else None
    return Conversation(
        messages=messages,
        tools=offered_tools(list(request.tools or ()), allowed),
        tool_choice=mode,
        parallel_tool_calls=request.parallel_tool_calls is not False,
        schema=text_format.schema if isinstance(text_format, wire.SchemaFormat) else schema_of(text_format),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        template_kwargs=request.chat_template_kwargs or {},
    )


def _to_message(item: wire.InputItem) -> Message:
    match item:
        case wire.InputItem(type="message", role=str(role), content=str() | list() as content):
            return Message(role, _content(content))
        case wire.InputItem(type="reasoning"):
            parts = _content(item.content or item.summary or "")
            return Message("assistant", reasoning="".join(part for part in parts if isinstance(part, str)))
        case wire.InputItem(type="function_call", call_id=str(call_id), name=str(name)):
            return Message("assistant", tool_calls=[ToolCall(call_id, name, item.arguments or "{}")])
        case wire.InputItem(type="function_call_output", call_id=str(call_id), output=str() | list() as output):
            return Message("tool", _content(output), tool_call_id=call_id)
    raise ApiError(f"A `{item.type}` item needs {wire.NEEDED_FIELDS[item.type]}.", param="input")


def _append(messages: list[Message], new: Message) -> None:
    """Reasoning, text and calls are separate items here, but one turn to a chat template."""
    last = messages[-1] if messages else None
    if last is None or not last.role == new.role == "assistant" or new.reasoning or (last.content and new.content):
        messages.append(new)
    else:
        messages[-1] = replace(last, content=last.content or new.content, tool_calls=last.tool_calls + new.tool_calls)


def _content(content: str | list[wire.InputPart]) -> str | list[str | Picture]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: wire.InputPart) -> str | Picture:
    if part.type == "input_image":
        return picture_from_url(part.image_url or "")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise ApiError(f"A `{part.type}` part has no text.", param="input")
    return text


def _tool_choice(request: wire.ResponseRequest) -> tuple[Mode, list[str] | None]:
    match request.tool_choice:
        case wire.NamedFunction(name):
            return NamedTool(name), None
        case wire.AllowedFunctions(mode, tools):
            return mode, [tool.name for tool in tools]
        case other:
            return other or "auto", None

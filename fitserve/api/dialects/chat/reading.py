"""Reads a chat completion's messages and tools."""

import msgspec

from fitserve.api.conversation.pictures import picture_from_url
from fitserve.api.conversation.tools import Mode, allowed_tools
from fitserve.api.dialects.chat import wire
from fitserve.api.wire.formats import schema_of
from fitserve.chat import Conversation, Message, NamedTool, Tool, ToolCall
from fitserve.request_parts import Picture


def from_chat(request: wire.ChatRequest) -> Conversation:
    mode, allowed = _tool_choice(request)
    return Conversation(
        messages=list(map(_message, request.messages)),
        tools=allowed_tools([_tool(tool.function) for tool in request.tools or ()], allowed),
        tool_choice=mode,
        parallel_tool_calls=request.parallel_tool_calls is not False,
        schema=schema_of(request.response_format),
        reasoning_effort=request.reasoning_effort,
        template_kwargs=request.chat_template_kwargs or {},
    )


def _tool(function: wire.Function) -> Tool:
    return Tool(function.name, function.description or "", function.parameters or {}, bool(function.strict))


def _message(message: wire.ChatMessage) -> Message:
    content = list(map(_part, message.content)) if isinstance(message.content, list) else message.content
    return Message(
        role=message.role,
        content=message.refusal if content is None else content,
        reasoning=message.reasoning_content or message.reasoning,
        tool_calls=list(map(_call, message.tool_calls or ())),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _part(part: wire.TextPart | wire.ImagePart | wire.RefusalPart) -> str | Picture:
    match part:
        case wire.TextPart():
            return part.text
        case wire.RefusalPart():
            return part.refusal
        case wire.ImagePart(image):
            return picture_from_url(image if isinstance(image, str) else image.url)


def _call(call: wire.ChatToolCall) -> ToolCall:
    arguments = call.function.arguments or "{}"
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return ToolCall(call.id or "", call.function.name, text)


def _tool_choice(request: wire.ChatRequest) -> tuple[Mode, list[str] | None]:
    match request.tool_choice:
        case wire.NamedChatTool(function):
            return NamedTool(function.name), None
        case wire.AllowedChatTools(allowed):
            return allowed.mode, [tool.function.name for tool in allowed.tools]
        case mode:
            return mode or "auto", None

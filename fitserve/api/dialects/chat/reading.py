"""Reads a chat completion's messages and tools."""

import msgspec

from fitserve.api.conversation.pictures import picture_from_url
from fitserve.api.conversation.tools import Mode, allowed_tools
from fitserve.api.dialects.chat import wire
from fitserve.api.errors import ApiError
from fitserve.api.wire.formats import is_strict
from fitserve.chat import Conversation, Message, NamedTool, Tool, ToolCall
from fitserve.protocol.tokens import Picture


def from_chat(request: wire.ChatRequest) -> Conversation:
    if request.continue_final_message and request.add_generation_prompt:
        message = "`continue_final_message` cannot go with `add_generation_prompt`. Set the second to false."
        raise ApiError(message, param="add_generation_prompt")
    mode, allowed = _tool_choice(request)
    return Conversation(
        messages=list(map(_message, request.messages)),
        tools=allowed_tools([_tool(tool.function) for tool in request.tools or ()], allowed),
        tool_choice=mode,
        parallel_tool_calls=request.parallel_tool_calls is not False,
        schema=request.schema,
        strict_schema=is_strict(request.response_format),
        gbnf=request.grammar,
        reasoning_effort=request.effort,
        template_kwargs=request.template_variables,
        continues=bool(request.continue_final_message),
        may_prefill=request.continue_final_message is None and request.add_generation_prompt is None,
        opens_a_turn=request.add_generation_prompt is not False,
    )


def _tool(function: wire.Function) -> Tool:
    return Tool(function.name, function.description or "", dict(function.parameters or {}), bool(function.strict))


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

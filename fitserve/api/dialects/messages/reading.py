"""Reads the blocks and tools of /v1/messages."""

import re
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from fitserve.api.conversation.history import as_turns
from fitserve.api.conversation.pictures import picture_from_base64, picture_from_url
from fitserve.api.conversation.tools import Mode, described
from fitserve.api.dialects.messages.wire import InputBlock, InputMessage, MessagesRequest, MessagesTool, Source
from fitserve.api.errors import ApiError
from fitserve.chat import Conversation, Message, NamedTool, Tool, ToolCall
from fitserve.protocol.tokens import Picture

# Claude Code's differs between sessions, and would keep any of the prompt from being reused.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
HIGHEST_EFFORTS = ("xhigh", "max")  # which chat templates do not know


def from_messages(request: MessagesRequest) -> Conversation:
    tools = _Tools(request.tools or [])
    system = InputMessage("system", request.system or "")
    messages = as_turns(each for message in (system, *request.messages) for each in _messages(message, tools))
    while messages and messages[-1].role == "assistant" and not (messages[-1].content or messages[-1].tool_calls):
        messages.pop()
    continues = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
    config, choice, mode = request.output_config, request.tool_choice, _mode(request)
    output = (config and config.format) or request.output_format
    if output and continues:
        raise ApiError("An output format cannot go with a last assistant turn. Leave one out.", param="messages")
    effort = (config and config.effort) or request.effort
    thinks = request.effort not in (None, "none")  # as at Anthropic, it is off unless something asks for it
    return Conversation(
        messages=messages,
        tools=tools.offered(mode),
        tool_choice=mode,
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        schema=output.schema if output else None,
        reasoning_effort="high" if effort in HIGHEST_EFFORTS else effort,
        template_kwargs={"enable_thinking": thinks} | request.template_variables,
        continues=continues,
    )


class _Tools:
    """As at Anthropic, a deferred tool is described where a result refers to it, and only then can be called."""

    def __init__(self, tools: Sequence[MessagesTool]) -> None:
        ours = [tool for tool in tools if not tool.is_providers]
        if not all(tool.name for tool in ours):
            raise ApiError("A tool needs `name` and `input_schema`.", param="tools")
        can_search = not any(tool.is_providers and "tool_search" in (tool.type or "") for tool in tools)
        can_search &= not all(tool.defer_loading for tool in ours)
        self._tools = [
            Tool(
                tool.name or "",
                tool.description or "",
                dict(tool.input_schema or {}),
                bool(tool.strict),
                listed=not (can_search and tool.defer_loading),
            )
            for tool in ours
        ]
        self._deferred = {tool.name: tool for tool in self._tools if not tool.listed}
        self._found: set[str] = set()

    def refer_to(self, name: str) -> str:
        if name not in self._deferred or name in self._found:
            return f"You can call the tool {name}."
        self._found.add(name)
        return described([self._deferred[name]])

    def offered(self, mode: Mode) -> list[Tool]:
        known = [tool for tool in self._tools if tool.listed or tool.name in self._found]
        if isinstance(mode, NamedTool) and mode.name in self._deferred.keys() - self._found:
            known.append(replace(self._deferred[mode.name], listed=True))
        return known


def _mode(request: MessagesRequest) -> Mode:
    if not (choice := request.tool_choice):
        return "auto"
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if not choice.name:
        raise ApiError("A `tool_choice` of the type `tool` needs `name`.", param="tool_choice")
    if any(tool.is_providers and tool.name == choice.name for tool in request.tools or ()):
        raise ApiError(f"Only Anthropic can run the tool {choice.name!r}. Choose another.", param="tool_choice")
    return NamedTool(choice.name)


def _messages(message: InputMessage, tools: _Tools) -> Iterator[Message]:
    parts: list[str | Picture] = []
    thoughts, calls, results = [], [], []
    for block in _blocks(message.content):
        match block:
            case InputBlock(type="thinking"):
                thoughts.append(block.thinking or "")
            case InputBlock(type="tool_use", id=str(call_id), name=str(name)):
                calls.append(ToolCall(call_id, name, msgspec.json.encode(block.input or {}).decode()))
            case InputBlock(type="tool_result", tool_use_id=str(call_id)):
                results.append(Message("tool", _result(block, tools), tool_call_id=call_id))
            case _ if not _is_providers(block):
                parts += _parts(block, tools)
    yield from results
    if message.role == "system":
        parts = [BILLING_LINE.sub("", part) if isinstance(part, str) else part for part in parts]
    parts = [part for part in parts if part]
    if parts or calls or thoughts or (message.role == "user" and not results):
        yield Message(message.role, parts, "\n".join(thoughts) or None, calls)


def _blocks(content: object) -> list[InputBlock]:
    return [InputBlock("text", content)] if isinstance(content, str) else content if isinstance(content, list) else []


def _is_providers(block: InputBlock) -> bool:
    """Whether it is of use only to Anthropic, in a session that began there."""
    return block.type == "redacted_thinking" or block.type.endswith(("_tool_use", "_tool_result"))


def _result(result: InputBlock, tools: _Tools) -> list[str | Picture]:
    """A block that cannot be read becomes a note: the agent would send it with every turn, and be refused each time."""
    parts: list[str | Picture] = ["Error:"] if result.is_error else []
    for block in _blocks(result.content):
        try:
            parts += _parts(block, tools)
        except ApiError as error:
            parts.append(f"[A part of the result is left out. {error}]")
    return parts


def _parts(block: InputBlock, tools: _Tools) -> list[str | Picture]:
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
            inside = _blocks(source.content or source.data)
        case InputBlock(type="search_result"):
            inside = _blocks(block.content)
        case InputBlock(type="document"):
            raise ApiError("This server reads no PDFs and fetches no files. Send the text.", param="messages")
        case _:
            raise ApiError(f"A `{block.type}` block is unknown or lacks its fields. See /docs.", param="messages")
    return [*filter(None, [block.title]), *(part for each in inside for part in _parts(each, tools))]

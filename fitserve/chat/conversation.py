"""A conversation in the form that every API is read into, and the deltas that an answer streams as."""

from typing import Any, Literal

from msgspec import Struct

from fitserve.protocol.tokens import Media

Schema = dict[str, Any]

FREE_TEXT = "input"  # the one parameter of a tool that takes text instead of JSON


class ChatError(Exception):
    """The request or the model's template is at fault."""


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text


class Message(Struct, frozen=True):
    role: str
    content: str | list[str | Media] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    name: str | None = None


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: Schema = {}
    strict: bool = False  # hold calls to the parameters even when the model is free not to call
    lark: str | None = None  # the grammar of its `FREE_TEXT`
    listed: bool = True  # False if a message has described it, so that the start of the prompt can stay as it was


class NamedTool(Struct, frozen=True):
    name: str


class Conversation(Struct, frozen=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    schema: Schema | None = None  # of the response
    strict_schema: bool = False  # refuse it, if a part of it cannot be enforced
    gbnf: str | None = None
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = {}
    continues: bool = False  # the last message is the start of the answer
    may_prefill: bool = True  # whether the configuration may turn `continues` on
    is_a_chat: bool = True  # so a preset's system prompt and opening turns apply
    opens_a_turn: bool = True  # the template's `add_generation_prompt`


class Content(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    index: int
    text: str


Delta = Content | Reasoning | CallStart | CallArguments

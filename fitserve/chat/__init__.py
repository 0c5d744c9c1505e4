"""Messages to a prompt, and the model's text back to content, reasoning and tool calls."""

from fitserve.chat.conversation import (
    FREE_TEXT,
    CallArguments,
    CallStart,
    ChatError,
    Content,
    Conversation,
    Delta,
    Message,
    NamedTool,
    Reasoning,
    Tool,
    ToolCall,
)
from fitserve.chat.enforcing import answer_grammar
from fitserve.chat.lark import lark_for_regex
from fitserve.chat.reply import ReplyParser
from fitserve.chat.template import ChatTemplate, ReplyFormat, Turn
from fitserve.chat.text_stream import TextStream, stops_with_control

__all__ = [
    "FREE_TEXT",
    "CallArguments",
    "CallStart",
    "ChatError",
    "ChatTemplate",
    "Content",
    "Conversation",
    "Delta",
    "Message",
    "NamedTool",
    "Reasoning",
    "ReplyFormat",
    "ReplyParser",
    "TextStream",
    "Tool",
    "ToolCall",
    "Turn",
    "answer_grammar",
    "lark_for_regex",
    "stops_with_control",
]

"""Messages to a prompt, and the model's text back to content, reasoning and tool calls.

Start at `template.py`. A folder imports only those after it: `render/`, `formats/`, `schema/`, `parse/`.
"""

from fitserve.chat.constraints import answer_grammar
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
from fitserve.chat.parse.reply import ReplyParser
from fitserve.chat.parse.text_stream import TextStream, stops_with_control
from fitserve.chat.schema.tool_grammar import lark_for_regex
from fitserve.chat.template import ChatTemplate, ReplyFormat, Turn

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

"""From a conversation to a prompt, a grammar and a parser for the answer."""

from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from fitserve.chat.conversation import ChatError, Conversation, NamedTool, Schema, Tool
from fitserve.chat.dialect import Dialect, learn_dialect
from fitserve.chat.enforcing import Enforcing
from fitserve.chat.formats.base import Format
from fitserve.chat.grammar import Grammar
from fitserve.chat.markers import Markers
from fitserve.chat.prompt import RenderedPrompt
from fitserve.chat.reader import NAME
from fitserve.chat.render.named_templates import FORMATS
from fitserve.chat.reply import Reply, ReplyParser
from fitserve.chat.schemas import call_schema
from fitserve.chat.thinking import Thinking, thinking_of
from fitserve.chat.tidying import as_one_object
from fitserve.chat.traced import own
from fitserve.protocol.messages import ModelInfo, TemplateFacts
from fitserve.protocol.tokens import Mark, Part, ReasoningBudget, Text

NO_TEMPLATE = (
    "This model's file has no chat template, and nothing shows which format it knows. Use /v1/completions, "
    f"or serve it with --chat-template-file FILE, or with --chat-template and one of {', '.join(FORMATS)}."
)


class ReplyFormat(Struct, frozen=True):
    """How to read the answers to one turn."""

    format: Format
    thinking: Thinking
    tools: Mapping[str, Schema]

    def parser(self) -> ReplyParser:
        """A fresh one for each choice."""
        reply = Reply(self.tools)
        return ReplyParser(reply, self.format.read_answer(reply, self.thinking))

    def budget(self, tokens: int, message: str) -> ReasoningBudget:
        return self.format.reasoning_budget(self.thinking, tokens, message)


class Turn(Struct, frozen=True):
    parts: list[Part]
    grammar: str | None  # in llguidance's Lark dialect
    reply: ReplyFormat
    marks: list[Mark]  # in visible bytes of the text; only for a model that needs checkpoints
    relaxed: Collection[str] = ()  # the keywords of schemas that the grammar does not enforce


class ChatTemplate:
    """A model's way of chatting. It never changes once made."""

    def __init__(self, info: ModelInfo) -> None:
        source = info.chat_template or info.tool_template or ""
        self._needs_marks = info.shape.sliding or info.shape.recurrent
        self._token_ids = info.control_tokens
        self._control_tokens = Markers(info.control_tokens)
        self._thinking = thinking_of(source, info.control_tokens)
        self._for_chat = _learn(source, info) if source else NO_TEMPLATE
        self._for_tools = _learn(info.tool_template, info) if info.tool_template else self._for_chat

    def facts(self) -> TemplateFacts | None:
        """None if the model cannot chat."""
        if isinstance(self._for_chat, str) or isinstance(self._for_tools, str):
            return None
        answers = self._for_tools.format
        several_calls = answers.parallel and self._for_tools.several_calls
        return TemplateFacts(tool_format=answers.name, parallel_calls=several_calls)

    def prepare(self, conversation: Conversation) -> Turn:
        try:
            return self._prepare(conversation)
        except RecursionError:
            raise ChatError("A schema or a tool call's arguments are nested too deeply. Flatten them.") from None

    def _prepare(self, conversation: Conversation) -> Turn:
        tools = _offered_tools(conversation)
        dialect = self._for_tools if tools else self._for_chat
        if isinstance(dialect, str):
            raise ChatError(dialect)
        prompt = RenderedPrompt(dialect, conversation, tools)
        parts = prompt.parts()
        ending = parts[-1] if parts else None
        thinking = self._thinking.after(ending.text if isinstance(ending, Text) and ending.trusted else "")
        if conversation.continues:
            thinking = replace(thinking, possible=False)
        schemas = {tool.name: call_schema(tool) for tool in tools}

        if dialect.format.writes_one_by_one:
            schemas = {name: as_one_object(schema) for name, schema in schemas.items()}
        enforcing = Enforcing(dialect.format, thinking, lambda: Grammar(self._token_ids, self._control_tokens))
        lark, marks = enforcing.grammar(conversation, schemas), prompt.marks() if self._needs_marks else []
        return Turn(parts, lark, ReplyFormat(dialect.format, thinking, schemas), marks, enforcing.relaxed)


def _learn(source: str, info: ModelInfo) -> Dialect | str:
    """Or what is wrong with the template: a model that cannot chat still serves plain completions."""
    try:
        return learn_dialect(source, {"bos_token": own(info.bos), "eos_token": own(info.eos)})
    except ChatError as error:
        return str(error)


def _offered_tools(conversation: Conversation) -> list[Tool]:
    names: set[str] = set()
    for tool in conversation.tools:
        if not tool.name or not NAME.fullmatch(tool.name):
            raise ChatError(f"{tool.name[:80]!r} cannot name a tool. Use only letters, digits and any of _-.:/")
        if tool.name in names:
            raise ChatError(f"Two tools are named {tool.name!r}. Give each its own name.")
        names.add(tool.name)
    choice = conversation.tool_choice
    if isinstance(choice, NamedTool) and choice.name not in names:
        raise ChatError(f"tool_choice names {choice.name[:80]!r}, which is not in tools. Add it there.")
    if choice == "required" and not names:
        raise ChatError('tool_choice is "required", but there are no tools. Add one, or leave tool_choice out.')
    return [] if choice == "none" else conversation.tools

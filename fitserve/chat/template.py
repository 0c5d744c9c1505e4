"""Prepare one turn of a chat: the prompt, the grammar that the answer must follow, and the parser that reads it."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from fitserve.chat.constraints import TurnGrammar
from fitserve.chat.conversation import ChatError, Conversation, NamedTool, Schema, Tool
from fitserve.chat.formats.base import Format
from fitserve.chat.formats.reasoning import ReasoningTags, known_tags_in
from fitserve.chat.parse.markers import Markers
from fitserve.chat.parse.reply import NAME, Reply, ReplyParser
from fitserve.chat.render.capabilities import ProbedTemplate, probe_template, probe_with_variables
from fitserve.chat.render.named_templates import FORMATS
from fitserve.chat.render.prompt import RenderedPrompt
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.normalize import merge_into_object, without
from fitserve.chat.schema.shape import arguments_schema
from fitserve.protocol.messages import ModelInfo, TemplateFacts
from fitserve.protocol.tokens import Mark, Part, ReasoningBudget, Text

THINKING_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")  # common, and they change no tool format
NO_TEMPLATE = (
    "This model's file has no chat template, and nothing shows which format it knows. Use /v1/completions, "
    f"or serve it with --chat-template-file FILE, or with --chat-template and one of {', '.join(FORMATS)}."
)


class ReplyFormat(Struct, frozen=True):
    """How to read the answers to one turn."""

    format: Format
    reasoning: ReasoningTags
    tools: Mapping[str, Schema]

    def parser(self) -> ReplyParser:
        """A new parser. Every choice of a request needs its own."""
        reply = Reply(self.tools)
        return ReplyParser(reply, self.format.read_answer(reply, self.reasoning))

    def budget(self, tokens: int, message: str) -> ReasoningBudget:
        return self.format.reasoning_budget(self.reasoning, tokens, message)


class Turn(Struct, frozen=True):
    parts: list[Part]  # the prompt
    grammar: str | None  # in llguidance's Lark dialect
    reply: ReplyFormat
    marks: list[Mark]  # where to keep checkpoints, in visible bytes of the text; only for a model that needs them
    relaxed: Collection[str] = ()  # the keywords of schemas that the grammar does not enforce


class ChatTemplate:
    """A model's chat template, with what probing it showed. It never changes once made."""

    def __init__(self, info: ModelInfo) -> None:
        source = info.chat_template or info.tool_template or ""
        self._needs_checkpoints = info.shape.sliding or info.shape.recurrent
        self._token_ids = info.control_tokens
        self._control_tokens = Markers(info.control_tokens)
        self._for_chat = _probe(source, info) if source else NO_TEMPLATE
        self._for_tools = _probe(info.tool_template, info) if info.tool_template else self._for_chat

    def facts(self) -> TemplateFacts | None:
        """What the template supports, or None if the model cannot chat."""
        if isinstance(self._for_chat, str) or isinstance(self._for_tools, str):
            return None
        tool_format = self._for_tools.format
        parallel_calls = tool_format.parallel and self._for_tools.supports_parallel_calls
        return TemplateFacts(tool_format=tool_format.name, parallel_calls=parallel_calls)

    def prepare(self, conversation: Conversation) -> Turn:
        try:
            return self._prepare(conversation)
        except RecursionError:
            raise ChatError("A schema or a tool call's arguments are nested too deeply. Flatten them.") from None

    def _prepare(self, conversation: Conversation) -> Turn:
        tools = _offered_tools(conversation)
        template = self._for_tools if tools else self._for_chat
        if isinstance(template, str):
            raise ChatError(template)

        own_variables = without(conversation.template_kwargs, *THINKING_SWITCHES)
        if own_variables and (not template.shows_a_question or (tools and template.supports_tools)):
            template = _probe_again(template, json.dumps(own_variables))

        prompt = RenderedPrompt(template, conversation, tools)
        parts = prompt.parts()
        tool_format = template.format.after_prompt(_trusted_ending(parts), continues=conversation.continues)
        reasoning = template.reasoning.after_prompt(_trusted_ending(parts))
        if conversation.continues:
            reasoning = replace(reasoning, possible=False)

        schemas = {tool.name: arguments_schema(tool) for tool in tools}
        if not tool_format.json_arguments:
            schemas = {name: merge_into_object(schema) for name, schema in schemas.items()}
        grammar = TurnGrammar(tool_format, reasoning, self._new_builder)
        lark = grammar.build(conversation, schemas)

        marks = prompt.checkpoint_marks() if self._needs_checkpoints else []
        return Turn(parts, lark, ReplyFormat(tool_format, reasoning, schemas), marks, grammar.unenforced)

    def _new_builder(self) -> GrammarBuilder:
        return GrammarBuilder(self._token_ids, self._control_tokens)


def _probe(source: str, info: ModelInfo) -> ProbedTemplate | str:
    """The probed template, or what is wrong with it. A model that cannot chat still serves plain completions."""
    try:
        return probe_template(source, bos=info.bos, eos=info.eos, tags_in_vocabulary=known_tags_in(info.control_tokens))
    except ChatError as error:
        return str(error)


@lru_cache(maxsize=4)
def _probe_again(template: ProbedTemplate, variables_json: str) -> ProbedTemplate:
    return probe_with_variables(template, json.loads(variables_json))


def _trusted_ending(parts: list[Part]) -> str:
    """What the template itself wrote at the end of the prompt."""
    last = parts[-1] if parts else None
    return last.text if isinstance(last, Text) and last.trusted else ""


def _offered_tools(conversation: Conversation) -> list[Tool]:
    """Check the tools and `tool_choice`, and return the tools that the model may call."""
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

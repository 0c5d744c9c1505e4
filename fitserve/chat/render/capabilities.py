"""Find out what a chat template can express, by rendering small conversations with it."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import partial
from itertools import product
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fitserve.chat.conversation import ChatError, Schema
from fitserve.chat.formats import GENERIC, find_format
from fitserve.chat.formats.base import Format, MessageDict
from fitserve.chat.formats.json_calls import to_json
from fitserve.chat.formats.reasoning import NO_TAGS, ReasoningTags, known_tags_in, tags_around
from fitserve.chat.render.call_ids import IdKind, with_ids_of_kind
from fitserve.chat.render.sandbox import SandboxedTemplate
from fitserve.chat.render.trusted_text import trusted

ToolDict = dict[str, Any]  # a tool as templates take it


class ProbedTemplate(Struct, frozen=True, eq=False):
    """A template, and its capabilities."""

    template: SandboxedTemplate
    special_tokens: Mapping[str, str]
    variables: Mapping[str, Any] = {}  # of the request that it was probed for
    format: Format = GENERIC  # of its tool calls
    reasoning: ReasoningTags = NO_TAGS

    shows_a_question: bool = True  # otherwise it needs variables of its own, or is not for chat
    supports_system_role: bool = True  # as the first message
    system_needs_user_last: bool = False  # it leaves the system message out unless the last message is the user's
    supports_late_system: bool = True  # it shows later system messages too, where they stand
    supports_tools: bool = False  # it describes the tools to the model
    shows_full_schemas: bool = False  # as JSON, and not in a notation of its own
    supports_orphan_results: bool = True  # tool results that follow no call
    supports_parallel_calls: bool = True  # several in one message

    typed_roles: tuple[str, ...] = ()  # whose content must be a list of parts, and not a string
    call_ids: IdKind = "any"
    requires_functions: bool = False  # the tools as JSON text in `functions`, and the day in `datetime`
    requires_string_arguments: bool = False  # JSON text, and not an object
    requires_null_content: bool = False  # beside calls, since it takes "" as a turn of its own
    accepts_null_tools: bool = True  # otherwise `tools` is left undefined when there are none

    def render(
        self,
        messages: Sequence[MessageDict],
        tools: Sequence[ToolDict] = (),
        variables: Mapping[str, Any] = {},
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        variables = {**self.variables, **variables}
        context = {**variables, **self.special_tokens, "add_generation_prompt": add_generation_prompt}
        messages = list(with_ids_of_kind(messages, self.call_ids))
        context["messages"] = [self._in_required_types(message, variables) for message in messages]
        if self.requires_functions:
            context = {"functions": to_json(list(tools)), "datetime": f"{date.today():%b %d %Y}", **context}
        if tools or self.accepts_null_tools:
            context["tools"] = tools or None
        return self.template.render(context)

    def _in_required_types(self, message: MessageDict, variables: Mapping[str, Any]) -> MessageDict:
        message = dict(message)
        if message["role"] in self.typed_roles:  # TranslateGemma looks for its variables in the part
            message["content"] = [{**variables, "type": "text", "text": message["content"]}]
        if self.requires_null_content and "tool_calls" in message:
            message["content"] = message["content"] or None
        if self.requires_string_arguments and "tool_calls" in message:
            message["tool_calls"] = [_with_string_arguments(call) for call in message["tool_calls"]]
        return message


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": to_json(function["arguments"])}}


def tool_dict(name: str, description: str, parameters: Schema) -> ToolDict:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


EVERY_ROLE = ("system", "user", "assistant", "tool")
FIRST_SYSTEM = {"role": "system", "content": "probe-first"}
QUESTION = {"role": "user", "content": "probe-question"}
ANSWER = {"role": "assistant", "content": "probe-answer"}
THOUGHTFUL_ANSWER = ANSWER | {"reasoning_content": "probe-thought"}
LATER_SYSTEM = {"role": "system", "content": "probe-later"}
NEXT_QUESTION = {"role": "user", "content": "probe-again"}
RESULT = {"role": "tool", "content": "probe-result", "tool_call_id": "probecall", "name": "probe"}

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOL = tool_dict("probe", "probe-tool", PARAMETERS)
TOOL_WITH_UNKNOWN_KEYWORD = tool_dict("probe", "", PARAMETERS | {"$defs": {"Odd": {"x-odd": "probe-unknown"}}})


def probe_template(source: str, *, bos: str, eos: str, tags_in_vocabulary: ReasoningTags | None) -> ProbedTemplate:
    template = ProbedTemplate(SandboxedTemplate(source), {"bos_token": trusted(bos), "eos_token": trusted(eos)})
    return _probe(replace(template, reasoning=known_tags_in(source) or tags_in_vocabulary or NO_TAGS))


def probe_with_variables(template: ProbedTemplate, variables: Mapping[str, Any]) -> ProbedTemplate:
    """Probe again with a request's variables, which the template may need, or which may choose its tool format."""
    return _probe(ProbedTemplate(template.template, template.special_tokens, variables, reasoning=template.reasoning))


def _probe(template: ProbedTemplate) -> ProbedTemplate:
    template = _probe_content(template)
    template = _probe_system_role(template)
    template = _probe_reasoning(template)
    return _probe_tools(template)


def _probe_content(template: ProbedTemplate) -> ProbedTemplate:
    """Find the types in which the template shows a plain question, and an answer."""
    for functions, typed_roles, null_tools in product((False, True), ((), EVERY_ROLE), (True, False)):
        candidate = replace(
            template, requires_functions=functions, typed_roles=typed_roles, accepts_null_tools=null_tools
        )
        if "probe-question" in _try_render(candidate, [QUESTION]):
            refuses_answers = typed_roles and not _try_render(candidate, [QUESTION, ANSWER, NEXT_QUESTION])
            return replace(candidate, typed_roles=("user",)) if refuses_answers else candidate
    return replace(template, shows_a_question=False)


def _probe_reasoning(template: ProbedTemplate) -> ProbedTemplate:
    """Tags that the template writes around a thought count for more than those that its source or vocabulary has."""
    answer = _try_render(template, [QUESTION, THOUGHTFUL_ANSWER], opens_a_turn=False).partition("probe-question")[2]
    shown = "probe-thought" in answer and (known_tags_in(answer) or tags_around("probe-thought", answer))
    return replace(template, reasoning=shown) if shown else template


def _probe_system_role(template: ProbedTemplate) -> ProbedTemplate:
    asked = _try_render(template, [FIRST_SYSTEM, QUESTION])
    answered = _try_render(template, [FIRST_SYSTEM, QUESTION, ANSWER])
    whole = _try_render(template, [FIRST_SYSTEM, QUESTION, ANSWER, LATER_SYSTEM, NEXT_QUESTION])
    return replace(
        template,
        supports_system_role="probe-first" in asked and "probe-question" in asked,
        system_needs_user_last=bool(answered) and "probe-first" not in answered,
        supports_late_system=0 <= whole.find("probe-first") < whole.find("probe-answer") < whole.find("probe-later"),
    )


def _probe_tools(template: ProbedTemplate) -> ProbedTemplate:
    """A template whose calls cannot be read keeps the generic format."""
    supports_tools = "probe-tool" in _try_render(template, [QUESTION], [TOOL])
    native = _probe_call_format(template, supports_tools=supports_tools)
    if native is None:
        return template
    two_calls = _try_render(native, _tool_round("probecall", "othercall"), [TOOL])
    odd_schema = _try_render(native, [QUESTION], [TOOL_WITH_UNKNOWN_KEYWORD])
    orphan_result = _try_render(native, [QUESTION, ANSWER, RESULT, NEXT_QUESTION], [TOOL])
    return replace(
        native,
        supports_tools=supports_tools,
        supports_parallel_calls="value-othercall" in two_calls,
        shows_full_schemas="probe-unknown" in odd_schema,
        supports_orphan_results="probe-result" in orphan_result,
    )


def _probe_call_format(template: ProbedTemplate, *, supports_tools: bool) -> ProbedTemplate | None:
    """Find the types in which the template shows a call and its result, and the format in which it writes the call."""
    for string_arguments in (False, True):
        attempts = []
        for null_content in (False, True):
            candidate = replace(
                template, requires_string_arguments=string_arguments, requires_null_content=null_content
            )
            attempts.append((_try_render(candidate, _tool_round("probecall"), [TOOL]), candidate))
        # The shorter comes first, since the wrong kind of empty content only adds text: an empty turn, or "None".
        for prompt, candidate in sorted(attempts, key=lambda attempt: len(attempt[0])):
            if "probe-result" not in prompt:
                continue
            candidate = replace(candidate, call_ids=_probe_call_ids(candidate))
            tool_format = find_format(partial(_render_sample, candidate), candidate.reasoning)
            # An example is trusted text, so a request's variables must have no part in it.
            if tool_format and (supports_tools or (tool_format.example and not template.variables)):
                return replace(candidate, format=tool_format)
    return None


def _probe_call_ids(template: ProbedTemplate) -> IdKind:
    prompt = _try_render(template, _tool_round("a_longer_call_id", name="probe_name"), [TOOL])
    if not prompt:
        return "short"
    call = prompt.partition("probe-result")[0]
    id_stands_for_name = "a_longer_call_id" in call and "probe_name" not in call
    return "named" if id_stands_for_name or "functions.probe_name:0" in call else "any"


def _render_sample(
    template: ProbedTemplate, messages: Sequence[MessageDict], tools: dict[str, Schema], *, opens_a_turn: bool
) -> str:
    described = [tool_dict(name, "A tool", parameters) for name, parameters in tools.items()]
    return _try_render(template, messages, described, opens_a_turn=opens_a_turn)


def _tool_round(*call_ids: str, name: str = "probe") -> list[MessageDict]:
    """A question, an answer that makes these calls, and their results."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"key": f"value-{call_id}"}}}
        for call_id in call_ids
    ]
    results = [RESULT | {"tool_call_id": call_id} for call_id in call_ids]
    return [QUESTION, {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": calls}, *results]


def _try_render(
    template: ProbedTemplate,
    messages: Sequence[MessageDict],
    tools: Sequence[ToolDict] = (),
    *,
    opens_a_turn: bool = True,
) -> str:
    """The prompt, or "" if the template refuses."""
    try:
        return template.render(messages, tools, add_generation_prompt=opens_a_turn)
    except ChatError:
        return ""

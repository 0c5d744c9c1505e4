"""Rewrite a conversation's messages into ones that a template can express.

`fit_to_template` works around what probing showed the template to lack. The functions after it repair a history that
the template still refuses, such as one that a client has trimmed.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

from fitserve.chat.conversation import ChatError, Message, Tool, ToolCall
from fitserve.chat.formats import GENERIC
from fitserve.chat.formats.base import MessageDict
from fitserve.chat.formats.json_calls import parse_json, to_json
from fitserve.chat.render.capabilities import ProbedTemplate
from fitserve.chat.render.tools import tool_instructions
from fitserve.chat.render.trusted_text import concat, trusted
from fitserve.protocol.tokens import Media

# Roles are trusted, since some templates build their control tokens from them.
SYSTEM, USER, ASSISTANT, TOOL = map(trusted, ("system", "user", "assistant", "tool"))
ROLES = {"system": SYSTEM, "developer": SYSTEM, "user": USER, "assistant": ASSISTANT, "tool": TOOL, "function": TOOL}

Flatten = Callable[[str | list[str | Media] | None], str]


def to_message_dicts(messages: Sequence[Message], flatten: Flatten) -> list[MessageDict]:
    """The messages as templates take them, each with one string of content."""
    result = []
    tool_names: dict[str, str] = {}  # by the id of the call
    for index, message in enumerate(messages):
        role = ROLES.get(message.role)
        if role is None:
            raise ChatError(f"messages[{index}] has the role {message.role[:40]!r}. Use one of: {', '.join(ROLES)}.")
        fields: MessageDict = {"role": role, "content": flatten(message.content)}
        if message.name:
            fields["name"] = message.name
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        if message.tool_calls and role == ASSISTANT:
            fields["tool_calls"] = [_call_dict(call) for call in message.tool_calls]
            tool_names |= {call.id: call.name for call in message.tool_calls}
        if role == TOOL:
            fields["tool_call_id"] = message.tool_call_id or ""
            fields.setdefault("name", tool_names.get(fields["tool_call_id"], "tool"))
        result.append(fields)
    return result


def _call_dict(call: ToolCall) -> dict[str, Any]:
    arguments = parse_json(call.arguments.strip() or "{}")
    if arguments is None:
        arguments = {}
    elif not isinstance(arguments, dict):
        # A call that the model botched or that was cut short comes back in every later request of its session.
        arguments = {"arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def fit_to_template(template: ProbedTemplate, messages: list[MessageDict], tools: Sequence[Tool]) -> list[MessageDict]:
    """Put parallel calls, tools and system messages into a form that this template shows."""
    if not template.supports_parallel_calls:
        messages = list(_split_parallel_calls(messages))
    if template.format is GENERIC:
        messages = list(_tool_turns_as_text(messages))
    else:
        messages = [template.format.adapt_message(message) for message in messages]

    system = list(takewhile(lambda message: message["role"] == SYSTEM, messages))
    rest = messages[len(system) :]
    if tools and not template.supports_tools:
        system.append({"role": SYSTEM, "content": tool_instructions(tools, template.format.example)})
    if not template.supports_late_system:
        rest = _without_late_system(rest)
    if not system:
        return rest

    ends_with_user = bool(rest) and rest[-1]["role"] == USER
    if template.supports_system_role and (ends_with_user or not template.system_needs_user_last):
        return [_merge(system), *rest]
    if rest and rest[0]["role"] == USER:
        system.append(rest.pop(0))
    return [{**_merge(system), "role": USER}, *rest]


def _split_parallel_calls(messages: Sequence[MessageDict]) -> Iterator[MessageDict]:
    """Give every call a message of its own, followed by its result."""
    unanswered: list[MessageDict] = []
    for message in messages:
        if message["role"] == TOOL and unanswered:
            ids = [turn["tool_calls"][0]["id"] for turn in unanswered]
            index = ids.index(message["tool_call_id"]) if message["tool_call_id"] in ids else 0
            yield unanswered.pop(index)
            yield message
            continue
        yield from unanswered
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            unanswered = [{**message, "tool_calls": [first]}]
            unanswered += [{"role": ASSISTANT, "content": "", "tool_calls": [call]} for call in others]
        else:
            unanswered = []
            yield message
    yield from unanswered


def _tool_turns_as_text(messages: Sequence[MessageDict]) -> Iterator[MessageDict]:
    """For the generic format: write calls into the assistant's text, and results into a message of the user's."""
    for are_results, run in groupby(messages, lambda message: message["role"] == TOOL):
        if are_results:
            # Small models echo a result in tags, and call again after one that names its tool or asks nothing.
            lines = [f"The result is: {result['content']}" for result in run]
            yield {"role": USER, "content": "\n".join([*lines, "What does that tell you?"])}
        else:
            yield from map(_calls_as_text, run)


def _calls_as_text(message: MessageDict) -> MessageDict:
    if "tool_calls" not in message:
        return message
    message = dict(message)
    pieces = [message["content"], "\n"] if message["content"] else []
    for call in message.pop("tool_calls"):
        pieces += [trusted(f"{GENERIC.opener}\n"), to_json(call["function"]), trusted(f"\n{GENERIC.closer}")]
    return {**message, "content": concat(pieces)}


def _without_late_system(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Make system messages the user's, or a part of the tool result that they follow.

    A user's turn after a result would make templates drop the reasoning of all the turns before it.
    """
    groups: list[list[MessageDict]] = []
    for message in messages:
        if message["role"] != SYSTEM:
            groups.append([message])
        elif groups and groups[-1][0]["role"] == TOOL:
            groups[-1].append({**groups[-1][0], "content": message["content"]})
        else:
            groups.append([{**message, "role": USER}])
    return [_merge(group) if len(group) > 1 else group[0] for group in groups]


def _merge(messages: Sequence[MessageDict]) -> MessageDict:
    """One message with all their texts and calls, and the other fields of the last."""
    texts = [message["content"] for message in messages if message["content"]]
    merged = {**messages[-1], "content": trusted("\n\n").join(texts)}
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def with_alternating_roles(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """For templates that insist on alternating turns, the user's first, and on answers with every field."""
    result: list[MessageDict] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        previous = result[-1]["role"] if result else SYSTEM
        is_first_turn = len(result) < 2 and previous == SYSTEM
        if role == ASSISTANT and is_first_turn:
            result.append({"role": USER, "content": ""})
        if role == USER and previous == TOOL:
            result.append({"role": ASSISTANT, "content": ""})
        if role == TOOL:
            result += run
        else:
            result.append(_merge(list(run)))
    return [_with_every_field(message) if message["role"] == ASSISTANT else message for message in result]


def _with_every_field(answer: MessageDict) -> MessageDict:
    content = answer["content"] or ("" if "tool_calls" in answer else " ")
    return {"reasoning_content": "", **answer, "content": content}


def without_orphan_results(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Turn a result whose call was trimmed away into the user's words, after the results that do have a call."""
    repaired: list[MessageDict] = []
    orphans: list[MessageDict] = []
    unanswered: list[str] = []  # the ids of the latest calls
    for index, message in enumerate(messages):
        if message["role"] != TOOL:
            repaired += [*orphans, message]
            orphans = []
            if message["role"] != SYSTEM:
                unanswered = [call["id"] for call in message.get("tool_calls", ())]
        elif message["tool_call_id"] in unanswered:
            unanswered.remove(message["tool_call_id"])
            repaired.append(message)
        elif unanswered and not _are_answered_after(index, unanswered, messages):
            unanswered.pop(0)  # the client has given the result a wrong id, or none
            repaired.append(message)
        else:
            name = "" if message["name"] == "tool" else f" {message['name']}"
            orphans.append({"role": USER, "content": concat([f"The tool{name} returned:\n", message["content"]])})
    return repaired + orphans


def _are_answered_after(index: int, call_ids: list[str], messages: Sequence[MessageDict]) -> bool:
    following = messages[index + 1 : index + 1 + len(call_ids)]
    return any(message.get("tool_call_id") in call_ids for message in following)


def with_a_user_turn(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """For templates that need a turn of the user's: add a blank one, or make lone instructions that turn."""
    if all(message["role"] == SYSTEM for message in messages):
        return [message | {"role": USER} for message in messages]
    start = 1 if messages[0]["role"] == SYSTEM else 0
    added = [{"role": USER, "content": " "}]
    if messages[start]["role"] == USER:
        added.append({"role": ASSISTANT, "content": " "})
    return [*messages[:start], *added, *messages[start:]]

"""Gather a dialect's items into the turns that chat templates expect."""

from collections.abc import Iterable

from msgspec.structs import replace

from fitserve.chat import Message


def as_turns(items: Iterable[Message]) -> list[Message]:
    """Reasoning, text and calls may be separate items, but are one turn to a chat template."""
    turns: list[Message] = []
    for new in items:
        last = turns[-1] if turns else None
        if last and last.role == new.role == "assistant" and not new.reasoning and not (last.content and new.content):
            last.tool_calls.extend(new.tool_calls)
            turns[-1] = replace(last, content=last.content or new.content)
        else:
            turns.append(new)
    return turns

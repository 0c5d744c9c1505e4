"""Rewrite the ids of a history's calls, for templates that take only one kind."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from fitserve.chat.formats.base import MessageDict

# "short" is nine letters or digits, as Mistral has it. "named" is `functions.NAME:INDEX`, as Kimi has it.
IdKind = Literal["any", "short", "named"]


def with_ids_of_kind(messages: Sequence[MessageDict], kind: IdKind) -> Iterator[MessageDict]:
    """Calls and results stay paired, and an id is the same in every request, which keeps the prompt cacheable."""
    new_ids: dict[str, str] = {}
    for message in messages:
        if kind != "any" and "tool_calls" in message:
            calls = []
            for index, call in enumerate(message["tool_calls"]):
                named = f"functions.{call['function']['name']}:{index}"
                new_ids[call["id"]] = named if kind == "named" else _short(call["id"])
                calls.append({**call, "id": new_ids[call["id"]]})
            yield {**message, "tool_calls": calls}
        elif kind != "any" and "tool_call_id" in message:
            old = message["tool_call_id"]
            yield {**message, "tool_call_id": new_ids.get(old) or _short(old)}
        else:
            yield message


def _short(call_id: str) -> str:
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

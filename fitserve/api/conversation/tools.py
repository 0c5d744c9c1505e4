"""Tools and their calls, as every dialect needs them."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec

from fitserve.api.errors import ApiError
from fitserve.chat import NamedTool, Tool

Mode = Literal["auto", "none", "required"] | NamedTool


def allowed_tools(tools: list[Tool], allowed: Collection[str] | None) -> list[Tool]:
    if allowed is None:
        return tools
    if unknown := set(allowed) - {tool.name for tool in tools}:
        raise ApiError(f"`tool_choice` allows {min(unknown)!r}, which is not in `tools`.", param="tool_choice")
    return [tool for tool in tools if tool.name in allowed]


def arguments_object(text: str) -> dict[str, Any]:
    """For dialects that give arguments as an object. It is empty for a call that was botched or cut short."""
    with suppress(ValueError, RecursionError):
        found = json.loads(text, strict=False)  # models leave new lines unescaped
        msgspec.json.encode(found)  # which half an emoji would fail later
        return found if isinstance(found, dict) else {}
    return {}


def described(tools: Sequence[Tool]) -> str:
    """For the result of a search for tools. Listing them instead would change the start of the prompt."""
    fields = ({"name": each.name, "description": each.description, "parameters": each.parameters} for each in tools)
    return "\n".join(f"You can now call this tool: {msgspec.json.encode(each).decode()}" for each in fields)

"""Which tools the model is shown."""

from typing import Literal

from fitserve.api.errors import ApiError
from fitserve.api.wire.chat import Function
from fitserve.chat import NamedTool, Tool

Mode = Literal["auto", "none", "required"] | NamedTool


def offered_tools(functions: list[Function], allowed: list[str] | None) -> list[Tool]:
    names = {function.name for function in functions}
    shown = names if allowed is None else set(allowed)
    if unknown := shown - names:
        raise ApiError(f"`tool_choice` allows {min(unknown)!r}, which is not in `tools`.", param="tool_choice")
    return [
        Tool(one.name, one.description or "", one.parameters or {}, bool(one.strict))
        for one in functions
        if one.name in shown
    ]

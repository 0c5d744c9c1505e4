"""Which tools the model is shown, and which it must call."""

from typing import Literal

from fitserve.api.errors import ApiError
from fitserve.api.wire.chat import Function
from fitserve.chat import NamedTool, Tool

Mode = Literal["auto", "none", "required"] | NamedTool


def offered_tools(functions: list[Function], mode: Mode, allowed: list[str] | None) -> list[Tool]:
    names = {function.name for function in functions}
    chosen = [mode.name] if isinstance(mode, NamedTool) else allowed or []
    if unknown := set(chosen) - names:
        raise ApiError(f"`tool_choice` names {min(unknown)!r}, which is not in `tools`.", param="tool_choice")
    shown = names if allowed is None else set(allowed)
    if mode == "required" and not shown:
        raise ApiError("`tool_choice` requires a call, but there are no `tools`.", param="tool_choice")
    return [Tool(one.name, one.description or "", one.parameters or {}) for one in functions if one.name in shown]

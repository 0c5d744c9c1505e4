"""`keep_alive`: a client's wish for how long a model stays loaded, and the empty requests that load or unload one."""

import math
import re
from typing import Literal

from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext
from fitserve.protocol.tokens import Task

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
UNIT = "ns|us|µs|ms|s|m|h"
DURATION = re.compile(rf"[-+]?(?:{NUMBER}|(?:{NUMBER}(?:{UNIT}))+)")
TERM = re.compile(rf"({NUMBER})({UNIT}|)")


def parse_keep_alive(value: float | str | None) -> float | None:
    """Seconds, from a number or from a duration as Go writes it, such as 1h30m. A negative one is infinite."""
    if value is None or value == "":
        return None
    if isinstance(value, str):
        text = value.strip()
        if not DURATION.fullmatch(text):
            raise ApiError("`keep_alive` is not a duration. Write it as 30s, 10m or 1h, or -1.", param="keep_alive")
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in TERM.findall(text))
        value = -seconds if text.startswith("-") else seconds
    return math.inf if value < 0 else value


def wish_to_keep(ctx: RequestContext, model_id: str, seconds: float | None) -> bool:
    """Pass the wish on, and return whether it is granted."""
    if seconds is None:
        return False
    granted = ctx.server.models.keep_loaded(model_id, seconds, by_operator=ctx.may_steer)
    if not granted:
        ctx.server.log_once(f"ignoring keep_alive for {model_id}, which this server keeps loaded")
    return granted


async def load_or_unload(
    ctx: RequestContext, name: str | None, seconds: float | None, task: Task = "text"
) -> Literal["load", "unload"]:
    """Serve a request that has no prompt."""
    models = ctx.server.models
    if seconds != 0:
        async with ctx.lease(name, task) as model:
            wish_to_keep(ctx, model.id, seconds)
        return "load"

    model_id = await models.id_for(name)
    if not wish_to_keep(ctx, model_id, seconds):
        return "load"
    is_busy = any(status.requests for status in models.status() if status.id == model_id)
    if not is_busy:  # a busy one goes once it is idle, so that nobody waits for an unload meanwhile
        await models.unload(model_id)
    return "unload"

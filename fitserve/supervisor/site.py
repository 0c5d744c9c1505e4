"""What the supervisor is given: the models to serve, and what they all share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fitserve.fit.budget import Limits
from fitserve.fit.remedies import Lessons
from fitserve.fit.settings import Wish
from fitserve.messages import ModelFiles


class Located(NamedTuple):
    files: ModelFiles
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    id: str
    locate: Callable[[], Awaitable[Located]]  # may download; raises `CannotServeError`
    downloads: bool = False
    wish: Wish
    aliases: tuple[str, ...] = ()
    load: Literal["auto", "start", "demand"] = "auto"
    idle_unload: float | None = None
    chat_template: str | None = None
    sampling: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Policy:
    limits: Limits = field(default_factory=Limits)
    nodes: tuple[str, ...] = ()
    assumed_gpus: tuple[int, ...] = ()
    verbose: bool = False
    hang_seconds: float = 30
    max_queue: int = 256
    comeback: bool = True
    comeback_seconds: float = 30
    grow_context: bool = True


class Claimed(NamedTuple):
    """The memory of fitserve's other models, by device."""

    held: dict[str, int]  # already missing from what is free
    promised: dict[str, int]  # still looks free, but must be left alone


async def _nobody_to_evict(model: str, wish: Wish, lessons: Lessons) -> bool:
    return False


@dataclass(kw_only=True)
class Site:
    policy: Policy
    claimed_by_others: Callable[[str], Claimed] = lambda _: Claimed({}, {})
    evict_idle_for: Callable[[str, Wish, Lessons], Awaitable[bool]] = _nobody_to_evict  # whether any went
    # Two loads at once would each plan with the memory that the other is about to take.
    load_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

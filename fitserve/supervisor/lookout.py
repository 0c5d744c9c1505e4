"""Look again, for those who read /status, at what no serving model watches: the list of models, and idle cards."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any

from fitserve.fit.memory import Hardware
from fitserve.hardware.host import read_host
from fitserve.planning.spec import Policy
from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol import messages as m
from fitserve.supervisor.arbiter import Arbiter
from fitserve.worker.gpus import worker_on_cards

logger = logging.getLogger("fitserve")

MODELS_SECONDS = 2
CARDS_SECONDS = 5
REST_FACTOR = 5  # after a slow look, the pause is so many times as long as the look
PATIENCE_SECONDS = 0.25


class Lookout:
    """Runs one look at a time in the background, and rests between looks however many readers ask."""

    def __init__(
        self,
        what: str,
        look: Callable[[], Awaitable[None]],
        rest_seconds: float,
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
    ) -> None:
        self._what = what
        self._look = look
        self._rest_seconds = rest_seconds
        self._spawn = spawn
        self._task: asyncio.Task[None] | None = None
        self._next_look = 0.0

    async def ask(self) -> None:
        """Start a look if one is due. The reader waits only for a quick one, so a slow disk holds nobody up."""
        if time.monotonic() >= self._next_look and (self._task is None or self._task.done()):
            self._task = self._spawn(self._run())
            await asyncio.wait([self._task], timeout=PATIENCE_SECONDS)

    async def _run(self) -> None:
        began = time.monotonic()
        try:
            await self._look()
        except Exception as error:  # the last reading stays, and the server serves on
            logger.debug("could not read %s: %s", self._what, error)
        now = time.monotonic()
        self._next_look = now + max(self._rest_seconds, REST_FACTOR * (now - began))


async def read_cards(names: Collection[str], policy: Policy, arbiter: Arbiter) -> WorkerFacts:
    """Ask these cards what is free from a short-lived worker, which holds a driver's context on them meanwhile."""
    async with (
        arbiter.load_lock,  # or a plan would take that context for another program's
        worker_on_cards(policy.start_worker, names, arbiter.limits, arbiter.driver_costs) as (worker, cards),
    ):
        surveyed = cards.complete((await worker.call(m.Survey(), m.Surveyed)).devices)
        held = arbiter.held_beside("")
    devices = tuple(device for device in surveyed if device.name in names and device.free_is_known)
    return WorkerFacts(
        hardware=Hardware(devices, read_host()),
        read_at=dict.fromkeys(names, time.monotonic()),
        ours_when_surveyed={card.name: card.driver - card.driver_due + held[card.name] for card in devices},
    )

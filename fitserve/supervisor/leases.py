"""Requests that wait for a model, or that hold it while their prompts are prepared."""

import asyncio
import time
from collections.abc import Callable

from fitserve.errors import ServeError

Ticket = asyncio.Future[ServeError | None]


class Leases:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.last_used = 0.0
        self._on_change = on_change
        self._waiting: list[Ticket] = []
        self._holding: set[Ticket] = set()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def holding(self) -> int:
        return len(self._holding)

    def request(self, *, granted: bool) -> Ticket:
        ticket: Ticket = asyncio.get_running_loop().create_future()
        self._waiting.append(ticket)
        if granted:
            self.grant_waiting()
        self._on_change()
        return ticket

    def give_back(self, ticket: Ticket) -> None:
        """Doing so twice is harmless."""
        if ticket in self._waiting:
            self._waiting.remove(ticket)
        self._holding.discard(ticket)
        self.last_used = time.monotonic()
        self._on_change()

    def grant_waiting(self) -> None:
        self._holding.update(self._waiting)
        self._answer_waiting(None)

    def refuse_waiting(self, error: ServeError) -> None:
        self._answer_waiting(error)

    def _answer_waiting(self, answer: ServeError | None) -> None:
        while self._waiting:
            if not (ticket := self._waiting.pop(0)).done():
                ticket.set_result(answer)

"""Requests that wait for a model, or that hold it while their prompts are prepared."""

import asyncio
import time
from collections.abc import Callable

from fitserve.protocol.errors import ServeError
from fitserve.protocol.status import RequestStatus

Ticket = asyncio.Future[ServeError | None]


class Leases:
    """A ticket resolves to None once its holder may use the model, or to the error that refuses it."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.last_used = 0.0
        self._on_change = on_change
        self._waiting: dict[Ticket, tuple[str | None, float]] = {}  # with the request's id, and when it came
        self._holding: set[Ticket] = set()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def waiting_requests(self) -> int:
        """Without the operators who wait."""
        return sum(id is not None for id, _ in self._waiting.values())

    @property
    def holding(self) -> int:
        return len(self._holding)

    def statuses(self) -> list[RequestStatus]:
        return [
            RequestStatus(
                id=id,
                state="waiting",
                waits_for="load",
                seconds=time.monotonic() - came,
                prompt_tokens=0,
                prompt_read=0,
                answer_tokens=0,
                tokens_per_second=0,
            )
            for id, came in self._waiting.values()
            if id is not None
        ]

    def request(self, id: str | None = "", *, granted: bool) -> Ticket:
        """Ask for a ticket. Without an `id` it is an operator who waits, and no request."""
        ticket: Ticket = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = id, time.monotonic()
        if granted:
            self.grant_waiting()
        self._on_change()
        return ticket

    def give_back(self, ticket: Ticket) -> None:
        """Stop waiting for the model, or stop holding it. Doing so twice is harmless."""
        self._waiting.pop(ticket, None)
        self._holding.discard(ticket)
        self.last_used = time.monotonic()
        self._on_change()

    def grant_waiting(self) -> None:
        self._holding.update(self._waiting)
        self._answer_waiting(None)

    def refuse_waiting(self, error: ServeError) -> None:
        self._answer_waiting(error)

    def _answer_waiting(self, answer: ServeError | None) -> None:
        tickets, self._waiting = self._waiting, {}
        for ticket in tickets:
            if not ticket.done():
                ticket.set_result(answer)

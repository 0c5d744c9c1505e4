"""Who is using a model, and who waits for it to be loaded."""

import asyncio
import time

from fitserve.supervisor.errors import ServeError

Ticket = asyncio.Future[ServeError | None]


class Leases:
    def __init__(self) -> None:
        self.waiting: set[Ticket] = set()
        self.held: set[Ticket] = set()
        self.last_used = time.monotonic()
        self.closing = False  # it is about to be evicted, so newcomers wait for its next load
        self._unused = asyncio.Event()

    @property
    def count(self) -> int:
        return len(self.waiting) + len(self.held)

    @property
    def idle_seconds(self) -> float:
        return 0 if self.count else time.monotonic() - self.last_used

    def request(self) -> Ticket:
        ticket: Ticket = asyncio.get_running_loop().create_future()
        self.waiting.add(ticket)
        return ticket

    def grant_waiting(self) -> None:
        """At once, so that no eviction comes between a load and the requests that waited for it."""
        self.held |= self.waiting
        self._answer_waiting(None)

    def refuse_waiting(self, error: ServeError) -> None:
        self._answer_waiting(error)

    def give_back(self, ticket: Ticket) -> None:
        self.waiting.discard(ticket)
        self.held.discard(ticket)
        self.last_used = time.monotonic()
        self._unused.set()

    async def until_unused(self) -> None:
        while self.held:
            self._unused.clear()
            await self._unused.wait()

    def _answer_waiting(self, answer: ServeError | None) -> None:
        for ticket in self.waiting:
            if not ticket.done():
                ticket.set_result(answer)
        self.waiting, self.last_used = set(), time.monotonic()

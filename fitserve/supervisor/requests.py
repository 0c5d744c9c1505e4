"""The requests in flight. The front holds all their tokens, so any worker can carry them on."""

import asyncio
import time
from array import array
from collections.abc import Callable
from itertools import count
from typing import Literal

from fitserve import messages as m
from fitserve.process.worker import Worker
from fitserve.supervisor.errors import BadInputError, ContextExceededError, PoisonousRequestError, ServeError
from fitserve.supervisor.status import RequestStatus

MOST_UNREAD = 4096  # tokens; a slower reader gives up its slot until it has caught up
ROOM_FOR_AN_OPEN_ANSWER = 1024
DEATHS_ALONE = 2
DEATHS_THAT_MAKE_A_SUSPECT = 2


class Request:
    def __init__(
        self, id: str, prompt: m.Prompt, sampling: m.Sampling, max_tokens: int | None, context: int, owner: "InFlight"
    ) -> None:
        self.id, self.prompt, self.sampling, self._owner = id, prompt, sampling, owner
        self.open_ended = max_tokens is None
        self.max_tokens = min(max_tokens or context, context - len(prompt.ids))
        self.answer = array("i")
        self.cached_tokens = self.prompt_read = 0
        self.queue_seconds: float | None = None
        self.number: int | None = None  # under which the worker knows it, if it does
        self.parked = False
        self.deaths_alone = self.deaths_in_a_row = 0
        self._unread: list[m.Token] = []
        self._ending: Literal["stop", "length"] | ServeError | None = None
        self._news = asyncio.Event()
        self._created = self._first_token = time.monotonic()

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.answer)

    @property
    def finish(self) -> Literal["stop", "length"] | None:
        return None if self._unread or isinstance(self._ending, ServeError) else self._ending

    async def read(self) -> list[m.Token]:
        while not self._unread and self._ending is None:
            self._news.clear()
            await self._news.wait()
        tokens, self._unread = self._unread, []
        if not tokens and isinstance(self._ending, ServeError):
            raise self._ending
        if self.parked:
            self.parked = False
            self._owner.submit_waiting()
        return tokens

    def close(self) -> None:
        self.end("stop")

    def end(self, ending: Literal["stop", "length"] | ServeError) -> None:
        if self._ending is None:
            self._ending = ending
            self._news.set()
            self._owner.remove(self)

    def advance(self, progress: m.Progress) -> None:
        if self.queue_seconds is None:
            self.cached_tokens = progress.cached
            self.queue_seconds = time.monotonic() - self._created
        self.prompt_read = min(progress.read, len(self.prompt.ids))
        if progress.tokens:
            if not self.answer:
                self._first_token = time.monotonic()
            self.answer.extend([token.id for token in progress.tokens])
            self._unread += progress.tokens
            self.parked = len(self._unread) > MOST_UNREAD
            self._news.set()

    def status(self, *, running: bool) -> RequestStatus:
        now = time.monotonic()
        writing = self.answer and self.prompt_read == len(self.prompt.ids)
        return RequestStatus(
            id=self.id,
            state="waiting" if not running else "writing" if writing else "reading",
            prompt_tokens=len(self.prompt.ids),
            prompt_read=self.prompt_read,
            answer_tokens=len(self.answer),
            tokens_per_second=max(0, len(self.answer) - 1) / max(now - self._first_token, 0.05),
            seconds=now - self._created,
        )


class InFlight:
    def __init__(self, why_short: Callable[[], str]) -> None:
        self.replays = self.cells = 0
        self.progressed = False  # since the worker was attached
        self._why_short = why_short
        self._requests: dict[Request, None] = {}  # in order of arrival
        self._submitted: dict[int, Request] = {}
        self._running: list[int] = []
        self._numbers = count(1)
        self._worker: Worker | None = None
        self._context = 0

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def running(self) -> int:
        return sum(number in self._submitted for number in self._running)

    def statuses(self) -> tuple[RequestStatus, ...]:
        return tuple(request.status(running=request.number in self._running) for request in self._requests)

    def add(self, request: Request) -> None:
        self._requests[request] = None
        self.submit_waiting()

    def remove(self, request: Request) -> None:
        self._requests.pop(request, None)
        self._withdraw(request)
        if request.deaths_in_a_row >= DEATHS_THAT_MAKE_A_SUSPECT:
            self.submit_waiting()

    def fail_all(self, error: ServeError) -> None:
        self.detach()
        for request in list(self._requests):
            request.end(error)

    def floors(self) -> list[int]:
        """The contexts that would let requests finish, or at least go on, the largest first."""
        needs = set()
        for request in self._requests:
            left = request.max_tokens - len(request.answer)
            needs.add(request.length + (min(left, ROOM_FOR_AN_OPEN_ANSWER) if request.open_ended else left))
            needs.add(request.length + min(left, 64))
        return sorted(needs, reverse=True)

    def attach(self, worker: Worker, context: int) -> None:
        self._worker, self._context, self.progressed = worker, context, False
        worker.on_step, worker.has_requests = self._on_step, lambda: bool(self._submitted)
        self.submit_waiting()

    def detach(self) -> None:
        """The worker is dead or about to reload. What it had is sent again on the next `attach`."""
        self.replays += len(self._submitted)
        for request in list(self._submitted.values()):
            self._withdraw(request)
        self._worker, self._running, self.cells = None, [], 0

    def worker_died(self, *, of_memory: bool) -> None:
        """A lack of memory is the plan's fault. Any other death may be a request's."""
        present = list(self._submitted.values())
        self.detach()
        for request in () if of_memory else present:
            request.deaths_in_a_row += 1
            request.deaths_alone += len(present) == 1
            if request.deaths_alone >= DEATHS_ALONE:
                self.progressed = True  # the cause is found, so this is no crash loop
                self.replays -= 1
                request.end(PoisonousRequestError("The engine crashed twice on this request alone, so it is refused."))

    def submit_waiting(self) -> None:
        """Suspects go one at a time, until each has made progress or has shown itself."""
        ready = [request for request in self._requests if not request.parked]
        suspects = [request for request in ready if request.deaths_in_a_row >= DEATHS_THAT_MAKE_A_SUSPECT]
        for request in suspects[:1] or ready:
            if not self._worker or request.number is not None or request not in self._requests:
                continue
            if request.length >= self._context:
                request.end(self._outgrown(request))
                continue
            request.number, request.prompt_read = next(self._numbers), 0
            self._submitted[request.number] = request
            limit = min(request.max_tokens, self._context - len(request.prompt.ids))
            self._worker.send(m.Generate(request.number, request.prompt, request.answer, request.sampling, limit))

    def _withdraw(self, request: Request) -> None:
        if request.number in self._submitted and self._worker:
            del self._submitted[request.number]
            self._worker.send(m.Cancel(request.number))
        request.number = None

    def _on_step(self, step: m.Step) -> None:
        self._running, self.cells = step.running, step.cells
        for progress in step.progress:
            if not (request := self._submitted.get(progress.request)):
                continue
            request.advance(progress)
            if progress.finish:
                del self._submitted[progress.request]
                request.end(self._ending(request, progress))
            elif request.parked:
                self._withdraw(request)
            if progress.tokens:
                self.progressed = True
                if request.deaths_in_a_row:
                    request.deaths_in_a_row = 0
                    self.submit_waiting()

    def _ending(self, request: Request, progress: m.Progress) -> Literal["stop", "length"] | ServeError:
        if progress.finish == "length":
            return "length" if len(request.answer) >= request.max_tokens else self._outgrown(request)
        return "stop" if progress.finish == "stop" else BadInputError(progress.error)

    def _outgrown(self, request: Request) -> ContextExceededError:
        return ContextExceededError(
            f"This request has reached {request.length} tokens, but the model's context is now {self._context} tokens."
            f"{self._why_short()}"
        )

"""A model's requests in flight: which of them the worker has, replay, and whom a crash is held against."""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from fitserve.planning.speeds import Speeds
from fitserve.protocol import messages as m
from fitserve.protocol.errors import (
    BadInputError,
    ContextExceededError,
    ModelChangedError,
    PoisonousRequestError,
    ServeError,
    UnavailableError,
)
from fitserve.protocol.status import RequestStatus
from fitserve.supervisor.request import Ending, Request
from fitserve.supervisor.snapshot import Snapshot
from fitserve.worker.process import Worker

CRASHES_ALONE = 2
CRASHES_THAT_MAKE_A_SUSPECT = 2
# Each slot has one more ready to step in. The rest wait here, where choices share a prompt, pictures and a grammar.
SUBMITTED_FOR_EACH_SLOT = 2
STALLED_READER_SECONDS = 5


class _Attached(NamedTuple):
    worker: Worker
    snapshot: Snapshot
    most_submitted: int


class InFlight:
    def __init__(self, on_change: Callable[[], None], speeds: Speeds) -> None:
        self.replays = self.cells = 0
        self.progressed = False  # since the worker was attached
        self.engine_call = asyncio.Lock()  # one at a time, so that a crash points at its cause
        self._on_change, self._speeds = on_change, speeds
        self._requests: dict[Request, None] = {}  # in order of arrival
        self._unread: set[Request] = set()  # ended, with tokens that their readers have yet to take
        self._submitted: dict[int, Request] = {}
        self._running: list[int] = []
        self._numbers = count(1)
        self._attached: _Attached | None = None
        self._longest = 0
        self._ended = asyncio.Event()
        self.coming_context: int | None = None  # while a limit waits, new requests must fit what it will leave

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def queued(self) -> int:
        return len(self._requests) + len(self._unread)

    @property
    def need_the_model(self) -> bool:
        """One whose reader has stalled does not."""
        return any(not request.parked for request in self._requests)

    @property
    def running(self) -> int:
        return sum(number in self._submitted for number in self._running)

    def statuses(self) -> tuple[RequestStatus, ...]:
        loaded = self._attached is not None
        return tuple(each.status(running=each.number in self._running, loaded=loaded) for each in self._requests)

    def floors(self) -> list[int]:
        """The contexts that would let requests finish, or at least go on, the largest first."""
        return sorted({floor for request in self._requests for floor in request.floors}, reverse=True)

    @property
    def needed_context(self) -> int:
        return max((request.needed_context for request in self._requests), default=0)

    async def until_all_fit(self, context: int) -> None:
        self.coming_context = context
        while self.needed_context > context:
            self._ended.clear()
            await self._ended.wait()

    def keep_within(self, context: int) -> None:
        """An open answer then ends with that context, as it would have ended with the longer one."""
        for request in self._requests:
            request.max_tokens = min(request.max_tokens, context - len(request.prompt.ids))

    def note_length(self, tokens: int) -> None:
        self._longest = max(self._longest, tokens)

    def take_longest(self) -> int:
        """The most tokens that any request has had since the last call."""
        longest, self._longest = max([self._longest, *(request.length for request in self._requests)]), 0
        return longest

    def add(self, requests: Sequence[Request]) -> None:
        self._requests |= dict.fromkeys(requests)
        self._submit()

    def changed(self, request: Request) -> None:
        if request.ended:
            self.note_length(request.length)
            self._requests.pop(request, None)
            self._ended.set()
            self._withdraw(request)
            (self._unread.add if request.unread_since else self._unread.discard)(request)
        self._submit()
        self._on_change()

    def drop_stalled_reader(self) -> bool:
        """Make room in the queue. Returns whether there was one."""
        unread = {each: each.unread_since for each in (*self._requests, *self._unread) if each.unread_since}
        oldest = min(unread, key=unread.__getitem__, default=None)
        if oldest is None or time.monotonic() - unread[oldest] < STALLED_READER_SECONDS:
            return False
        oldest.abandon(UnavailableError("This answer was not being read, and other requests needed its place."))
        return True

    def fail_all(self, error: ServeError) -> None:
        self.detach()
        for request in list(self._requests):
            request.end(error)

    def attach(self, worker: Worker, snapshot: Snapshot) -> None:
        assert snapshot.fit, "it has been loaded"
        for request in [each for each in self._requests if each.stamps != snapshot.worker.stamps]:
            request.end(ModelChangedError())
        self._attached = _Attached(worker, snapshot, SUBMITTED_FOR_EACH_SLOT * snapshot.fit.plan.settings.parallel)
        self.progressed, worker.on_step = False, self._on_step
        self._submit()

    def detach(self) -> list[Request]:
        """The worker is dead or about to reload. Returns what it had, which is sent again on the next `attach`."""
        present = list(self._submitted.values())
        for request in present:
            request.interrupted = True
            self._withdraw(request)
        self._attached, self._running, self.cells = None, [], 0
        return present

    def suspect(self, present: Sequence[Request]) -> None:
        """These were in a worker whose crash nothing else explains."""
        for request in present:
            request.crashes += 1
            request.crashes_alone += len(present) == 1
            if request.crashes_alone >= CRASHES_ALONE:
                request.end(PoisonousRequestError("The engine crashed twice on this request alone, so it is refused."))

    def _submit(self) -> None:
        """Suspects go one at a time, until each has made progress or has shown itself."""
        if not (attached := self._attached):
            return
        context, outgrown = attached.snapshot.context, []
        ready = [request for request in self._requests if not request.parked]
        suspects = [request for request in ready if request.crashes >= CRASHES_THAT_MAKE_A_SUSPECT]
        for request in suspects[:1] or ready:
            if request.length >= context:
                outgrown.append(request)
            elif request.number is None and len(self._submitted) < attached.most_submitted:
                request.number, request.prompt_read = next(self._numbers), 0
                self._submitted[request.number] = request
                limit = min(request.max_tokens, context - len(request.prompt.ids))
                attached.worker.send(
                    m.Generate(request.number, request.prompt, request.answer, request.sampling, limit, request.mu)
                )
        if outgrown := [request for request in outgrown if request.number is None]:
            self._attached = None  # each ending would submit again
            for request in outgrown:
                request.end(_outgrown(request, attached.snapshot))
            self._attached = attached
            self._submit()

    def _withdraw(self, request: Request) -> None:
        if request.number in self._submitted and self._attached:
            del self._submitted[request.number]
            self._attached.worker.send(m.Cancel(request.number))
        request.number = None

    def _on_step(self, step: m.Step) -> None:
        if not (attached := self._attached):
            return
        self._running, self.cells = step.running, step.cells
        if step.tally and (fit := attached.snapshot.fit):
            self._speeds.note(step.tally, fit.plan.settings, attached.snapshot.worker)
        for progress in step.progress:
            if not (request := self._submitted.get(progress.request)):
                continue
            cleared = False
            if request.advance(progress):
                self.progressed, cleared = True, request.crashes > 0
                request.crashes = request.crashes_alone = 0
            if request.interrupted and (progress.tokens or progress.finish in ("stop", "length")):
                self.replays, request.interrupted = self.replays + 1, False  # only now has it been carried on
            if progress.finish:
                del self._submitted[progress.request]
                request.end(_ending(request, progress, attached.snapshot))
            elif request.parked:
                self._withdraw(request)
                self.changed(request)
            elif cleared:
                self._submit()


def _ending(request: Request, progress: m.Progress, snapshot: Snapshot) -> Ending:
    if progress.finish == "length":
        return "length" if len(request.answer) >= request.max_tokens else _outgrown(request, snapshot)
    return "stop" if progress.finish == "stop" else BadInputError(progress.error)


def _outgrown(request: Request, snapshot: Snapshot) -> ContextExceededError:
    why = snapshot.why_context_is_short
    return ContextExceededError(snapshot.context, request.length, why, reached="this request has reached")

"""A model's answers in flight: which of them the worker has, their replay, and which a crash is held against."""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from fitserve.fit.settings import Settings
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
from fitserve.protocol.status import Awaited, RequestStatus
from fitserve.supervisor.record.pauses import Pauses
from fitserve.supervisor.record.snapshot import Snapshot
from fitserve.supervisor.requests.answer import Answer, Ending
from fitserve.supervisor.requests.lengths import RecentLengths
from fitserve.supervisor.requests.turns import Turns
from fitserve.worker.process import Worker

CRASHES_THAT_MAKE_A_SUSPECT = 2
MOST_CRASHES_ALONE = 2
STALLED_READER_SECONDS = 5
MOST_TRIES_TO_GROW = 3  # the worker can die while it plans


class _Attached(NamedTuple):
    worker: Worker
    snapshot: Snapshot
    settings: Settings


class InFlight:
    def __init__(self, on_change: Callable[[], None], speeds: Speeds, pauses: Pauses, lengths: RecentLengths) -> None:
        self.replays = 0
        self.recomputed_tokens = 0  # of prompts, for answers that went on after a crash or a refit
        self.cells = 0  # of the KV cache, in use
        self.progressed = False  # since the worker was attached
        self.engine_call = asyncio.Lock()  # one embedding or picture at a time, so that a crash points at its cause
        self.coming_context: int | None = None  # while a limit waits, new requests must fit what it will leave
        self._on_change = on_change
        self._speeds = speeds
        self._answers: dict[Answer, None] = {}  # in order of arrival
        self._unread: set[Answer] = set()  # ended, with tokens that their readers have yet to take
        self._in_worker: dict[int, Answer] = {}
        self._running: list[int] = []  # those of them that have a slot
        self._numbers = count(1)
        self._turns = Turns()
        self._attached: _Attached | None = None
        self._pauses = pauses
        self.lengths = lengths
        self._one_ended = asyncio.Event()

    def __len__(self) -> int:
        return len(self._answers)

    @property
    def queued(self) -> int:
        return len(self._answers) + len(self._unread)

    @property
    def need_the_model(self) -> bool:
        """An answer whose reader has stalled does not."""
        return any(not answer.parked for answer in self._answers)

    @property
    def running(self) -> int:
        return sum(number in self._in_worker for number in self._running)

    def statuses(self) -> tuple[RequestStatus, ...]:
        running = {answer for answer in self._answers if answer.number in self._running}
        slots_taken, cells_taken = len(running), self.cells if running else 0
        statuses = []
        for answer in self._answers:
            awaited = None if answer in running else self._awaited_by(answer, slots_taken, cells_taken)
            if awaited in ("engine", "replay"):
                slots_taken, cells_taken = slots_taken + 1, cells_taken + answer.length
            statuses.append(answer.status(awaited))
        return tuple(statuses)

    def _awaited_by(self, answer: Answer, slots_taken: int, cells_taken: int) -> Awaited:
        """The worker reports an answer only after its first step, so one that lacks nothing may have begun."""
        if answer.parked:
            return "reader"
        if not (attached := self._attached):
            return "replay" if answer.interrupted else "load"
        if answer.length >= attached.settings.context:
            return "context"
        if slots_taken >= attached.settings.parallel:
            return "slot"
        if cells_taken + answer.length > attached.settings.context:
            return "kv_cache"
        return "replay" if answer.interrupted else "engine"

    # The context that they need

    def required_contexts(self) -> list[int]:
        """The contexts that would let answers finish, or at least go on, the largest first."""
        return sorted({context for answer in self._answers for context in answer.required_contexts}, reverse=True)

    @property
    def needed_context(self) -> int:
        return max((answer.needed_context for answer in self._answers), default=0)

    async def until_all_fit(self, context: int) -> None:
        self.coming_context = context
        while self.needed_context > context:
            self._one_ended.clear()
            await self._one_ended.wait()

    def keep_within(self, context: int) -> None:
        """Unless the context can grow, an open answer then ends with it, as it would have ended with the longer one."""
        for answer in self._answers:
            answer.promised_tokens = min(answer.promised_tokens, context - len(answer.prompt.ids))

    def next_to_grow(self) -> Answer | None:
        """An answer that has filled the context. This counts as one of its tries, and ends it if it has none left."""
        if not (attached := self._attached):
            return None
        for answer in list(self._answers):
            if answer.number is None and not answer.parked and answer.length >= attached.settings.context:
                answer.tries_to_grow += 1
                if answer.tries_to_grow <= MOST_TRIES_TO_GROW:
                    return answer
                answer.end(_outgrown(answer, attached.snapshot))
        return None

    @property
    def longest(self) -> int:
        return max((answer.length for answer in self._answers), default=0)

    # Coming and going

    def add(self, choices: Sequence[Answer]) -> None:
        for answer in choices:
            self._turns.join(answer.request)
            self._answers[answer] = None
        self._submit()

    def changed(self, answer: Answer) -> None:
        if answer.ended:
            self.lengths.note(answer.length)
            self._answers.pop(answer, None)
            self._one_ended.set()
            self._withdraw(answer)
            if answer.unread_since:
                self._unread.add(answer)
            else:
                self._unread.discard(answer)
            if self._attached and not self._answers:
                self._pauses.end()
        self._submit()
        self._on_change()

    def drop_stalled_reader(self) -> bool:
        """Make room in the queue. Returns whether there was such a reader."""
        unread = {answer: answer.unread_since for answer in (*self._answers, *self._unread) if answer.unread_since}
        oldest = min(unread, key=unread.__getitem__, default=None)
        if oldest is None or time.monotonic() - unread[oldest] < STALLED_READER_SECONDS:
            return False
        oldest.abandon(UnavailableError("This answer was not being read, and other requests needed its place."))
        return True

    def fail_all(self, error: ServeError) -> None:
        self.detach()
        for answer in list(self._answers):
            answer.end(error)

    # Replay

    def attach(self, worker: Worker, snapshot: Snapshot) -> None:
        """The model is loaded. Answers that were interrupted go on from the tokens that they have."""
        assert snapshot.load, "it has been loaded"
        for answer in list(self._answers):
            if answer.request.stamps != snapshot.worker.stamps:
                answer.end(ModelChangedError())
        self._attached = _Attached(worker, snapshot, snapshot.load.plan.settings)
        self.progressed = False
        worker.on_step = self._on_step
        if not any(answer.interrupted and not answer.parked for answer in self._answers):
            self._pauses.end()
        self._submit()

    def detach(self) -> list[Answer]:
        """The worker is dead or about to reload. Returns what it had, which is sent again on the next `attach`."""
        interrupted = list(self._in_worker.values())
        for answer in interrupted:
            answer.interrupt()
            self.lengths.note(answer.length)
            self._withdraw(answer)
        self._attached = None
        self._running = []
        self.cells = 0
        return interrupted

    def suspect(self, answers: Sequence[Answer]) -> None:
        """These were in a worker whose crash nothing else explains."""
        for answer in answers:
            answer.crashes += 1
            if len(answers) == 1:
                answer.crashes_alone += 1
            if answer.crashes_alone >= MOST_CRASHES_ALONE:
                answer.end(PoisonousRequestError("The engine crashed twice on this request alone, so it is refused."))

    # To and from the worker

    def _submit(self) -> None:
        """Send the worker as many waiting answers as it should have."""
        if not (attached := self._attached):
            return
        slots, context = attached.settings.parallel, attached.settings.context
        unparked = [answer for answer in self._answers if not answer.parked]
        # Suspects go one at a time, until each has made progress or has shown itself.
        sendable = [answer for answer in unparked if answer.number or answer.length < context]
        suspects = [answer for answer in sendable if answer.crashes >= CRASHES_THAT_MAKE_A_SUSPECT]
        waiting = [answer for answer in suspects[:1] or sendable if answer.number is None]
        while answer := self._turns.take_next(waiting, self._in_worker.values(), slots=slots, context=context):
            waiting.remove(answer)
            answer.number = next(self._numbers)
            answer.prompt_read = 0
            self._in_worker[answer.number] = answer
            limit = min(answer.max_tokens, context - len(answer.prompt.ids))
            attached.worker.send(
                m.Generate(answer.number, answer.prompt, answer.ids, answer.sampling, limit, answer.mu, answer.scored)
            )

    def _withdraw(self, answer: Answer) -> None:
        if answer.number in self._in_worker and self._attached:
            del self._in_worker[answer.number]
            self._attached.worker.send(m.Cancel(answer.number))
        answer.number = None

    def _on_step(self, step: m.Step) -> None:
        if not (attached := self._attached):
            return
        self._running = step.running
        self.cells = step.cells
        if step.tally:
            self._speeds.note(step.tally, attached.settings, attached.snapshot.worker)
        for progress in step.progress:
            if answer := self._in_worker.get(progress.request):
                self._advance(answer, progress)

    def _advance(self, answer: Answer, progress: m.Progress) -> None:
        is_cleared = False
        if answer.interrupted and not answer.prompt_read:  # its first report from this load
            self.recomputed_tokens += max(0, min(answer.furthest, len(answer.prompt.ids)) - progress.cached)
        if answer.advance(progress):
            self.progressed = True
            is_cleared = answer.crashes > 0
            answer.crashes = answer.crashes_alone = 0
        if answer.interrupted and (progress.tokens or progress.finish in ("stop", "length")):
            answer.interrupted = False
            self.replays += 1  # only now has it been carried on
            self._pauses.end()

        if progress.finish:
            del self._in_worker[progress.request]
            self._finish(answer, progress)
        elif answer.parked:
            answer.enter("queue")
            self._withdraw(answer)
            self.changed(answer)
        elif is_cleared:
            self._submit()

    def _finish(self, answer: Answer, progress: m.Progress) -> None:
        if progress.finish == "error":
            answer.end(BadInputError(progress.error))
        elif progress.finish == "stop":
            answer.end("stop")
        elif len(answer.ids) >= answer.max_tokens:
            answer.end("length")
        else:  # it has filled the context, and waits for that to grow
            answer.number = None
            answer.interrupt()
            self.changed(answer)


def _outgrown(answer: Answer, snapshot: Snapshot) -> Ending:
    if len(answer.ids) >= answer.promised_tokens:
        return "length"
    context, why = snapshot.context_against(answer.length)
    return ContextExceededError(context, answer.length, why, reached="this request has reached")

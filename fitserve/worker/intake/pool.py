"""The front's side: run calls in intake processes, each within a time and a size, and stop those nobody waits for."""

import asyncio
import pickle
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, cast

import psutil

from fitserve.fit.budget import QUICK_INTAKES, TrafficBounds
from fitserve.fit.sizes import MiB, mib
from fitserve.protocol.errors import BadInputError, UndecodableError
from fitserve.protocol.messages import LENGTH_BYTES
from fitserve.worker.intake.forker import PLAIN, WITH_GRAMMARS

if TYPE_CHECKING:
    from fitserve.worker.intake.calls import Call

T = TypeVar("T")

FORK_SECONDS = 30
LOW_PRIORITY = 10
LOOKS = 4  # at its CPU time, within a lane's seconds
PATIENCE = 5  # times those seconds, for one that gets no CPU
QUICK_STACK = 2 * MiB


@dataclass(frozen=True, kw_only=True)
class Lane:
    call_bytes: float  # the largest call that may start here
    seconds: float  # of CPU time
    is_slow: bool = False  # the last lane, with the most memory and a low priority
    slots: asyncio.Semaphore = field(default_factory=asyncio.Semaphore)


class Lanes:
    """The whole server's queues for intake calls, each with a limit on time and memory.

    A call that outlasts or outgrows one lane goes on to the next, so quick calls never wait behind it.
    """

    def __init__(self, bounds: Callable[[], TrafficBounds]) -> None:
        self.bounds = bounds
        self.quick = (
            Lane(call_bytes=64 * 1024, seconds=1, slots=asyncio.Semaphore(QUICK_INTAKES - 1)),
            Lane(call_bytes=2 * MiB, seconds=2),
        )
        self.slow = Lane(call_bytes=float("inf"), seconds=120, is_slow=True)
        self.idle: list[_Process] = []  # the oldest first; each may have grown as much as one at work
        self._in_quick_lanes = 0

    def for_call_of(self, size: int) -> list[Lane]:
        return [lane for lane in (*self.quick, self.slow) if size <= lane.call_bytes]

    @asynccontextmanager
    async def enter(self, lane: Lane) -> AsyncIterator[None]:
        counted = 0 if lane.is_slow else 1
        async with lane.slots:
            self._in_quick_lanes += counted
            try:
                yield
            finally:
                self._in_quick_lanes -= counted

    def end_surplus_processes(self) -> None:
        while self.idle and self._in_quick_lanes + len(self.idle) > QUICK_INTAKES:
            self.idle.pop(0).kill()


class IntakeGoneError(Exception):
    """The worker, or its forker, has died. That is no fault of the call."""


class _Crash:
    pass


class _Process:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int) -> None:
        self._reader, self._writer, self._process = reader, writer, psutil.Process(pid)
        self._at_birth: int = getattr(self._process.memory_info(), "data", 0)
        self._allowed = 0
        self.owner: Intake | None = None
        self.has_grammars = False
        self._reply: asyncio.Task[object] | None = None

    @property
    def alive(self) -> bool:
        return not self._reader.at_eof()

    @property
    def result(self) -> object:
        return self._reply.result() if self._reply else None

    def allow(self, memory: int, stack: int) -> None:
        if memory == self._allowed or sys.platform != "linux":
            return
        self._allowed = memory
        for kind, size in ((psutil.RLIMIT_DATA, self._at_birth + memory), (psutil.RLIMIT_STACK, stack)):
            with suppress(psutil.Error, ValueError):
                self._process.rlimit(kind, (size, self._process.rlimit(kind)[1]))

    def forget_result(self) -> None:
        self._reply = None

    def send(self, call: bytes) -> None:
        self._reply = asyncio.create_task(self._exchange(call))

    async def work(self, lane: Lane) -> bool:
        """Returns whether it has answered or crashed within the lane's time."""
        assert self._reply, "it has been sent a call"
        with suppress(psutil.Error, ValueError):
            if lane.is_slow:  # the engine's threads spin, so all of them wait for one that loses its core
                self._process.nice(LOW_PRIORITY)
        # Its own CPU time counts, so that a busy machine does not make a quick call look slow.
        started = self._cpu_seconds()
        for _ in range(LOOKS * PATIENCE):
            await asyncio.wait([self._reply], timeout=lane.seconds / LOOKS)
            if self._reply.done() or self._cpu_seconds() - started >= lane.seconds:
                break
        return self._reply.done()

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return float(sum(self._process.cpu_times()[:2]))
        return 0

    async def _exchange(self, call: bytes) -> object:
        try:
            self._writer.write(call)
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES), "little")
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, OSError, RuntimeError):  # the last is uvloop's for a closed transport
            return _Crash()

    def kill(self) -> None:
        if self._reply:
            self._reply.cancel()
        self._writer.transport.abort()
        with suppress(psutil.Error):
            self._process.kill()


class Intake:
    """One worker's intake processes."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._control, self.workers_end = socket.socketpair()
        self._control.setblocking(False)
        self._closed = self._has_grammars = False

    async def run(self, call: "Call[T]") -> T:
        """Raises what the call raises, `BadInputError` if no lane can do it, or `IntakeGoneError`."""
        data, lanes = pickle.dumps(call, pickle.HIGHEST_PROTOCOL), self._lanes
        self._has_grammars |= call.uses_grammars
        process: _Process | None = None
        crashed = False
        try:
            for lane in lanes.for_call_of(len(data)):
                if process and (crashed or lane.slots.locked()):  # it may not work outside a lane
                    process.kill()
                    process = None
                async with lanes.enter(lane):
                    if process is None:
                        process = await self._take(fresh=crashed or lane.is_slow)
                        self._limit(process, lane)
                        process.send(data)
                    else:  # it goes on with the call that it began in the lane before
                        self._limit(process, lane)
                    answered = await process.work(lane)

                result = process.result if answered else None
                # A decoder reports a lack of memory as a damaged picture, which the slow lane's memory may cure.
                crashed = isinstance(result, _Crash) or (isinstance(result, UndecodableError) and not lane.is_slow)
                if answered and not crashed:
                    if not lane.is_slow:  # there it has grown, and lost its priority
                        self._keep(process)
                        process = None
                    if isinstance(result, Exception):
                        raise result
                    return cast(T, result)
        finally:
            if process:
                process.kill()

        self._keep(await self._take(fresh=True))  # raises if the processes only went down with their worker
        most = mib(lanes.bounds().slow_intake)
        problem = f"crashes or needs over {most}" if crashed else f"takes over {lanes.slow.seconds:g} s"
        raise BadInputError(
            f"Reading {call.subject} {problem}. Send less, and avoid very long words, deep nesting and huge images."
        )

    def close(self) -> None:
        self._closed = True
        self._control.close()
        self.workers_end.close()
        for process in self._idle():
            self._lanes.idle.remove(process)
            process.kill()

    def _idle(self) -> list[_Process]:
        return [process for process in self._lanes.idle if process.owner is self]

    def _limit(self, process: _Process, lane: Lane) -> None:
        bounds = self._lanes.bounds()
        if lane.is_slow:
            process.allow(bounds.slow_intake, bounds.slow_stack)
        else:
            process.allow(bounds.quick_intake, QUICK_STACK)
        self._lanes.end_surplus_processes()

    def _keep(self, process: _Process) -> None:
        process.forget_result()
        if self._closed:
            process.kill()
        else:
            self._lanes.idle.append(process)
            self._lanes.end_surplus_processes()

    async def _take(self, *, fresh: bool) -> _Process:
        reusable = [] if fresh else self._idle()
        for process in reversed(reusable):
            self._lanes.idle.remove(process)
            if process.alive and process.has_grammars == self._has_grammars:
                return process
            process.kill()
        has_grammars = self._has_grammars
        process = await self._fork(WITH_GRAMMARS if has_grammars else PLAIN)
        process.owner, process.has_grammars = self, has_grammars
        return process

    async def _fork(self, kind: bytes) -> _Process:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MiB)
        try:
            with theirs:
                socket.send_fds(self._control, [kind], [theirs.fileno()])
            async with asyncio.timeout(FORK_SECONDS):
                return _Process(reader, writer, int.from_bytes(await reader.readexactly(LENGTH_BYTES), "little"))
        except BaseException as error:
            writer.transport.abort()
            if isinstance(error, OSError | asyncio.IncompleteReadError | psutil.Error):
                raise IntakeGoneError from error
            raise

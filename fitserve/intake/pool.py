"""The front's side: run calls in intake processes, each within a time and a size, and stop those nobody waits for."""

import asyncio
import pickle
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, cast

import psutil

from fitserve.errors import BadInputError
from fitserve.fit.sizes import MiB, mib
from fitserve.messages import LENGTH_BYTES

if TYPE_CHECKING:
    from fitserve.intake.calls import Call

T = TypeVar("T")

KEPT_IDLE = 2
FORK_SECONDS = 30
LOW_PRIORITY = 10
LOOKS = 4  # at its CPU time, within a lane's seconds
PATIENCE = 5  # times those seconds, for one that gets no CPU


@dataclass(frozen=True, kw_only=True)
class Lane:
    call_bytes: float  # the largest call that may start here
    seconds: float  # of CPU time
    memory: int
    slots: asyncio.Semaphore = field(default_factory=asyncio.Semaphore)


def new_lanes() -> tuple[Lane, ...]:
    """A call that outlasts or outgrows a lane goes on to the next, so that quick ones never wait behind it."""
    return (
        Lane(call_bytes=64 * 1024, seconds=1, memory=192 * MiB, slots=asyncio.Semaphore(2)),
        Lane(call_bytes=2 * MiB, seconds=2, memory=192 * MiB),
        Lane(call_bytes=float("inf"), seconds=120, memory=640 * MiB),
    )


class IntakeGoneError(Exception):
    """The worker, or its forker, has died. That is no fault of the call."""


class _Crash:
    pass


class _Process:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int) -> None:
        self._reader, self._writer, self._process = reader, writer, psutil.Process(pid)
        self._at_birth: int = getattr(self._process.memory_info(), "data", 0)
        self._allowed = 0
        self._reply: asyncio.Task[object] | None = None

    @property
    def alive(self) -> bool:
        return not self._reader.at_eof()

    @property
    def result(self) -> object:
        return self._reply.result() if self._reply else None

    def send(self, call: bytes) -> None:
        self._reply = asyncio.create_task(self._exchange(call))

    async def work(self, lane: Lane, *, lowly: bool) -> bool:
        """Returns whether it has answered or crashed within the lane's time."""
        assert self._reply, "it has been sent a call"
        with suppress(psutil.Error, ValueError):
            if lane.memory != self._allowed and sys.platform == "linux":
                self._allowed, most = lane.memory, self._process.rlimit(psutil.RLIMIT_DATA)[1]
                self._process.rlimit(psutil.RLIMIT_DATA, (self._at_birth + lane.memory, most))
            if lowly:  # the engine's threads spin, so all of them wait for one that loses its core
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
    """One worker's intake processes. The lanes are the whole server's."""

    def __init__(self, lanes: tuple[Lane, ...]) -> None:
        self._lanes = lanes
        self._control, self.workers_end = socket.socketpair()
        self._control.setblocking(False)
        self._idle: list[_Process] = []
        self._closed = False

    async def run(self, call: "Call[T]") -> T:
        """Raises what the call raises, `BadInputError` if no lane can do it, or `IntakeGoneError`."""
        data = pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
        *quick, last = (lane for lane in self._lanes if len(data) <= lane.call_bytes)
        process: _Process | None = None
        crashed = False
        try:
            for lane in (*quick, last):
                if process and (crashed or lane.slots.locked()):  # it may not work outside a lane
                    process.kill()
                    process = None
                async with lane.slots:
                    if process is None:
                        process = await self._take(fresh=crashed or lane is last)
                        process.send(data)
                    answered = await process.work(lane, lowly=lane is last)
                crashed = answered and isinstance(process.result, _Crash)
                if answered and not crashed:
                    result = process.result
                    if lane is not last:  # there it has grown, and lost its priority
                        self._keep(process)
                        process = None
                    if isinstance(result, Exception):
                        raise result
                    return cast(T, result)
        finally:
            if process:
                process.kill()
        self._keep(await self._take(fresh=True))  # raises if the processes only went down with their worker
        problem = f"crashes or needs over {mib(last.memory)}" if crashed else f"takes over {last.seconds:g} s"
        raise BadInputError(f"Reading {call.subject} {problem}. Send less, and avoid very long words and deep nesting.")

    def close(self) -> None:
        self._closed = True
        self._control.close()
        self.workers_end.close()
        while self._idle:
            self._idle.pop().kill()

    def _keep(self, process: _Process) -> None:
        self._idle.append(process)
        if self._closed or len(self._idle) > KEPT_IDLE:
            self._idle.pop(0).kill()

    async def _take(self, *, fresh: bool) -> _Process:
        while self._idle and not fresh:
            if (process := self._idle.pop()).alive:
                return process
            process.kill()
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MiB)
        try:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            async with asyncio.timeout(FORK_SECONDS):
                return _Process(reader, writer, int.from_bytes(await reader.readexactly(LENGTH_BYTES), "little"))
        except BaseException as error:
            writer.transport.abort()
            if isinstance(error, OSError | asyncio.IncompleteReadError | psutil.Error):
                raise IntakeGoneError from error
            raise

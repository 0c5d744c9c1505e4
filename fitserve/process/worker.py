"""One worker process, as the front sees it."""

import asyncio
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import TypeVar

from fitserve import messages as m
from fitserve.diagnosis.incidents import diagnose
from fitserve.fit.causes import Cause, Failure
from fitserve.process.vitals import Vitals

engine_logger = logging.getLogger("fitserve.engine")

R = TypeVar("R", bound=m.Reply)

KEPT_LOG_LINES = 200
LONGEST_LOG_LINE = 2000
SIGKILL = getattr(signal, "SIGKILL", 9)


class RefusedError(Exception):
    """The worker is fine, but will not do what the call asked."""


class WorkerFailedError(Exception):
    def __init__(self, failure: Failure, *, blameless: bool = False) -> None:
        super().__init__(failure.words)
        self.failure = failure
        self.blameless = blameless  # killed or frozen from outside, so the settings are not at fault


class Worker:
    def __init__(self, process: asyncio.subprocess.Process, hang_seconds: float) -> None:
        self.pid = process.pid
        self.vitals = Vitals(process.pid, hang_seconds)
        self.on_step: Callable[[m.Step], None] = lambda _: None
        self.on_failure: Callable[[WorkerFailedError], None] = lambda _: None
        self.has_requests: Callable[[], bool] = lambda: False
        self._process = process
        self._ids = count(1)
        self._calls: dict[int, asyncio.Future[m.Reply]] = {}
        self._log: deque[str] = deque(maxlen=KEPT_LOG_LINES)
        self._hung = False
        self.death: WorkerFailedError | None = None
        self._life = asyncio.create_task(self._live())

    @classmethod
    async def start(cls, *, verbose: bool, hang_seconds: float) -> "Worker":
        pipe = asyncio.subprocess.PIPE
        command = sys.executable, "-P", "-m", "fitserve.engine", *(["--verbose"] if verbose else [])
        return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe), hang_seconds)

    @property
    def alive(self) -> bool:
        return self.death is None

    async def call(self, call: m.Call, expected: type[R]) -> R:
        if self.death:
            raise self.death
        call.id = next(self._ids)
        self.send(call)  # first, since a call that could not be sent is not owed a reply
        self._calls[call.id] = future = asyncio.get_running_loop().create_future()
        reply = await future  # if we are cancelled the entry stays, since the worker still owes a reply
        if isinstance(reply, expected):
            return reply
        if isinstance(reply, m.Failed):
            raise WorkerFailedError(reply.failure)
        raise RefusedError(reply.reason if isinstance(reply, m.Refused) else f"unexpected {type(reply).__name__}")

    def send(self, message: m.Call | m.Generate | m.Cancel) -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(m.frame(message))

    async def stop(self) -> None:
        """Returns once the process is gone and its memory is free."""
        self.on_failure = lambda _: None
        self._kill()
        await asyncio.shield(self._life)

    def _kill(self) -> None:
        # `Process.kill` may reap the child behind the event loop's back, and lose its exit status.
        if self._process.returncode is None:
            with suppress(OSError):
                os.kill(self.pid, SIGKILL)

    async def _live(self) -> None:
        watchdog = asyncio.create_task(self._watch())
        try:
            await asyncio.gather(self._read_messages(), self._read_log())
        finally:
            watchdog.cancel()
            self._kill()
            self.death = self._explain(await self._process.wait())
            self.on_failure(self.death)
            for future in self._calls.values():
                if not future.done():
                    future.set_exception(self.death)

    async def _read_messages(self) -> None:
        stdout, decoder = self._process.stdout, m.decoder(m.ToFront)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while stdout:
                length = int.from_bytes(await stdout.readexactly(m.LENGTH_BYTES), "little")
                message = decoder.decode(await stdout.readexactly(length))
                self.vitals.heard()
                if isinstance(message, m.Step):
                    self.on_step(message)
                elif future := self._calls.pop(message.id, None):
                    if not future.done():
                        future.set_result(message)
                elif isinstance(message, m.Failed):
                    self.on_failure(WorkerFailedError(message.failure))

    async def _read_log(self) -> None:
        rest = b""
        while self._process.stderr and (data := await self._process.stderr.read(65536)):
            *lines, rest = (rest[-LONGEST_LOG_LINE:] + data).split(b"\n")
            for line in lines:
                if line.endswith(m.LOG_MARK):
                    self._log.clear()
                elif text := line[:LONGEST_LOG_LINE].decode(errors="replace").rstrip():
                    self._log.append(text)
                    engine_logger.debug("%s", text)
        if rest:
            self._log.append(rest[:LONGEST_LOG_LINE].decode(errors="replace"))

    async def _watch(self) -> None:
        while not self._hung:
            await asyncio.sleep(self.vitals.interval)
            self._hung = self.vitals.check(owes_work=bool(self._calls) or self.has_requests())
        self._kill()

    def _explain(self, status: int) -> WorkerFailedError:
        if self._hung:
            return WorkerFailedError(Failure(Cause.UNKNOWN, words="the worker hung and was replaced"), blameless=True)
        if status == -SIGKILL:
            if self.vitals.killed_for_memory():
                return WorkerFailedError(Failure(Cause.OOM_KILLED, "CPU", words="the worker was killed for memory"))
            words = "the worker was killed, with no sign of memory pressure"
            return WorkerFailedError(Failure(Cause.UNKNOWN, words=words), blameless=True)
        failure = diagnose(f"{line}\n" for line in self._log)
        if failure.cause in (Cause.NONE, Cause.UNKNOWN):
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            last_words = " ".join(" ".join(list(self._log)[-3:]).split())[-600:]
            failure = Failure(Cause.UNKNOWN, words=f"the worker exited with {how}. {last_words}".strip())
        return WorkerFailedError(failure)

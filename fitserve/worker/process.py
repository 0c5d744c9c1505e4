"""One worker process, as the front sees it."""

import asyncio
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fitserve.diagnosis.incidents import diagnose_worker
from fitserve.fit.causes import Blame, Cause, Failure
from fitserve.fit.memory import HOST
from fitserve.protocol import messages as m
from fitserve.worker.drafting_flag import DraftingFlag
from fitserve.worker.visible_gpus import EVERY_CARD, CardView, in_usual_names, with_usual_names
from fitserve.worker.watchdog import Health, Watchdog

logger, engine_logger = logging.getLogger("fitserve"), logging.getLogger("fitserve.engine")

R = TypeVar("R", bound=m.Reply)

ENGINE_COMMAND = (sys.executable, "-P", "-m", "fitserve.engine")
KEPT_LOG_LINES = 200
LONGEST_LOG_LINE = 2000
LAST_WORDS_SECONDS = 1
EXIT_SECONDS = 10  # a process that is stuck in a driver outlives SIGKILL
SIGKILL = getattr(signal, "SIGKILL", 9)
BUFFERS = {Cause.WEIGHTS: "weights", Cause.KV_CACHE: "cache", Cause.COMPUTE: "compute"}
SIGNAL_NAMES = {member.value: member.name for member in signal.Signals}
BUILT_ELSEWHERE = (
    "the engine used an instruction that this CPU lacks (SIGILL), as when it was compiled on another machine. "
    "Install it again here, with CMAKE_ARGS=-DGGML_NATIVE=OFF if it must run on both"
)


class RefusedError(Exception):
    """The worker is fine, but will not do what the call asked."""


class WorkerFailedError(Exception):
    def __init__(self, failure: Failure, *, outside: bool = False, held_requests: bool = False) -> None:
        super().__init__(failure.words)
        self.failure = failure
        self.outside = outside  # killed or frozen, so neither the settings nor a request is at fault
        self.held_requests = held_requests


class Worker:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        hang_seconds: float,
        view: CardView,
        on_failure: Callable[[], None],
        drafting: DraftingFlag,
    ) -> None:
        self.pid, self.view = process.pid, view
        self.on_step: Callable[[m.Step], None] = lambda _: None
        self.failure: WorkerFailedError | None = None  # once set, it is of no more use
        self._process, self._on_failure = process, on_failure
        self._drafting = drafting
        self._watchdog, self._health = Watchdog(process.pid, hang_seconds), Health.WELL
        self._ids = count(1)
        self._calls: dict[int, tuple[type[m.Call], asyncio.Future[m.Reply]]] = {}
        self._orders = 0  # how many `Generate` and `Cancel` messages it was sent
        self._settled: int | None = 0
        self._log: deque[str] = deque(maxlen=KEPT_LOG_LINES)
        self._local_devices: list[str] = []
        self._heard: asyncio.Queue[Failure] = asyncio.Queue()  # what stderr says of each `Failed`
        self._life = asyncio.create_task(self._live())

    @classmethod
    async def start(
        cls,
        view: CardView = EVERY_CARD,
        *,
        verbose: bool,
        hang_seconds: float,
        command: Sequence[str] = ENGINE_COMMAND,
        descriptors: Sequence[int] = (),
        on_failure: Callable[[], None] = lambda: None,
        serves: bool = False,
    ) -> "Worker":
        flags = ["--verbose"] if verbose else []
        if view.cards:
            flags.append(f"--cards={','.join(view.cards)}")
        pipe = asyncio.subprocess.PIPE
        env = {**os.environ, **view.environment(os.environ)}
        drafting = DraftingFlag()
        try:
            if serves:
                drafting.open()
                descriptors = [*descriptors, *drafting.descriptors]
                flags.append(f"--drafting-flag={','.join(map(str, drafting.descriptors))}")
            process = await asyncio.create_subprocess_exec(
                *command, *flags, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=descriptors, env=env
            )
        except OSError as error:
            drafting.close()
            failure = Failure(Cause.UNKNOWN, words=f"a worker could not be started: {error}")
            raise WorkerFailedError(failure, outside=True) from error
        return cls(process, hang_seconds, view, on_failure, drafting)

    @property
    def stalled(self) -> bool:
        return self._health is not Health.WELL

    def expect(self, *, serving: bool, only_gpus: bool = False, uses_nodes: bool = False) -> None:
        """Say what it is about to do, which decides how long it may be silent."""
        self._watchdog.expect(serving=serving, only_gpus=only_gpus, uses_nodes=uses_nodes)

    async def call(self, call: m.Call, expected: type[R]) -> R:
        if self.failure:
            raise self.failure
        call.id = next(self._ids)
        self._write(call)  # first, since a call that could not be sent is not owed a reply
        future: asyncio.Future[m.Reply] = asyncio.get_running_loop().create_future()
        self._calls[call.id] = type(call), future
        reply = await future  # if we are cancelled the entry stays, since the worker still owes a reply
        if isinstance(reply, expected):
            return reply
        if isinstance(reply, m.Failed):
            raise WorkerFailedError(reply.failure)
        raise RefusedError(reply.reason if isinstance(reply, m.Refused) else f"unexpected {type(reply).__name__}")

    def send(self, order: m.Generate | m.Cancel) -> None:
        self._orders += 1
        self._write(order)

    def fail(self, failure: Failure, *, outside: bool = False) -> None:
        """Take it out of use, and fail the calls that it owes. Only its first failure counts."""
        if self.failure is None:
            has_clients_call = any(kind in m.CLIENTS_CALLS for kind, _ in self._calls.values())
            held_requests = self._has_requests or has_clients_call
            drafter = self._drafting.take()
            self._drafting.close()
            if drafter and not outside and failure.can_blame(Blame.DRAFTER):
                failure = Failure(drafter, words=f"while the {drafter} computed, {failure.words}")
            self.failure = WorkerFailedError(failure, outside=outside, held_requests=held_requests)
            for _, future in self._calls.values():
                if not future.done():
                    future.set_exception(self.failure)
            self._on_failure()

    async def fail_unless_dying(self, failure: Failure) -> None:
        """Fail it, unless it is about to die, since its death would name the real cause."""
        await asyncio.wait([self._life], timeout=LAST_WORDS_SECONDS)
        self.fail(failure, outside=True)

    async def stop(self) -> None:
        """Returns once the process is gone and its memory is free."""
        self.fail(Failure(Cause.NONE, words="the worker was stopped"), outside=True)
        self._kill()
        await asyncio.wait([self._life], timeout=EXIT_SECONDS)

    @property
    def _has_requests(self) -> bool:
        """Until it reports that it has nothing left to do after the last order that we sent."""
        return self._settled != self._orders

    def _write(self, message: m.Call | m.Generate | m.Cancel) -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(m.frame(message))

    def _kill(self) -> None:
        # `Process.kill` may reap the child behind the event loop's back, and lose its exit status.
        if self._process.returncode is None:
            with suppress(OSError):
                os.kill(self.pid, SIGKILL)

    async def _live(self) -> None:
        messages, log = asyncio.create_task(self._read_messages()), asyncio.create_task(self._read_log())
        watchdog = asyncio.create_task(self._watch())
        try:
            await asyncio.wait([messages, watchdog], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([log], timeout=LAST_WORDS_SECONDS)  # a child of its own may hold the pipes open
        finally:
            for task in (messages, log, watchdog):
                task.cancel()
            self._kill()
        status = self._process.returncode
        failure, outside = self._explain(await self._process.wait() if status is None else status)
        self.fail(failure, outside=outside)

    async def _read_messages(self) -> None:
        stdout, decoder = self._process.stdout, m.decoder(m.ToFront)
        try:
            while stdout:
                length = int.from_bytes(await stdout.readexactly(m.LENGTH_BYTES), "little")
                message = decoder.decode(await stdout.readexactly(length))
                if isinstance(message, m.Failed):
                    message.failure = await self._with_stderr(message.failure)
                self._receive(message)
        except msgspec.DecodeError as error:
            self.fail(Failure(Cause.UNKNOWN, words=f"the worker's message makes no sense: {error}"))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass

    async def _with_stderr(self, failure: Failure) -> Failure:
        """Correct a failure by what stderr says. Vulkan writes there, past the worker's log callback."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORDS_SECONDS):
                heard = await self._heard.get()
                unexplained = failure.cause in (Cause.UNKNOWN, Cause.NOT_MEMORY) and heard.out_of_memory
                if unexplained or (heard.cause is Cause.BUFFER_LIMIT and failure.out_of_memory):
                    failure = replace(heard, buffer=BUFFERS.get(failure.cause))
        return self._renamed(failure)

    def _renamed(self, failure: Failure) -> Failure:
        spoken_by_us = failure.cause is Cause.SPILL
        return failure if spoken_by_us else with_usual_names(failure, self.view, self._local_devices)

    def _diagnose_log(self) -> Failure:
        return diagnose_worker(f"{line}\n" for line in self._log)

    def _receive(self, message: m.ToFront) -> None:
        if isinstance(message, m.Notice):
            logger.warning("%s", message.text)
            return
        if isinstance(message, m.Step):
            if message.progress or not message.running:  # steps that advance nothing are no sign of life
                self._watchdog.progressed()
            self._settled = message.settled
            self.on_step(message)
            return
        is_survey_between_steps = isinstance(message, m.Surveyed) and self._settled is None
        if not is_survey_between_steps:  # which is no sign of life either
            self._watchdog.progressed()
        if isinstance(message, m.Surveyed):
            self._local_devices = [device.name for device in message.devices if not device.endpoint]
        kind, future = self._calls.get(message.id, (None, None))
        in_service = kind in (None, *m.CLIENTS_CALLS)
        if in_service and isinstance(message, m.Failed) and message.failure.cause is not Cause.NONE:
            self.fail(message.failure)
        self._calls.pop(message.id, None)
        if future and not future.done():
            future.set_result(message)

    async def _read_log(self) -> None:
        rest = b""
        while self._process.stderr and (data := await self._process.stderr.read(65536)):
            *lines, rest = (rest[-LONGEST_LOG_LINE:] + data).split(b"\n")
            for line in lines:
                if line.endswith(m.LOG_MARK):
                    self._log.clear()
                elif line.endswith(m.FAILURE_MARK):
                    self._heard.put_nowait(self._diagnose_log())
                elif text := line[:LONGEST_LOG_LINE].decode(errors="replace").rstrip():
                    self._log.append(text)
                    if engine_logger.isEnabledFor(logging.DEBUG):
                        engine_logger.debug("%s", in_usual_names(text, self.view))
        if rest:
            self._log.append(rest[:LONGEST_LOG_LINE].decode(errors="replace"))

    async def _watch(self) -> None:
        while self._health in (Health.WELL, Health.STALLED) and self._process.returncode is None:
            await asyncio.sleep(self._watchdog.interval)
            # It owes a word even on requests that were cancelled, or impatient clients would hide a hang.
            self._health = self._watchdog.check(owes_work=bool(self._calls) or self._has_requests)
        if self._process.returncode is None:
            self.fail(Failure(Cause.UNKNOWN, words="the worker hung"), outside=self._health is Health.FROZEN)
            self._kill()

    def _explain(self, status: int) -> tuple[Failure, bool]:
        """Why it exited, and whether that came from outside."""
        if status == -SIGKILL:
            if self._watchdog.killed_for_memory():
                return Failure(Cause.OOM_KILLED, HOST, words="the worker was killed for memory"), False
            return Failure(Cause.UNKNOWN, words="the worker was killed, with no sign of memory pressure"), True
        failure = self._renamed(self._diagnose_log())
        if failure.cause in (Cause.NONE, Cause.UNKNOWN):
            how = f"signal {SIGNAL_NAMES.get(-status, -status)}" if status < 0 else f"status {status}"
            what = BUILT_ELSEWHERE if status == -signal.SIGILL else f"the worker exited with {how}"
            last_words = " ".join(in_usual_names("\n".join(list(self._log)[-3:]), self.view).split())[-600:]
            failure = Failure(Cause.UNKNOWN, words=f"{what}. {last_words}".strip())
        return failure, False

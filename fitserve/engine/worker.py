"""The worker's loop: answer the front's calls, and step while there are requests."""

import os
import sys
import threading
import time
import traceback
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from fitserve.engine import plan_calls
from fitserve.engine.binding.library import EngineError
from fitserve.engine.channel import Channel, Report
from fitserve.engine.cpp_maps import LAYOUT
from fitserve.engine.device_calls import DeviceCalls
from fitserve.engine.devices import Devices
from fitserve.engine.embedding import embed
from fitserve.engine.found_template import with_found_template
from fitserve.engine.log import engine_log
from fitserve.engine.model import Model, NotLoadedError
from fitserve.engine.model_file import ModelFile
from fitserve.engine.sampling import BadLogitsError
from fitserve.engine.scheduler import Scheduler
from fitserve.engine.sequence import Sequence
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.plan import EngineRefusesError, NoFitError
from fitserve.protocol import messages as m
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.file_stamps import overwritten

T = TypeVar("T")
C = TypeVar("C", bound=m.Call)

BAD_OUTPUT = Failure(Cause.BAD_OUTPUT, words="the model's output is not finite (NaN or infinity)")
OUT_OF_RAM = Failure(Cause.RUNTIME_OOM, "CPU", words="the worker could not allocate host memory")
HEARTBEAT_SECONDS = 0.1
TALLY_SECONDS = 1.0


class Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._inbox: SimpleQueue[m.ToWorker | None] = SimpleQueue()  # None only wakes the loop
        self._helpers = ThreadPoolExecutor(2)  # for pictures, grammars and the disk, which must not hold up decoding
        self._helping: set[Future[Any]] = set()
        self._preparing: dict[int, Future[Sequence]] = {}
        self._report = Report()
        self._device_calls: DeviceCalls | None = None
        self._opened: Model | None = None
        self._first_file: ModelFile | None = None
        self._warn_once = cache(lambda text: channel.send(m.Notice(text)))
        self._orders, self._tallied = 0, 0.0
        self._settled: int | None = 0  # as last reported

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            watch = self._opened.spill_watch if self._opened else None
            if watch and not watch.seconds_left:
                self._in_service(watch.look)
            scheduler = self._scheduler
            if self._inbox.empty() and scheduler and scheduler.busy:
                self._step(scheduler)
                continue
            if self._inbox.empty() and (self._helping or self._settled != self._orders):
                self._send_report()
            # While only helpers work, reports show that this thread is not stuck.
            waits = [HEARTBEAT_SECONDS if self._helping else watch.seconds_left if watch else None]
            waits.append(self._tend_archive(busy=self._settled != self._orders or not self._inbox.empty()))
            with suppress(Empty):
                self._handle(self._inbox.get(timeout=min((each for each in waits if each is not None), default=None)))

    def _tend_archive(self, *, busy: bool) -> float | None:
        if not (self._opened and self._opened.archive and self._scheduler):
            return None
        self._check_files()
        return self._opened.archive.tend(busy=busy)

    def _listen(self) -> None:
        try:
            for message in self._channel.messages():
                self._inbox.put(message)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)  # the decode thread may be deep in the engine

    @property
    def _model(self) -> Model:
        if self._opened is None:
            raise NotLoadedError
        return self._opened

    @property
    def _scheduler(self) -> Scheduler | None:
        return self._opened.scheduler if self._opened else None

    def _handle(self, message: m.ToWorker | None) -> None:
        self._orders += isinstance(message, m.Generate | m.Cancel)
        match message:
            case None:
                self._helping = {future for future in self._helping if not future.done()}
                for request in [request for request, future in self._preparing.items() if future.done()]:
                    self._enqueue(request, self._preparing.pop(request).result)
            case m.Generate():
                archive = self._opened.archive if self._opened else None
                entry, sampling = archive.better_entry(message) if archive else None, message.sampling
                if entry or sampling.grammar or sampling.dry_multiplier or message.prompt.pictures:
                    self._preparing[message.request] = self._help(lambda: self._model.sequence(message, entry))
                else:
                    self._enqueue(message.request, lambda: self._model.sequence(message))
            case m.Cancel():
                if preparing := self._preparing.pop(message.request, None):
                    preparing.cancel()
                if scheduler := self._scheduler:
                    scheduler.requests.cancel(message.request)
            case m.SplitPicture():
                self._help(lambda: self._answer(message, self._split)).add_done_callback(_exit_on_bug)
            case _:
                self._answer(message, self._use_engine)
                engine_log.forget()

    def _help(self, work: Callable[[], T]) -> Future[T]:
        future = self._helpers.submit(work)
        self._helping.add(future)
        future.add_done_callback(lambda _: self._inbox.put(None))
        return future

    def _enqueue(self, request: int, prepared: Callable[[], Sequence]) -> None:
        if scheduler := self._scheduler:  # otherwise a step has failed, and the front will send it again
            try:
                scheduler.requests.waiting.append(prepared())
            except BadInputError as error:
                self._report.add([m.Progress(request, 0, 0, [], "error", str(error))])
                self._send_report()

    def _step(self, scheduler: Scheduler) -> None:
        was_writing, running = scheduler.only_writing, len(scheduler.requests.running)
        stepped = self._in_service(lambda: self._report.add(scheduler.step()))
        if stepped and not (self._report.can_wait() and was_writing and scheduler.only_writing):
            self._send_report()
        if len(scheduler.requests.running) != running or not scheduler.busy:
            self._tend_archive(busy=True)

    def _in_service(self, work: Callable[[], None]) -> bool:
        """False if it failed, after which every request is dropped."""
        try:
            work()
        except (EngineError, BadLogitsError, MemoryError) as error:
            self._send_report()
            self._preparing.clear()
            self._model.scheduler = self._model.spill_watch = self._model.archive = None
            self._channel.send(_failed(error))
            return False
        return True

    def _send_report(self) -> None:
        scheduler, progress = self._scheduler, self._report.take()
        if progress:
            self._check_files()
        running = [sequence.request for sequence in scheduler.requests.running] if scheduler else []
        self._settled = None if self._preparing or (scheduler and scheduler.busy) else self._orders
        cells = scheduler.cache.cells(busy_only=True) if scheduler else 0
        is_due = time.monotonic() - self._tallied > TALLY_SECONDS or any(each.finish for each in progress)
        if tally := scheduler.guesser.take_tally() if scheduler and is_due else None:
            self._tallied = time.monotonic()
        self._channel.send(m.Step(progress, running, cells, self._settled, tally))

    def _check_files(self) -> None:
        """Mapped weights change with their file, so nothing that was computed since may reach a client."""
        if paths := overwritten(self._model.stamps):
            print(f"{paths[0]} was overwritten", file=sys.stderr, flush=True)
            os._exit(1)

    def _answer(self, call: C, handler: Callable[[C], m.Reply]) -> None:
        reply: m.Reply
        try:
            reply = handler(call)
        except (BadInputError, NoFitError, EngineRefusesError) as error:
            reply = m.Refused(reason=str(error))
        except (NotLoadedError, EngineError, BadLogitsError, MemoryError) as error:
            reply = _failed(error)
        reply.id = call.id
        self._channel.send(reply)

    def _split(self, call: m.SplitPicture) -> m.Reply:
        return m.Split(ids=array("i", self._model.split(call.data)[0]))

    def _open(self, call: m.Open, devices: Devices) -> m.Reply:
        if self._opened:
            self._opened.close(keep=self._first_file)
            self._opened = None
        model = self._opened = Model(call.files, devices, call.threads, pooling=call.pooling, like=self._first_file)
        self._first_file = self._first_file or model.file
        info = replace(model.file.info(model.shape), adapters=call.files.adapters)
        if call.chat_template:
            info = replace(info, chat_template=call.chat_template, tool_template=None)
        elif not (info.chat_template or info.tool_template or info.shape.embedding):
            info = with_found_template(info, model.file.vocabulary.special_texts, call.files.ollama_template)
        if call.intake is not None:
            from fitserve.worker.intake.forker import start_forker  # only a server needs it, and Windows cannot fork

            start_forker(call.intake, info, model.file.vocabulary, model.check_grammar)
        return m.Opened(info=info, can_estimate=LAYOUT is not None)

    def _load(self, call: m.Load) -> m.Reply:
        memory = self._model.load(call.settings)
        self._model.grammar_bytes = call.grammar_bytes // call.settings.parallel
        if call.disk_cache:
            self._model.use_disk(call.disk_cache, self._warn_once, wake=lambda: self._inbox.put(None))
        return m.Measured(memory=memory)

    def _catch_up(self, deadline: float) -> m.Reply:
        self._check_files()
        while (archive := self._model.archive) and time.monotonic() < deadline and (writing := archive.catch_up()):
            wait([writing], HEARTBEAT_SECONDS)
            self._send_report()
        return m.Done()

    def _use_engine(self, call: m.Call) -> m.Reply:
        self._device_calls = self._device_calls or DeviceCalls()
        if isinstance(call, m.Touch) and self._opened:
            self._opened.forget_stand_ins()
        if isinstance(call, m.AboutDevices):
            return self._device_calls.answer(call, self._opened.held if self._opened else ())
        match call:
            case m.Open():
                return self._open(call, self._device_calls.devices)
            case m.TryHead() | m.MeasureBandwidth() | m.MakePlan() | m.ChooseVictims() | m.DryRun():
                return plan_calls.answer(call, self._model)
            case m.Load() | m.Unload():
                self._preparing.clear()
                self._report.take()
                self._model.unload()
                return self._load(call) if isinstance(call, m.Load) else m.Done()
            case m.CatchUp():
                return self._catch_up(time.monotonic() + call.seconds)
            case m.StartHead():
                return m.Measured(memory=self._model.start_head())
            case m.ProveDrafts():
                return m.Measured(memory=self._model.prove_guesses())
            case m.Embed():
                if self._model.context is None:
                    raise NotLoadedError
                vectors = embed(self._model.context, call.inputs)
                self._check_files()
                return m.Embedded(vectors=vectors)
        raise TypeError(f"no handler for {type(call).__name__}")


def _failed(error: Exception) -> m.Failed:
    engine_log.mark_failure()
    if isinstance(error, NotLoadedError):
        return m.Failed(failure=Failure(Cause.NONE))
    if isinstance(error, EngineError):
        return m.Failed(failure=error.failure)
    return m.Failed(failure=BAD_OUTPUT if isinstance(error, BadLogitsError) else OUT_OF_RAM)


def _exit_on_bug(future: Future[None]) -> None:
    """A call that never gets its reply would wait for ever; a dead worker is replaced."""
    if error := future.exception():
        traceback.print_exception(error)
        os._exit(1)

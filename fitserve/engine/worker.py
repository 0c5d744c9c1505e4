"""The worker's loop: answer the front's calls, and step while there are requests."""

import os
import threading
import traceback
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import NoReturn

from fitserve import messages as m
from fitserve.engine.channel import Channel, Report
from fitserve.engine.cpp_maps import LAYOUT
from fitserve.engine.devices import Devices
from fitserve.engine.embedding import embed
from fitserve.engine.library import (
    BadInputError,
    EngineError,
    backend_names,
    engine_build,
    engine_source,
    start_backends,
)
from fitserve.engine.log import engine_log
from fitserve.engine.model import Model, NotLoadedError
from fitserve.engine.sampling import BadLogitsError
from fitserve.engine.scheduler import Scheduler
from fitserve.engine.sequence import Sequence
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.plan import EngineRefusesError, NoFitError
from fitserve.fit.planner import make_plan

BAD_OUTPUT = Failure(Cause.BAD_OUTPUT, words="the model's output is not finite (NaN or infinity)")
OUT_OF_RAM = Failure(Cause.RUNTIME_OOM, "CPU", words="the worker could not allocate host memory")


class Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._inbox: SimpleQueue[m.ToWorker | None] = SimpleQueue()  # None only wakes the loop
        self._helpers = ThreadPoolExecutor(4)  # for what must not hold up decoding
        self._preparing: dict[int, Future[Sequence]] = {}
        self._report = Report()
        self._devices: Devices | None = None
        self._opened: Model | None = None
        self._cancelled = False

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            scheduler = self._opened and self._opened.scheduler
            if self._inbox.empty() and scheduler and (scheduler.busy or self._cancelled):
                self._step(scheduler)
            else:
                self._handle(self._inbox.get())

    def _listen(self) -> None:
        try:
            for message in self._channel.messages():
                if isinstance(message, m.Tokenize | m.Detokenize | m.CheckGrammar):
                    self._helpers.submit(self._answer, message, self._read_text).add_done_callback(_exit_on_bug)
                else:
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

    def _handle(self, message: m.ToWorker | None) -> None:
        match message:
            case None:
                for request in [request for request, future in self._preparing.items() if future.done()]:
                    self._enqueue(request, self._preparing.pop(request).result)
            case m.Generate() if message.sampling.grammar or message.prompt.pictures:
                self._preparing[message.request] = self._helpers.submit(self._model.sequence, message)
                self._preparing[message.request].add_done_callback(lambda _: self._inbox.put(None))
            case m.Generate():
                self._enqueue(message.request, lambda: self._model.sequence(message))
            case m.Cancel():
                self._preparing.pop(message.request, None)
                if scheduler := self._model.scheduler:
                    scheduler.requests.cancel(message.request)
                    self._cancelled = True
            case _:
                self._answer(message, self._use_engine)
                engine_log.forget()

    def _enqueue(self, request: int, prepared: Callable[[], Sequence]) -> None:
        if scheduler := self._model.scheduler:  # otherwise a step has failed, and the front will send it again
            try:
                scheduler.requests.waiting.append(prepared())
            except BadInputError as error:
                self._report.add([m.Progress(request, 0, 0, [], "error", str(error))])
                self._send_report(scheduler)

    def _step(self, scheduler: Scheduler) -> None:
        was_writing = scheduler.only_writing
        try:
            self._report.add(scheduler.step())
        except (EngineError, BadLogitsError, MemoryError) as error:
            self._send_report(scheduler)
            self._preparing.clear()
            self._model.scheduler = None
            self._channel.send(m.Failed(failure=_failure_of(error)))
            return
        if not (self._report.can_wait() and was_writing and scheduler.only_writing):
            self._send_report(scheduler)

    def _send_report(self, scheduler: Scheduler) -> None:
        running = [sequence.request for sequence in scheduler.requests.running]
        self._channel.send(m.Step(self._report.take(), running, scheduler.cache.cells(busy_only=True)))
        self._cancelled = False

    def _answer(self, call: m.Call, handler: Callable[[m.Call], m.Reply]) -> None:
        reply: m.Reply
        try:
            reply = handler(call)
        except (BadInputError, NoFitError, EngineRefusesError) as error:
            reply = m.Refused(reason=str(error))
        except NotLoadedError:
            reply = m.Failed(failure=Failure(Cause.NONE))
        except (EngineError, BadLogitsError, MemoryError) as error:
            reply = m.Failed(failure=_failure_of(error))
        reply.id = call.id
        self._channel.send(reply)

    def _read_text(self, call: m.Call) -> m.Reply:
        match call:
            case m.Tokenize():
                return m.Tokenized(ids=array("i", self._model.tokenize(call.parts, add_special=call.add_special)))
            case m.Detokenize():
                return m.Detokenized(pieces=list(map(self._model.file.vocabulary.piece, call.ids)))
            case m.CheckGrammar():
                self._model.grammars.constraint(call.grammar, [])
        return m.Done()

    def _use_engine(self, call: m.Call) -> m.Reply:
        if self._devices is None:
            start_backends()
            self._devices = Devices()
        match call:
            case m.Open():
                self._opened = Model(call.files, self._devices, call.threads)
                return m.Opened(info=self._model.file.info(self._model.shape), can_estimate=LAYOUT is not None)
            case m.Survey():
                if call.assumed:
                    self._devices.assume(call.assumed)
                devices = self._devices.survey(call.nodes, self._opened.held if self._opened else (), trial=call.trial)
                return m.Surveyed(
                    engine=engine_build(), engine_source=engine_source(), backends=backend_names(), devices=devices
                )
            case m.MakePlan():
                model = self._model
                return m.Planned(plan=make_plan(call.wish, model.shape, call.budget, call.ceilings, model.dry_run))
            case m.DryRun():
                return m.Measured(memory=self._model.dry_run(call.settings))
            case m.Load() | m.Unload():
                self._preparing.clear()
                self._report.take()
                self._model.unload()
                return m.Measured(memory=self._model.load(call.settings)) if isinstance(call, m.Load) else m.Done()
            case m.Embed():
                if self._model.context is None:
                    raise NotLoadedError
                return m.Embedded(vectors=embed(self._model.context, call.inputs))
            case m.OfferDevices():
                self._devices.offer(call.endpoint, call.devices, call.threads)
                raise BadInputError(f"the engine could not serve its devices on {call.endpoint}")
        raise TypeError(f"no handler for {type(call).__name__}")


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, EngineError):
        return error.failure
    return BAD_OUTPUT if isinstance(error, BadLogitsError) else OUT_OF_RAM


def _exit_on_bug(future: Future[None]) -> None:
    """A call that never gets its reply would wait for ever; a dead worker is replaced."""
    if error := future.exception():
        traceback.print_exception(error)
        os._exit(1)

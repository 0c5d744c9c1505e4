"""The worker's loop: answer the front's calls, and step the scheduler while there are requests.

One thread calls the engine. Another reads the front's messages, and helpers do what must not hold up decoding.
"""

import os
import sys
import threading
import time
import traceback
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, cached_property, partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar

from fitserve.engine.binding import cpp_maps, probes
from fitserve.engine.binding.devices import Devices, start_backends
from fitserve.engine.binding.library import EngineError
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.weights import ModelFile
from fitserve.engine.channel import Channel, PendingProgress
from fitserve.engine.decode.sampling import BadLogitsError
from fitserve.engine.decode.scheduler import Scheduler
from fitserve.engine.decode.sequence import Sequence
from fitserve.engine.model import Model, NotLoadedError
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import Memory
from fitserve.fit.plan import EngineRefusesError, NoFitError
from fitserve.fit.sharing import choose_victims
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
    """One process, which holds at most one model."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._inbox: SimpleQueue[m.ToWorker | None] = SimpleQueue()  # None only wakes the loop
        self._warn_once = cache(lambda text: channel.send(m.Notice(text)))

        self._opened: Model | None = None
        self._first_file: ModelFile | None = None  # later files borrow its vocabulary
        self._filling = probes.Buffers()

        self._helpers = ThreadPoolExecutor(2)  # for pictures, grammars and the disk
        self._helping: set[Future[Any]] = set()
        self._preparing: dict[int, Future[Sequence]] = {}  # by request

        self._progress = PendingProgress()
        self._orders = 0  # how many `Generate` and `Cancel` have come
        self._settled: int | None = 0  # as last reported
        self._last_tally = 0.0

    @cached_property
    def _backends(self) -> tuple[m.Started, Devices]:
        """Start the backends at the first call, so that a failure has a reply to go into."""
        return start_backends(), Devices()

    @property
    def _model(self) -> Model:
        if self._opened is None:
            raise NotLoadedError
        return self._opened

    @property
    def _scheduler(self) -> Scheduler | None:
        return self._opened.scheduler if self._opened else None

    # The loop

    def run(self) -> NoReturn:
        """Messages go first, then steps. With neither, it waits."""
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self._look_for_spill()
            scheduler = self._scheduler
            if scheduler and scheduler.busy and self._inbox.empty():
                self._step(scheduler)
            else:
                self._take_message()

    def _listen(self) -> None:
        try:
            for message in self._channel.messages():
                self._inbox.put(message)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)  # the decode thread may be deep in the engine

    def _wake(self) -> None:
        self._inbox.put(None)

    def _take_message(self) -> None:
        """Handle the next message, or return when something else is due."""
        # While only helpers work, reports show that this thread is not stuck.
        if self._inbox.empty() and (self._helping or self._settled != self._orders):
            self._report()

        deadlines = []
        if self._helping:
            deadlines.append(HEARTBEAT_SECONDS)
        elif self._opened and self._opened.spill_watch:
            deadlines.append(self._opened.spill_watch.seconds_left)
        until_write = self._write_to_disk(busy=self._settled != self._orders or not self._inbox.empty())
        if until_write is not None:
            deadlines.append(until_write)
        try:
            message = self._inbox.get(timeout=min(deadlines, default=None))
        except Empty:
            return
        self._handle(message)

    def _handle(self, message: m.ToWorker | None) -> None:
        match message:
            case None:
                self._collect_helpers()
            case m.Generate():
                self._orders += 1
                self._generate(message)
            case m.Cancel():
                self._orders += 1
                self._cancel(message.request)
            case m.SplitMedia():
                self._help(lambda: self._reply(message, self._split_media)).add_done_callback(_exit_on_bug)
            case _:
                self._reply(message, self._answer)
                engine_log.forget()

    def _step(self, scheduler: Scheduler) -> None:
        was_only_decoding = scheduler.only_decoding
        running_before = len(scheduler.requests.running)
        try:
            self._progress.add(scheduler.step())
        except (EngineError, BadLogitsError, MemoryError) as error:
            self._fail_in_service(error)
            return
        report_can_wait = self._progress.can_wait() and was_only_decoding and scheduler.only_decoding
        if not report_can_wait:
            self._report()
        if len(scheduler.requests.running) != running_before or not scheduler.busy:
            self._write_to_disk(busy=True)

    def _look_for_spill(self) -> None:
        watch = self._opened.spill_watch if self._opened else None
        if watch and not watch.seconds_left:
            try:
                watch.look()
            except (EngineError, MemoryError) as error:
                self._fail_in_service(error)

    def _fail_in_service(self, error: Exception) -> None:
        """Drop every request and tell the front, which replays them after the next load."""
        self._report()
        self._preparing.clear()
        self._model.stop_serving()
        self._channel.send(_failed(error))

    def _report(self) -> None:
        """Send the front a `Step` with all progress since the last one."""
        progress = self._progress.take()
        if progress:
            self._exit_if_overwritten()
        scheduler = self._scheduler
        is_busy = self._preparing or (scheduler and scheduler.busy)
        self._settled = None if is_busy else self._orders
        step = m.Step(progress, running=[], cells=0, settled=self._settled)
        if scheduler:
            step.running = [sequence.request for sequence in scheduler.requests.running]
            step.cells = scheduler.cache.busy_cells()
            if time.monotonic() - self._last_tally > TALLY_SECONDS or any(update.finish for update in progress):
                step.tally = scheduler.speculator.take_tally()
                self._last_tally = time.monotonic()
        self._channel.send(step)

    def _write_to_disk(self, *, busy: bool) -> float | None:
        """Let the disk cache start a write. Returns the seconds until its next one is due."""
        if not (self._opened and self._opened.archive):
            return None
        self._exit_if_overwritten()
        return self._opened.archive.write_when_due(busy=busy)

    def _exit_if_overwritten(self) -> None:
        """Exit if a model file has changed. Mapped weights change with it, so no later result may reach a client."""
        if paths := overwritten(self._model.files.stamps):
            print(f"{paths[0]} was overwritten", file=sys.stderr, flush=True)
            os._exit(1)

    # Requests

    def _generate(self, order: m.Generate) -> None:
        archive = self._opened.archive if self._opened else None
        entry = archive.better_entry(order) if archive else None
        is_slow_to_prepare = entry or order.sampling.grammar or order.sampling.dry_multiplier or order.prompt.media
        if is_slow_to_prepare:
            self._preparing[order.request] = self._help(lambda: self._model.sequence(order, entry))
        else:
            self._enqueue(order.request, lambda: self._model.sequence(order))

    def _enqueue(self, request: int, get_sequence: Callable[[], Sequence]) -> None:
        scheduler = self._scheduler
        if scheduler is None:  # a step has failed, and the front will send the request again
            return
        try:
            scheduler.requests.add(get_sequence())
        except BadInputError as error:
            self._progress.add([m.Progress(request, 0, 0, [], "error", str(error))])
            self._report()

    def _cancel(self, request: int) -> None:
        if preparing := self._preparing.pop(request, None):
            preparing.cancel()
        if scheduler := self._scheduler:
            scheduler.requests.cancel(request)

    def _help(self, work: Callable[[], T]) -> Future[T]:
        future = self._helpers.submit(work)
        self._helping.add(future)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _collect_helpers(self) -> None:
        self._helping = {future for future in self._helping if not future.done()}
        for request, future in list(self._preparing.items()):
            if future.done():
                del self._preparing[request]
                self._enqueue(request, future.result)

    # Calls

    def _reply(self, call: C, answer: Callable[[C], m.Reply]) -> None:
        reply: m.Reply
        try:
            reply = answer(call)
        except (BadInputError, NoFitError, EngineRefusesError) as error:
            reply = m.Refused(reason=str(error))
        except (NotLoadedError, EngineError, BadLogitsError, MemoryError) as error:
            reply = _failed(error)
        reply.id = call.id
        self._channel.send(reply)

    def _answer(self, call: m.Call) -> m.Reply:
        started, devices = self._backends
        match call:
            case m.Start():
                return started
            case m.Touch() | m.Survey() | m.Probe() | m.Fill() | m.OfferDevices():
                return self._answer_about_devices(call, devices)
            case m.Open():
                return self._open(call, devices)
            case m.TryHead() | m.MeasureThroughput() | m.MakePlan() | m.ChooseVictims() | m.DryRun():
                return _answer_about_plans(call, self._model)
            case m.Load():
                return m.Measured(memory=self._load(call))
            case m.StartHead():
                return m.Measured(memory=self._model.start_head())
            case m.ProveDrafts():
                return m.Measured(memory=self._model.prove_drafts())
            case m.CatchUp():
                self._catch_up(deadline=time.monotonic() + call.seconds)
                return m.Done()
            case m.Pause():
                return self._pause(call)
            case m.Unload():
                self._unload()
                return m.Done()
            case m.Embed():
                vectors = self._model.embed(call.inputs)
                self._exit_if_overwritten()
                return m.Embedded(vectors=vectors)
        raise TypeError(f"no handler for {type(call).__name__}")

    def _answer_about_devices(
        self, call: m.Touch | m.Survey | m.Probe | m.Fill | m.OfferDevices, devices: Devices
    ) -> m.Reply:
        match call:
            case m.Touch():
                if self._opened:
                    self._opened.forget_assumed_gpus()
                return m.Surveyed(devices=(devices.touch(call.name, call.engine_name),))
            case m.Survey():
                held = self._opened.held if self._opened else ()
                return m.Surveyed(devices=devices.survey(call.nodes, held, call.trial))
            case m.Probe():
                sizes = [(devices.handle(name), size) for name, size in call.sizes.items()]
                return m.Probed(given=probes.can_allocate(sizes))
            case m.Fill():
                self._filling.free()
                for name, size in call.sizes.items():
                    self._filling.take_up_to(devices.handle(name), size)
                return m.Done()
            case m.OfferDevices():
                devices.serve_over_rpc(call.endpoint, call.devices, call.threads)
                raise BadInputError(f"the engine could not serve its devices on {call.endpoint}")

    def _open(self, call: m.Open, devices: Devices) -> m.Reply:
        if self._opened:
            self._opened.close(keep=self._first_file)
            self._opened = None
        model = Model(
            call.files, devices, call.threads, pooling=call.pooling, like=self._first_file, host_memory=call.host_memory
        )
        self._opened = model
        self._first_file = self._first_file or model.file
        info = model.info(call.chat_template)
        if call.intake is not None:
            from fitserve.worker.intake.forker import start_forker  # only a server needs it, and Windows cannot fork

            start_forker(call.intake, info, model.file.vocabulary, model.check_grammar)
        return m.Opened(info=info, can_estimate=cpp_maps.LAYOUT is not None)

    def _load(self, call: m.Load) -> Memory:
        self._unload()
        memory = self._model.load(call.settings)
        self._model.grammar_bytes = call.grammar_bytes // call.settings.parallel
        if call.disk_cache:
            self._model.use_disk(call.disk_cache, self._warn_once, self._wake)
        return memory

    def _pause(self, call: m.Pause) -> m.Reply:
        # The front must have every token that a saved state has, since a recurrent one cannot be truncated.
        self._report()
        self._catch_up(deadline=time.monotonic() + call.disk_seconds)
        self._preparing.clear()
        self._model.pause()
        self._report()
        return m.Done()

    def _unload(self) -> None:
        self._preparing.clear()
        self._progress.take()
        self._model.unload()

    def _catch_up(self, deadline: float) -> None:
        """Write to the disk cache until it lacks nothing or the time is up, and show signs of life meanwhile."""
        self._exit_if_overwritten()
        archive = self._model.archive
        while archive and time.monotonic() < deadline:
            writing = archive.catch_up()
            if writing is None:
                return
            wait([writing], HEARTBEAT_SECONDS)
            self._report()

    def _split_media(self, call: m.SplitMedia) -> m.Reply:
        ids, _ = self._model.split_media(call.media)
        return m.Split(ids=array("i", ids))


def _answer_about_plans(
    call: m.TryHead | m.MeasureThroughput | m.MakePlan | m.ChooseVictims | m.DryRun, model: Model
) -> m.Reply:
    match call:
        case m.TryHead():
            model.try_head(call.problem)
            return m.Tried(problem=model.shape.head_problem)
        case m.MeasureThroughput():
            return m.Timed(throughput=model.measure_throughput(call.device, call.size))
        case m.MakePlan():
            return m.Planned(plan=model.plan(call.requested, call.ceilings, call.budget))
        case m.ChooseVictims():
            plan_within = partial(model.plan, call.requested, call.ceilings)
            return m.Chosen(victims=choose_victims(call.machine, call.candidates, call.requested, plan_within))
        case m.DryRun():
            return m.Measured(memory=model.dry_run(call.settings))


def _failed(error: Exception) -> m.Failed:
    engine_log.mark_failure()
    match error:
        case NotLoadedError():
            return m.Failed(failure=Failure(Cause.NONE))
        case EngineError():
            return m.Failed(failure=error.failure)
        case BadLogitsError():
            return m.Failed(failure=BAD_OUTPUT)
    return m.Failed(failure=OUT_OF_RAM)


def _exit_on_bug(future: Future[None]) -> None:
    """Exit if a helper has raised. A call without a reply would wait for ever, and a dead worker is replaced."""
    if error := future.exception():
        traceback.print_exception(error)
        os._exit(1)

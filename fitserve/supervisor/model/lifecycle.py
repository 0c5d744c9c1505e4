"""One model's own task. It takes one event at a time, moves by the table, and does the work of the new state."""

import logging
import math
import time
from contextlib import suppress
from typing import TypeVar

from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.plan import NoFitError
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sharing import Claim
from fitserve.planning.source import Source
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError, ServeError, UnavailableError
from fitserve.supervisor.arbiter import Arbiter, NeedsRoomError
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.model import moves
from fitserve.supervisor.model.growth import Growth
from fitserve.supervisor.model.idle import IdleTimer
from fitserve.supervisor.model.load import Loader, LoadGoal, LoadPausedError, LoadProgress
from fitserve.supervisor.model.moves import Event, Inbox, Posted, Verdict
from fitserve.supervisor.model.periodic import PeriodicChecks
from fitserve.supervisor.model.refit import ContextTooShortError, Refit, Refitter
from fitserve.supervisor.model.template_probe import TemplateProbe
from fitserve.supervisor.model.worker import Connection, ModelWorker
from fitserve.supervisor.record.journal import Journal
from fitserve.supervisor.record.log import ModelLog
from fitserve.supervisor.record.pauses import Pauses
from fitserve.supervisor.record.snapshot import Snapshot
from fitserve.supervisor.requests.in_flight import InFlight
from fitserve.supervisor.requests.leases import Leases
from fitserve.supervisor.requests.lengths import RecentLengths
from fitserve.supervisor.states import LOADED, SERVING, State
from fitserve.worker.intake.pool import Lanes
from fitserve.worker.process import WorkerFailedError

logger = logging.getLogger("fitserve")

T = TypeVar("T")

CRASHES_ARE_UNRELATED_AFTER = 60  # seconds


class Lifecycle:
    def __init__(self, spec: ModelSpec, policy: Policy, arbiter: Arbiter, ledger: Ledger, lanes: Lanes) -> None:
        self.spec = self.wanted_spec = spec  # they differ while the model waits to unload for a new worker
        self.source = Source(spec, policy.note_files)
        self.template = TemplateProbe(spec.id)
        self._arbiter = arbiter
        self._inbox = Inbox()
        arbiter.add(spec, self._inbox.wake)

        lengths = RecentLengths()
        self._worker = ModelWorker(spec, policy, self.source, arbiter, lanes, self._inbox.wake, lengths)
        self.speeds = self._worker.speeds
        self.host_memory = self._worker.host_memory
        self.leases = Leases(self._inbox.wake)
        self.pauses = Pauses(ModelLog(spec.id))
        self.answers = InFlight(self._inbox.wake, self.speeds, self.pauses, lengths)
        self._journal = Journal(self._worker, ledger, lambda snapshot: arbiter.publish(spec.id, snapshot))
        self._loader = Loader(self._worker, self._journal, arbiter, policy.limits)
        self._refitter = Refitter(self._worker, self._loader, self._journal, arbiter, self.answers, policy)
        self._growth = Growth(self._worker, self._refitter, self._journal, self.answers, policy)
        self._checks = PeriodicChecks(self._worker, self._journal, policy)
        self.idle = IdleTimer(self._worker, self._journal, self._checks, arbiter)

        self._unloads: list[moves.Unload] = []  # open until the memory is free
        self._deferred: list[Event] = []  # to take once the arbiter has made room
        self._crashes_in_a_row = 0
        self._planning_since = 0.0

    # What other tasks may use

    @property
    def snapshot(self) -> Snapshot:
        return self._journal.snapshot

    @property
    def stalled(self) -> bool:
        """Not in the snapshot, because this task may be waiting on that very worker."""
        return self.snapshot.state in SERVING and self._worker.stalled

    @property
    def unload_is_due(self) -> bool:
        return bool(self._unloads or self._arbiter.evicted_for(self.spec.id)) or self.wanted_spec is not self.spec

    @property
    def admits(self) -> bool:
        """Whether a new request may use the model at once."""
        return self.snapshot.state in (State.READY, State.PLANNING) and not self.unload_is_due

    async def ask(self, event: Posted[T]) -> T | None:
        return await self._inbox.ask(event)

    def follow(self, spec: ModelSpec) -> None:
        """Go by this spec from now on, or from the next unload if it needs a new worker, which then is due.

        New settings hold from the next plan, which `LimitsChanged` brings about.
        """
        self.wanted_spec = spec
        deserves_a_new_try = self.snapshot.state is State.FAILED and not spec.loads_as(self.spec)
        if spec.opens_as(self.spec) and not deserves_a_new_try:
            self._take_wanted_spec()
        self._inbox.wake()

    def needs_refit_for(self, spec: ModelSpec) -> bool:
        holds_memory = self.snapshot.state in LOADED or self.snapshot.state is State.LOADING
        return holds_memory and spec.opens_as(self.spec) and spec.requested != self.spec.requested

    async def connection(self) -> Connection:
        """To a sound worker, once any recovery or refit is over."""
        reloading = (State.LOADING, State.RECOVERING, State.REFITTING)
        await self._arbiter.until(lambda: self.snapshot.state not in reloading and not self._crash)
        if self.snapshot.state not in SERVING:
            raise self.unavailable()
        return self._worker.connection

    def unavailable(self) -> UnavailableError:
        if self.snapshot.state is State.STOPPED:
            return UnavailableError("The server is stopping.")
        reason = self.snapshot.error or "it was unloaded"
        return UnavailableError(f"The model {self.spec.id} is not available: {reason}")

    async def run(self) -> None:
        """Until it is cancelled, which is the `Stop` event."""
        try:
            while True:
                await self._handle(await self._next_event())
        finally:
            await self._handle(moves.Stop())

    def _take_wanted_spec(self) -> None:
        spec = self.wanted_spec
        has_other_files = not spec.has_files_of(self.spec)
        if has_other_files:
            self._arbiter.parked.take_back(self.host_memory)
            self.host_memory.drop()
        self.spec = spec
        self.source.follow(spec, has_other_files=has_other_files)
        self._worker.follow(spec)
        self._arbiter.follow(spec)

    # Choosing the next event

    async def _next_event(self) -> Event:
        while True:
            if self.wanted_spec is not self.spec and self.snapshot.state in (State.UNLOADED, State.FAILED):
                self._take_wanted_spec()
                self._journal.update(since=-math.inf)  # a failure of the old spec holds back no request
            if self.admits:  # first, so that no eviction comes between a load and those who waited for it
                self.leases.grant_waiting()
            self._note_use()
            self._withdraw_needless_waits()
            event = (
                self._event_from_unloads()
                or self._event_from_crash()
                or self._inbox.take()
                or self._event_from_demand()
                or self._deferred_event()
                or self._event_from_full_context()
                or self._event_from_newcomer()
                or await self._run_periodic_checks()
            )
            if event:
                return event
            has_checks = self.snapshot.state is State.READY or self.host_memory in self._arbiter.parked
            await self._inbox.wait(self._checks.interval if has_checks else None)

    @property
    def _crash(self) -> WorkerFailedError | None:
        return self._worker.failure if self.snapshot.state in SERVING else None

    @property
    def _is_in_use(self) -> bool:
        return bool(self.leases.holding) or self.answers.need_the_model

    def _note_use(self) -> None:
        in_use, last_used = self._is_in_use, self.leases.last_used
        if (in_use, last_used) != (self.snapshot.in_use, self.snapshot.last_used):
            self._journal.update(in_use=in_use, last_used=last_used)

    def _withdraw_needless_waits(self) -> None:
        """Other models are kept out of memory only while some work of this one still waits for it."""

        def still_waits(event: Event) -> bool:
            if isinstance(event, Posted) and event.done.done():  # its asker has left
                return False
            return type(event) in moves.MOVES[self.snapshot.state]

        self._deferred = list(filter(still_waits, self._deferred))
        if not self._deferred:
            self._arbiter.end_evictions(self.spec.id)

    def _event_from_unloads(self) -> Event | None:
        state = self.snapshot.state
        if state is State.READY and self.unload_is_due:
            return moves.UnloadDue()
        if state is State.DRAINING and not self.unload_is_due:
            return moves.EvictionWithdrawn()
        if state is State.DRAINING and not self._is_in_use:
            return moves.Drained()
        return None

    def _event_from_crash(self) -> Event | None:
        return moves.Crashed(self._crash) if self._crash else None

    def _event_from_demand(self) -> Event | None:
        state = self.snapshot.state
        is_wanted = bool(self.leases.waiting) or self.answers.need_the_model
        if state is State.WAITING and not is_wanted:
            return moves.Abandoned()
        if state in (State.UNLOADED, State.FAILED) and is_wanted and self._arbiter.may_load(self.spec.id):
            return moves.Load()
        return None

    def _event_from_full_context(self) -> Event | None:
        if self._deferred or not (answer := self.answers.next_to_grow()):
            return None
        return moves.Grow(answer.length + 1)

    def _event_from_newcomer(self) -> Event | None:
        newcomer = self._arbiter.room_wanted_from(self.spec.id)
        return moves.RoomWanted(newcomer) if newcomer and self.snapshot.state is State.READY else None

    def _deferred_event(self) -> Event | None:
        if self._deferred and self._arbiter.has_made_room(self.spec.id):
            return self._deferred.pop(0)
        return None

    async def _run_periodic_checks(self) -> Event | None:
        if self.host_memory in self._arbiter.parked:
            self._arbiter.parked.drop_if_ram_is_short()
        if self.snapshot.state is not State.READY or not self._checks.are_due:
            return None
        if self.idle.has_run_out:
            return moves.Unload(f"unloaded after {self.idle.limit:g} s without a request")
        await self._checks.run()
        if self._arbiter.started and not self._deferred and self._refitter.review_is_due():
            return moves.ReviewDue()
        return None

    # Following an event

    async def _handle(self, first: Event) -> None:
        """Follow an event, and those that the work ends in, to a state in which the model waits."""
        event: Event | None = first
        try:
            while event:
                before = self.snapshot.state
                state = moves.move(before, event)
                if isinstance(event, moves.Unload):
                    self._unloads.append(event)
                if isinstance(event, moves.Forget):  # in any state, and in turn with the model's own writes
                    await self._journal.forget_ledger_rows()
                if state is before:
                    break
                self._enter(state, event)
                try:
                    outcome = await self._work(state, event)
                except Exception as error:
                    outcome = await self._event_from_error(state, event, error)
                event = outcome
        finally:
            self._reply(first)

    def _enter(self, state: State, event: Event) -> None:
        self._arbiter.parked.take_back(self.host_memory)
        gave_up = event if isinstance(event, moves.GaveUp) else None
        self._journal.update(
            state=state,
            since=time.monotonic(),
            error=gave_up.reason if gave_up else None,
            failed_on_demand=gave_up is not None and gave_up.on_demand,
        )

    def _reply(self, handled: Event) -> None:
        if isinstance(handled, moves.RoomWanted):
            self._arbiter.has_given_what_it_can(self.spec.id, handled.newcomer)
        state = self.snapshot.state
        finished: list[Event] = []
        if handled not in self._unloads and handled not in self._deferred:
            finished.append(handled)
        if state in (State.UNLOADED, State.FAILED, State.STOPPED):
            finished += [*self._unloads, *self._deferred]
            self._unloads, self._deferred = [], []
        for event in finished:
            if isinstance(event, Posted):
                event.reply()

    async def _work(self, state: State, event: Event) -> Event | None:
        """Do the work of the state that was just entered. Returns the event that it ends in, if any."""
        required_contexts = self.answers.required_contexts
        match state, event:
            case State.SIZING, moves.Size():
                event.reply(await self._size())
            case State.SIZING, moves.TryLimits(limits):
                event.reply(await self._try_limits_unloaded(limits))
                return moves.Released()
            case State.LOADING, moves.Load(at_start):
                self._crashes_in_a_row = 0
                goal = LoadGoal(required_contexts=required_contexts, may_evict=not at_start)
                await self._loader.load_unloaded(LoadProgress(), goal)
                return moves.Loaded()
            case State.LOADING, moves.RoomMade(progress):
                goal = LoadGoal(required_contexts=required_contexts, may_evict=True)
                await self._loader.load_unloaded(progress, goal)
                return moves.Loaded()
            case State.RECOVERING, moves.Crashed(crash):
                await self._recover(crash)
                return moves.Loaded()
            case State.RECOVERING, moves.RefitFailed(failure):
                await self._pause()
                await self._loader.go_back(failure, LoadGoal(required_contexts=required_contexts))
                return moves.Loaded(went_back=True)
            case State.PLANNING, _:
                return await self._plan(event)
            case State.REFITTING, moves.PlanFound(refit):
                await self._refit(refit)
                return moves.Loaded()
            case State.READY, moves.Loaded(went_back):
                self._serve(went_back=went_back)
            case State.UNLOADING, _:
                await self._unload()
                return moves.Released()
            case State.UNLOADED, _:
                await self._release()
                if self.snapshot.load:
                    self._arbiter.parked.add(self.host_memory, self.snapshot.load.plan.settings.prompt_cache)
            case State.FAILED | State.STOPPED, _:
                await self._give_up(event)
        return None

    async def _event_from_error(self, state: State, event: Event, error: Exception) -> Event | None:
        if isinstance(error, NeedsRoomError):
            self._arbiter.make_room(error, claimant=self.spec.id)
            self._deferred.append(moves.RoomMade(error.progress) if isinstance(error, LoadPausedError) else event)
            return moves.NeedsRoom()
        if not isinstance(error, ServeError | WorkerFailedError):
            logger.exception("%s: unexpected error while %s", self.spec.id, state.name.lower())

        if state is State.PLANNING and self._crash and self._crash.failure.cause is not Cause.UNKNOWN:
            return moves.NoBetterPlan()  # a step failed meanwhile, which is a crash like any other
        if state in (State.PLANNING, State.REFITTING):
            if isinstance(error, WorkerFailedError):
                return moves.RefitFailed(error.failure)
            return moves.RefitFailed(Failure(Cause.UNKNOWN, words=str(error)))

        await self._worker.close()
        if state is State.SIZING:
            return None if isinstance(event, moves.Size) else moves.Released()  # at start, its load is still to come
        at_start = isinstance(event, moves.Load) and event.at_start
        return moves.GaveUp(str(error), on_demand=state is State.LOADING and not at_start)

    # The work of each state

    async def _size(self) -> Claim | None:
        claim = None
        with suppress(NoFitError, WorkerFailedError, CannotServeError):  # the load meets the same trouble, and says so
            await self._worker.open()
            claim = await self._worker.claim(self._arbiter.limits, LearnedLimits())
        if self._worker.holds_cards:  # its GPU contexts would be missing from the next model's budget
            await self._worker.close()
        self._journal.update()
        return claim

    async def _try_limits_unloaded(self, limits: Limits) -> Verdict:
        verdict = Verdict()
        async with self._arbiter.load_lock:
            with suppress(WorkerFailedError, CannotServeError):
                await self._worker.open()
                verdict = await self._verdict(limits, LearnedLimits())
            await self._worker.close()
        return verdict

    async def _try_limits_serving(self, limits: Limits, requested: RequestedSettings | None) -> Verdict:
        if paths := await self._worker.changed_files():
            return Verdict(refusal=f"{paths[0]} has changed or is gone, so it cannot be refitted; unload it first")
        async with self._arbiter.load_lock:
            await self._worker.look_at_unused_cards()
            return await self._verdict(limits, self._journal.last_load.learned, requested)

    async def _verdict(
        self, limits: Limits, learned: LearnedLimits, requested: RequestedSettings | None = None
    ) -> Verdict:
        try:
            return Verdict(claim=await self._worker.claim(limits, learned, requested))
        except NoFitError as error:
            refusal = str(error)
        try:
            await self._worker.claim(self._arbiter.limits, learned)
        except NoFitError:  # so other programs are in the way, and the limits may still be set for later
            return Verdict()
        return Verdict(refusal=refusal)

    async def _plan(self, event: Event) -> Event:
        refit = None
        self._planning_since = time.monotonic()
        match event:
            case moves.Grow(tokens):
                refit = await self._growth.to_hold(tokens)
            case moves.RoomWanted(newcomer):
                refit = await self._growth.give_back_to(newcomer)
            case moves.ReviewDue():
                refit = await self._refitter.review()
            case moves.Forget():
                refit = await self._refitter.without_lessons()
            case moves.TryLimits(limits, requested):
                event.reply(await self._try_limits_serving(limits, requested))
            case moves.LimitsChanged():
                self._growth.forget_refusal()
                try:
                    refit = await self._refitter.for_new_limits()
                except ContextTooShortError as error:
                    event.reply(error.context)
                except NoFitError as error:
                    return moves.Unload(f"unloaded, since under the new limits or settings {error}")
        return moves.PlanFound(refit) if refit else moves.NoBetterPlan()

    async def _recover(self, crash: WorkerFailedError) -> None:
        interrupted = self.answers.detach()
        served_for = time.monotonic() - self._checks.loaded_at
        if self.answers.progressed or served_for > CRASHES_ARE_UNRELATED_AFTER:
            self._crashes_in_a_row = 0
        self._crashes_in_a_row += 1
        is_second_crash = any(answer.crashes for answer in interrupted)
        if is_second_crash or crash.failure.cause is Cause.BAD_OUTPUT:  # a saved state may be at fault, or be spoilt
            self.host_memory.drop()

        goal = LoadGoal(required_contexts=self.answers.required_contexts)
        had_remedy = await self._loader.recover(crash, goal, crashes_in_a_row=self._crashes_in_a_row)
        is_drafters_fault = crash.failure.cause in (Cause.HEAD, Cause.DRAFT)  # a pinned one has no remedy
        if crash.held_requests and not (had_remedy or crash.outside or is_drafters_fault):
            self._crashes_in_a_row -= 1  # what a request may have done does not count toward giving up
            stamps = self.snapshot.worker.stamps
            self.answers.suspect([answer for answer in interrupted if answer.request.stamps == stamps])

    async def _refit(self, refit: Refit) -> None:
        assert refit.progress.proposal, "a refit starts with a plan"
        await self._pause()
        self.pauses.begin(refit.reason, self._planning_since)
        self._journal.refitting(refit.progress.proposal.plan.settings, refit.reason, refit.why, self.answers.longest)
        await self._loader.load(refit.progress, refit.goal)
        if refit.reason == "comeback" and not self._journal.last_load.learned.is_restrictive:
            await self._journal.drop_lessons()

    async def _pause(self) -> None:
        """The answers take the worker's last tokens first, so that each goes on from the state that is saved."""
        await self._worker.pause()
        self.answers.detach()

    def _serve(self, *, went_back: bool) -> None:
        self._checks.note_load()
        self._refitter.note_load()
        if not went_back:
            self._growth.forget_refusal()
        worker, intake = self._worker.connection
        self.answers.attach(worker, self.snapshot)
        self.template.start(self.snapshot.worker, intake)

    async def _unload(self) -> None:
        await self._pause()
        if self._unloads:
            self._journal.unloading(self._unloads[0].why)
        elif self.wanted_spec is not self.spec:
            self._journal.unloading("unloaded, since it has new files or options")
        else:
            self._journal.evicted(f"unloaded to make room for {self._arbiter.evicted_for(self.spec.id)}")
        await self._release()

    async def _release(self) -> None:
        self.idle.forget_wish()
        await self._worker.close()
        await self._journal.close_attempt()
        self._journal.update()

    async def _give_up(self, event: Event) -> None:
        if isinstance(event, moves.GaveUp):
            self._journal.log.failed(event.reason)
        else:
            self._inbox.close()
        self.pauses.end()
        self.leases.refuse_waiting(self.unavailable())
        self.answers.fail_all(self.unavailable())
        await self._release()
        self.host_memory.drop()

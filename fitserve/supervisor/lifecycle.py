"""One model's own task. It takes one event at a time, moves by the table, and does the work of the new state."""

import logging
import time

from fitserve.fit.causes import Cause, Failure
from fitserve.fit.plan import NoFitError
from fitserve.planning.session import Connection, PlanningSession
from fitserve.planning.source import Source
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import ServeError, UnavailableError
from fitserve.supervisor import states as s
from fitserve.supervisor.job import Refit
from fitserve.supervisor.journal import Journal
from fitserve.supervisor.leases import Leases
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.loader import Loader
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.planning import Planning
from fitserve.supervisor.refits import Refits
from fitserve.supervisor.requests import InFlight
from fitserve.supervisor.rounds import Rounds
from fitserve.supervisor.sizing import Sizing
from fitserve.supervisor.snapshot import Snapshot
from fitserve.supervisor.states import State
from fitserve.supervisor.template_probe import TemplateProbe
from fitserve.worker.intake.pool import Lanes
from fitserve.worker.process import WorkerFailedError

logger = logging.getLogger("fitserve")

CRASHES_ARE_UNRELATED_AFTER = 60


class Lifecycle:
    def __init__(
        self,
        spec: ModelSpec,
        policy: Policy,
        source: Source,
        neighbours: Neighbours,
        ledger: Ledger,
        lanes: Lanes,
    ) -> None:
        self.spec, self.source, self._neighbours, self._inbox = spec, source, neighbours, neighbours.inboxes[spec.id]
        self._model = PlanningSession(spec, policy, source, neighbours, lanes)
        self.speeds = self._model.speeds
        self.leases, self.requests = Leases(self._inbox.ring), InFlight(self._inbox.ring, self.speeds)
        self._journal = Journal(self._model, neighbours, ledger)
        self._planning = Planning(self._model, self._journal, ledger, policy.limits)
        self._loader = Loader(self._model, self._journal, self._planning, neighbours)
        self._refits = Refits(self._model, self._journal, self._planning, neighbours, self.requests, policy)
        self._sizing = Sizing(self._model, self._journal, neighbours)
        self._rounds = Rounds(self._model, self._journal, neighbours, policy)
        self._evictions: list[s.Evict] = []  # due until the memory is free
        self._crashes = 0
        self.template = TemplateProbe(spec.id)

    @property
    def snapshot(self) -> Snapshot:
        return self._journal.snapshot

    @property
    def stalled(self) -> bool:
        """Not in the snapshot, because this task may be waiting on that very worker."""
        return self.snapshot.state in s.SERVING and self._model.stalled

    async def ask(self, event: s.Posted) -> None:
        await self._inbox.ask(event)

    async def connection(self) -> Connection:
        """To a sound worker, once any recovery or refit is over."""
        passing = (State.LOADING, State.RECOVERING, State.REFITTING)
        await self._neighbours.until(lambda: self.snapshot.state not in passing and not self._has_crashed)
        if self.snapshot.state not in s.SERVING:
            raise self.unavailable()
        return self._model.connection

    def unavailable(self) -> UnavailableError:
        if self.snapshot.state is State.STOPPED:
            return UnavailableError("The server is stopping.")
        return UnavailableError(
            f"The model {self.spec.id} is not available: {self.snapshot.error or 'it was unloaded'}"
        )

    async def run(self) -> None:
        """Until it is cancelled, which is the `Stop` event and cuts any work short."""
        try:
            while True:
                await self._handle(await self._next_event())
        finally:
            await self._handle(s.Stop())

    @property
    def _has_crashed(self) -> bool:
        return self.snapshot.state in s.SERVING and self._model.failure is not None

    async def _next_event(self) -> s.Event:
        while True:
            state = self.snapshot.state
            if self._has_crashed and self._model.failure and (self._is_needed or state is State.READY):
                return s.Crashed(self._model.failure)
            if self.snapshot.admits:  # at once, so that no eviction comes between a load and those who waited for it
                self.leases.grant_waiting()
            self._note_use()
            if event := self._inbox.take() or self._event_from_demand(state) or await self._make_round(state):
                return event
            await self._inbox.wait(self._rounds.seconds if state is State.READY else None)

    @property
    def _is_needed(self) -> bool:
        return bool(self.leases.holding) or self.requests.need_the_model

    def _note_use(self) -> None:
        in_use, last_used = self._is_needed, self.leases.last_used
        if (in_use, last_used) != (self.snapshot.in_use, self.snapshot.last_used):
            self._journal.update(in_use=in_use, last_used=last_used)

    def _event_from_demand(self, state: State) -> s.Event | None:
        if state is State.DRAINING and not self._is_needed:
            return s.Drained()
        wanted = self.leases.waiting or self.requests.need_the_model
        if state in (State.UNLOADED, State.FAILED) and wanted and self._neighbours.may_load(self.spec.id):
            return s.Load()
        return None

    async def _make_round(self, state: State) -> s.Event | None:
        if state is not State.READY or not self._rounds.is_due:
            return None
        if eviction := await self._rounds.make():
            return eviction
        return s.ReviewDue() if self._neighbours.started and self._refits.review_is_due() else None

    async def _handle(self, first: s.Event) -> None:
        """Follow an event, and those that the work ends in, to a state in which the model waits."""
        event: s.Event | None = first
        try:
            while event:
                before, state = self.snapshot.state, s.move(self.snapshot.state, event)
                if isinstance(event, s.Evict) and event not in self._evictions:
                    self._evictions.append(event)
                if isinstance(event, s.Forget):  # in any state, and in turn with the model's own writes
                    await self._journal.forget_rows()
                if state is before:
                    break
                self._enter(state, event)
                event = await self._work(state, event)
        finally:
            done: list[s.Posted] = [first] if isinstance(first, s.Posted) and not isinstance(first, s.Evict) else []
            if self.snapshot.state in (State.UNLOADED, State.FAILED, State.STOPPED):
                done, self._evictions = [*done, *self._evictions], []
            for each in done:
                if not each.done.done():
                    each.done.set_result(None)

    def _enter(self, state: State, event: s.Event) -> None:
        self._journal.update(
            state=state,
            since=time.monotonic(),
            error=event.reason if isinstance(event, s.GaveUp) else None,
            admits=state in (State.READY, State.PLANNING) and not self._evictions,
        )

    async def _work(self, state: State, event: s.Event) -> s.Event | None:
        """Returns the event that the work ends in, or nothing in a state that waits."""
        try:
            match state, event:
                case State.STANDBY, s.TryLimits() as trial:
                    await self._sizing.while_unloaded(trial)
                    return s.Released()
                case State.STANDBY, _:
                    await self._sizing.at_start()
                case State.LOADING, s.Load(at_start):
                    self._crashes = 0
                    await self._loader.load(self.requests.floors, at_start=at_start)
                    return s.Loaded()
                case State.RECOVERING, s.Crashed(error):
                    await self._recover(error)
                    return s.Loaded()
                case State.RECOVERING, s.RefitFailed(failure):
                    self.requests.detach()
                    await self._loader.go_back(failure, self.requests.floors)
                    return s.Loaded(went_back=True)
                case State.PLANNING, _:
                    return await self._plan(event)
                case State.REFITTING, s.PlanFound(refit):
                    await self._refit(refit)
                    return s.Loaded()
                case State.READY, _:
                    if isinstance(event, s.Loaded):
                        self._serve(went_back=event.went_back)
                    return self._evictions[0] if self._evictions else None
                case State.UNLOADING, _:
                    await self._unload()
                    return s.Released()
                case State.FAILED | State.STOPPED, _:
                    await self._give_up(event)
        except Exception as error:
            return await self._event_from_error(state, event, error)
        return None

    async def _event_from_error(self, state: State, event: s.Event, error: Exception) -> s.Event | None:
        if not isinstance(error, ServeError | WorkerFailedError):
            logger.exception("%s: unexpected error while %s", self.spec.id, state.name.lower())
        if state is State.PLANNING and (crash := self._model.failure) and crash.failure.cause is not Cause.UNKNOWN:
            return s.NoBetterPlan()  # a step failed meanwhile, which is a crash like any other
        if state in (State.PLANNING, State.REFITTING):
            failure = (
                error.failure if isinstance(error, WorkerFailedError) else Failure(Cause.UNKNOWN, words=str(error))
            )
            return s.RefitFailed(failure)
        await self._model.close()
        if state is State.STANDBY:
            return None if isinstance(event, s.Size) else s.Released()  # at start, its load is still to come
        return s.GaveUp(str(error))

    async def _plan(self, event: s.Event) -> s.Event:
        refit = None
        match event:
            case s.LongerPrompt(prompt, answer):
                refit = await self._refits.for_longer_prompt(prompt, answer)
            case s.TryLimits():
                await self._sizing.while_serving(event)
            case s.LimitsChanged():
                try:
                    refit = await self._refits.for_new_limits(event)
                except NoFitError as error:
                    return s.Evict(f"unloaded, since under the new limits {error}")
            case s.Forget():
                refit = await self._refits.without_lessons()
            case _:
                refit = await self._refits.review()
        return s.PlanFound(refit) if refit else s.NoBetterPlan()

    async def _recover(self, crash: WorkerFailedError) -> None:
        present = self.requests.detach()
        unrelated = self.requests.progressed or time.monotonic() - self._rounds.loaded_at > CRASHES_ARE_UNRELATED_AFTER
        self._crashes = 1 if unrelated else self._crashes + 1
        remedied = await self._loader.recover(crash, self.requests.floors, in_a_row=self._crashes)
        if crash.held_requests and not (remedied or crash.outside):
            self._crashes -= 1  # what a request may have done does not count toward giving up
            self.requests.suspect([each for each in present if each.stamps == self.snapshot.worker.stamps])

    async def _refit(self, refit: Refit) -> None:
        self.requests.detach()
        self._journal.refitting(refit)
        await self._loader.run(refit.job)
        if refit.reason == "comeback" and not self._journal.fit.learned.is_restrictive:
            await self._journal.start_afresh()

    def _serve(self, *, went_back: bool) -> None:
        self._rounds.loaded()
        self._refits.loaded(went_back=went_back)
        self.requests.attach(self._model.connection.worker, self.snapshot)
        self.template.start(self.snapshot.worker, self._model.connection.intake)

    async def _unload(self) -> None:
        self.requests.detach()
        if self.snapshot.fit:
            eviction = self._evictions[0]
            self._journal.unloading(eviction.why, evicted=eviction.claimant is not None)
        await self._model.close()
        await self._journal.let_go()

    async def _give_up(self, event: s.Event) -> None:
        if isinstance(event, s.GaveUp):
            self._journal.log.failed(event.reason)
        else:
            self._inbox.close()
        self.leases.refuse_waiting(self.unavailable())
        self.requests.fail_all(self.unavailable())
        await self._model.close()
        await self._journal.let_go()
        self._journal.update()

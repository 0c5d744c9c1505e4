"""The load loop: plan, load and prove, and after a failure learn from it and try again.

It ends in one of three ways. The model is loaded, `CannotServeError` says why nothing can help, or `LoadPausedError`
asks other models to make room first.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

from msgspec import structs
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from fitserve.fit.attempt import Attempt, Fallback, regressions
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Hardware, footprints
from fitserve.fit.plan import NoFitError, Plan, Proposal, no_room
from fitserve.fit.planner.reasons import in_words
from fitserve.fit.recovery import retry
from fitserve.fit.recovery.fallbacks import caused_by, in_force, inherited, named_losses, reference_settings
from fitserve.fit.recovery.retry import Setback
from fitserve.fit.settings import Settings
from fitserve.fit.sharing import Bytes, caches_could_cover, spare_host_bytes
from fitserve.planning.source import changed_files
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.arbiter import Arbiter, NeedsRoomError
from fitserve.supervisor.ledger import Scope
from fitserve.supervisor.model.worker import ModelWorker
from fitserve.supervisor.record.journal import Journal
from fitserve.supervisor.record.log import ModelLog
from fitserve.supervisor.record.snapshot import LastLoad
from fitserve.worker.process import RefusedError, WorkerFailedError

RequiredContexts = Callable[[], Sequence[int]]  # those that the running requests need, the largest first

MOST_REPLANS = 16  # in one attempt; each card that is touched for the first time takes one
CARDS_KEEP_CHANGING = Failure(Cause.UNKNOWN, words="the cards' free memory changed with every plan")


@dataclass(frozen=True, kw_only=True)
class LoadGoal:
    """What a load is for. It is the same for every attempt."""

    required_contexts: RequiredContexts
    may_evict: bool = False  # only a load on demand may
    # Only a refit that the model could do without has this. It ends as soon as its next plan would gain nothing.
    is_worth_loading: Callable[[Plan], bool] | None = None

    @property
    def is_optional(self) -> bool:
        return self.is_worth_loading is not None

    @property
    def most_attempts(self) -> int:
        return retry.MOST_OPTIONAL_ATTEMPTS if self.is_optional else retry.MOST_ATTEMPTS


@dataclass(frozen=True, kw_only=True)
class LoadProgress:
    """What the attempts so far have found out. Each step of the loop returns a new one."""

    scope: Scope | None = None  # under which the ledger files the attempts; None until the ledger has been read
    learned: LearnedLimits = field(default_factory=LearnedLimits)
    learned_if_nothing_fits: LearnedLimits | None = None  # a wrong lesson must not refuse a model for ever
    fallbacks: tuple[Fallback, ...] = ()  # in force
    is_first_plan: bool = True
    proposal: Proposal | None = None  # to load without planning again
    to_learn_from: Attempt | None = None  # a failed attempt, until its remedies are applied
    to_improve_on: Attempt | None = None  # the same attempt after that, until the next plan is made
    found_remedy: bool = False
    has_asked_for_context: bool = False  # from the models that it would otherwise evict
    setbacks: tuple[Setback, ...] = ()

    @classmethod
    def after(cls, last: LastLoad, proposal: Proposal) -> "LoadProgress":
        """Load this proposal next, with all that was known at the last load."""
        return cls(
            scope=last.scope, learned=last.learned, fallbacks=last.fallbacks, is_first_plan=False, proposal=proposal
        )


class LoadPausedError(NeedsRoomError):
    def __init__(self, victims: Sequence[str], progress: LoadProgress, need: Bytes | None = None) -> None:
        super().__init__(victims, need)
        self.progress = progress  # from which the load goes on


class AttemptFailedError(Exception):
    def __init__(self, setbacks: Sequence[Setback]) -> None:
        self.setbacks = setbacks  # all of this load's, the latest last


def retry_policy(most_attempts: int, log: ModelLog) -> AsyncRetrying:
    """What is tried again, when to stop and how long to wait. The rules are in `fit/recovery/retry.py`."""

    def setbacks(state: RetryCallState) -> Sequence[Setback]:
        error = state.outcome.exception() if state.outcome else None
        assert isinstance(error, AttemptFailedError), "nothing else is tried again"
        return error.setbacks

    def is_hopeless(state: RetryCallState) -> bool:
        return retry.why_hopeless(setbacks(state)) is not None

    def back_off(state: RetryCallState) -> float:
        if retry.next_plan_is_smaller(setbacks(state)):
            return 0
        return wait_exponential(multiplier=retry.FIRST_PAUSE, max=retry.LONGEST_PAUSE)(state)

    def log_restart(state: RetryCallState) -> None:
        latest = setbacks(state)[-1]
        if latest.loading and not retry.failure_to_learn_from(setbacks(state)):
            log.restart(latest.failure)

    def give_up(state: RetryCallState) -> NoReturn:
        raise CannotServeError(retry.why_hopeless(setbacks(state)) or retry.out_of_attempts(setbacks(state)))

    return AsyncRetrying(
        retry=retry_if_exception_type(AttemptFailedError),
        stop=lambda state: is_hopeless(state) or state.attempt_number >= most_attempts,
        wait=back_off,
        before_sleep=log_restart,
        retry_error_callback=give_up,
    )


class Loader:
    def __init__(self, worker: ModelWorker, journal: Journal, arbiter: Arbiter, configured_limits: Limits) -> None:
        self._worker = worker
        self._journal = journal
        self._arbiter = arbiter
        self._configured_limits = configured_limits
        self._planned_files = worker.facts.stamps  # those that the latest plan was made for

    async def load(self, progress: LoadProgress, goal: LoadGoal) -> LoadProgress:
        """Every load comes here: the first, a recovery after a crash, and a refit."""
        await self._worker.locate()  # this may download, so other models can load meanwhile
        async with self._arbiter.load_lock:  # also through the pauses, or the memory just freed could be taken
            async for attempt in retry_policy(goal.most_attempts, self._journal.log):
                with attempt:
                    try:
                        progress = await self._open_worker(progress, goal)
                        if not await self._can_load_unchanged(progress.proposal):
                            progress = await self._learn(progress)
                            progress = await self._plan(progress, goal)
                        await self._load_and_prove(progress, goal)
                    except WorkerFailedError as error:
                        progress = await self._record_setback(progress, error)
                        raise AttemptFailedError(progress.setbacks) from error
        return progress

    # The ways into the loop

    async def load_unloaded(self, progress: LoadProgress, goal: LoadGoal) -> None:
        self._journal.update(withheld_at_failure={})
        await self._worker.also_without_projector(lambda: self.load(progress, goal))

    async def recover(self, crash: WorkerFailedError, goal: LoadGoal, *, crashes_in_a_row: int) -> bool:
        """Load again after a failure in service. Returns whether the crash had a remedy."""
        await self._discard_worker()
        crashed = await self._journal.crashed(crash.failure)
        progress = self._as_last_loaded()
        if crashes_in_a_row == 1:  # it had been serving, so each cause's single extra try is there to be had again
            progress = replace(progress, learned=structs.replace(progress.learned, tried=()))

        if not await self._worker.changed_files():  # that would explain any crash
            if crashes_in_a_row > retry.MOST_CRASHES_IN_A_ROW:
                raise CannotServeError(retry.keeps_crashing(crash.failure))
            if retry.crash_blames_settings(crash.failure, outside=crash.outside, held_requests=crash.held_requests):
                progress = replace(progress, proposal=None, to_learn_from=crashed)
            else:
                self._journal.log.restart(crash.failure)
            await asyncio.sleep(retry.pause_after_crash(crashes_in_a_row))
        return (await self.load(progress, goal)).found_remedy

    async def go_back(self, failure: Failure, goal: LoadGoal) -> None:
        """After a refit has failed, load what worked before it. The worker is replaced, whatever state it is in."""
        self._journal.log.went_back(failure)
        await self._discard_worker()
        await self.load(self._as_last_loaded(), goal)

    def _as_last_loaded(self) -> LoadProgress:
        last = self._journal.last_load
        if last.limits != self._worker.limits:  # what worked may no longer be allowed
            return LoadProgress(learned=last.learned, fallbacks=last.fallbacks)
        return LoadProgress.after(last, last.proposal)

    # The steps of an attempt

    async def _open_worker(self, progress: LoadProgress, goal: LoadGoal) -> LoadProgress:
        if goal.is_optional and (paths := await self._worker.changed_files()):
            raise CannotServeError(f"{paths[0]} has changed")
        await self._worker.open(progress.proposal.plan.settings.devices if progress.proposal else None)
        self._journal.update()

        before, self._planned_files = self._planned_files, self._worker.facts.stamps
        if before == self._planned_files:
            return progress
        if paths := await changed_files(before):  # none has, if only the projector was given up
            self._journal.log.file_changed(paths[0], loading=True)
        return LoadProgress(setbacks=progress.setbacks)  # nothing that was learnt holds for other files

    async def _can_load_unchanged(self, proposal: Proposal | None) -> bool:
        if not proposal:
            return False
        await self._worker.survey()  # a new worker has yet to meet the nodes
        return await self._worker.move_to_cards_of(proposal.plan.settings)

    async def _learn(self, progress: LoadProgress) -> LoadProgress:
        """Read what is free now, and tighten the learned limits by the remedies for the latest failure."""
        worker = self._worker
        await worker.free_context()
        if progress.scope is None:
            progress = await self.inherit(progress)
        failed = progress.to_learn_from
        if not failed or not failed.failure:
            await worker.survey()
            return progress

        spilled = failed.failure.cause is Cause.SPILL  # then every trial allocation would succeed
        hardware = await worker.survey(trial={} if spilled else footprints(failed.predicted))
        learned = retry.learn(failed, worker.spec.requested, worker.shape, hardware, progress.learned)
        if not progress.is_first_plan:  # a failure from the ledger is old, and refuses nothing
            if learned is None and failed.outcome == "failed":  # after a crash, the same settings get another try
                raise CannotServeError(f"cannot be loaded ({failed.failure.cause}): {in_words(failed.failure)}")
            if failed.outcome == "crashed" and progress.learned.is_restrictive:
                # Faults that have passed can pile up lessons until nothing fits.
                alone = retry.learn(failed, worker.spec.requested, worker.shape, hardware, progress.learned.forgotten())
                progress = replace(progress, learned_if_nothing_fits=alone)
        if learned:
            progress = replace(progress, learned=learned, found_remedy=True)
        return replace(progress, to_learn_from=None, to_improve_on=failed)

    async def _plan(self, progress: LoadProgress, goal: LoadGoal) -> LoadProgress:
        """Find the best settings within the learned limits, and record what they give up."""
        stale = progress.proposal
        for _ in range(MOST_REPLANS):
            progress, proposal = await self._propose(progress, goal)
            hardware = self._worker.hardware
            if await self._worker.move_to_cards_of(proposal.plan.settings):
                break
            await self._worker.survey()  # a card that was only imitated can now be measured
        else:
            raise WorkerFailedError(CARDS_KEEP_CHANGING, outside=True)
        await self._worker.speedometer(proposal.plan)

        settings, failed = proposal.plan.settings, progress.to_improve_on
        if failed:
            before, failure = failed.settings, _with_device_at_fault(failed, hardware)
        elif progress.is_first_plan:
            before, failure = settings, None
        else:
            before = self._journal.snapshot.attempts[-1].settings
            failure = _missing_device(stale.plan.settings if stale else before, hardware)

        if progress.is_first_plan:
            progress = await self._record_first_plan(progress, proposal, hardware)
        elif goal.is_worth_loading and not goal.is_worth_loading(proposal.plan):
            raise CannotServeError(in_words(failure) if failure else "the card has less room than it seemed")
        if failure:
            fallbacks = caused_by(failure.cause, before, settings, time.time())
            self._journal.fell_back(failure, before, settings, fallbacks)
            progress = replace(progress, fallbacks=progress.fallbacks + fallbacks)
        return replace(progress, proposal=proposal, to_improve_on=None)

    async def _propose(self, progress: LoadProgress, goal: LoadGoal) -> tuple[LoadProgress, Proposal]:
        worker, learned = self._worker, progress.learned
        self._journal.update(withheld_at_failure=learned.corrections.withheld)
        if goal.may_evict:
            await self._pause_for_room(progress)
        try:
            return progress, await worker.propose(worker.hardware, learned, goal.required_contexts())
        except NoFitError as error:
            fewer = progress.learned_if_nothing_fits
            if fewer is None or fewer == learned:
                failure = progress.to_improve_on.failure if progress.to_improve_on else None
                raise CannotServeError(f"{in_words(failure)}, and now {error}" if failure else str(error)) from error

        self._journal.log.lessons_dropped()
        progress = replace(progress, learned=fewer, learned_if_nothing_fits=None)
        if progress.is_first_plan:
            progress = replace(progress, fallbacks=(), to_improve_on=None)
        return await self._propose(progress, goal)

    async def _pause_for_room(self, progress: LoadProgress) -> None:
        """Raises `LoadPausedError` if others are in the way: first for their unused context, and then to evict them."""
        worker, learned = self._worker, progress.learned
        may_give = [] if progress.has_asked_for_context else self._arbiter.with_spare_context(beside=worker.spec.id)
        candidates = list(dict.fromkeys([*may_give, *self._arbiter.evictable_for(worker.spec.id)]))
        victims = await worker.choose_victims(candidates, worker.spec.requested, worker.hardware, learned)
        if givers := [victim for victim in victims if victim in may_give]:
            progress = replace(progress, has_asked_for_context=True)
            with suppress(NoFitError):
                need = (await worker.claim(worker.limits, learned)).need
                if caches_could_cover(need, worker.budget(worker.hardware, learned), self._arbiter.memory_of(givers)):
                    raise LoadPausedError(givers, progress, need)
            await self._pause_for_room(progress)
        elif victims:
            raise LoadPausedError(victims, progress)

    async def _load_and_prove(self, progress: LoadProgress, goal: LoadGoal) -> None:
        assert progress.proposal and progress.scope, "it has been planned"
        proposal = structs.replace(progress.proposal, learned=progress.learned)
        await self._worker.speedometer(proposal.plan)
        # If this attempt kills the server, the next start goes on from these. A refit must not cost what worked.
        safe = self._journal.last_load if goal.is_optional else progress
        await self._journal.begin_attempt(proposal.plan, progress.scope, safe.learned, safe.fallbacks)
        self._arbiter.parked.shrink_to(spare_host_bytes(proposal.plan))
        actual = await self._worker.load(proposal.plan)
        with suppress(WorkerFailedError):  # the life cycle notices a death once the worker is in service
            await self._worker.survey()
        await self._journal.loaded(proposal, progress.scope, actual, progress.fallbacks)

    async def _record_setback(self, progress: LoadProgress, error: WorkerFailedError) -> LoadProgress:
        """The next attempt learns from the failure if the settings were at fault, and is the same otherwise."""
        was_loading = self._journal.is_loading
        if was_loading:
            await self._journal.load_failed(error.failure)
            # A worker that only ran out of memory is sound, and keeps its weights for the next attempt.
            if self._worker.failure or not error.failure.out_of_memory:
                await self._discard_worker()
        else:
            await self._worker.close()

        outside = error.outside or bool(await self._worker.changed_files())
        setbacks = (*progress.setbacks, Setback(error.failure, outside=outside, loading=was_loading))
        if failure := retry.failure_to_learn_from(setbacks):
            failed = structs.replace(self._journal.snapshot.attempts[-1], failure=failure)
            return replace(progress, setbacks=setbacks, proposal=None, to_learn_from=failed)
        return replace(progress, setbacks=setbacks)

    async def _discard_worker(self) -> None:
        if self._worker.facts.pid:
            await self._worker.close()
            self._journal.worker_restarted()

    # The first plan, which starts from the ledger and becomes the reference for later ones

    async def inherit(self, progress: LoadProgress) -> LoadProgress:
        """Take over what earlier starts learnt about this model, on this machine and under these limits."""
        worker = self._worker
        hardware = await worker.survey()
        spec, facts = worker.spec, worker.facts
        scope = Scope.of(spec.id, facts.fingerprint, facts.engine, hardware, spec.requested, worker.limits)
        found = await self._journal.inheritance(scope)
        if not found:
            return replace(progress, scope=scope)
        return replace(
            progress,
            scope=scope,
            learned=worker.clamp_unusable_memory(hardware, found.learned),
            learned_if_nothing_fits=found.learned.forgotten(),
            fallbacks=found.fallbacks,
            to_learn_from=found.unremedied or progress.to_learn_from,
        )

    async def plan_as_if_nothing_failed(self, proposal: Proposal, hardware: Hardware) -> Plan:
        if proposal.learned.is_restrictive or proposal.usual_context:
            with suppress(NoFitError):
                return (await self._worker.propose(hardware, LearnedLimits())).plan
        return proposal.plan

    async def _record_first_plan(self, progress: LoadProgress, proposal: Proposal, hardware: Hardware) -> LoadProgress:
        assert progress.scope, "the ledger has been read"
        settings, failed = proposal.plan.settings, progress.to_improve_on
        unhindered = await self.plan_as_if_nothing_failed(proposal, hardware)
        await self._look_for_regressions(unhindered, progress.scope)
        losses = await self._losses_not_by_choice(unhindered, hardware)
        await self._worker.speedometer(unhindered)

        # What the latest failure costs is told as a fallback of its own, so only the lessons before it count here.
        earlier: tuple[Fallback, ...] = ()
        if failed and progress.fallbacks:
            earlier = inherited(progress.fallbacks, unhindered.settings, failed.settings, time.time())
        elif not failed and progress.learned.is_restrictive:
            earlier = inherited(progress.fallbacks, unhindered.settings, settings, time.time())
        reference = reference_settings(unhindered, self._worker.spec.requested)
        fallbacks = in_force(earlier, reference, settings)
        self._journal.first_planned(unhindered, reference, losses, fallbacks)
        return replace(progress, is_first_plan=False, fallbacks=fallbacks)

    async def _losses_not_by_choice(self, plan: Plan, hardware: Hardware) -> tuple[Fallback, ...]:
        """The named settings that the plan lowers, less those lost only to a limit that an operator has set since."""
        worker, requested = self._worker, self._worker.spec.requested
        losses = named_losses(plan, requested, time.time())
        if not losses or worker.limits == self._configured_limits:
            return losses
        machine = structs.replace(worker.machine(hardware, LearnedLimits()), limits=self._configured_limits)
        try:
            as_configured = await worker.plan(requested, machine.budget(), LearnedLimits())
        except NoFitError:
            return losses
        lost_anyway = {loss.setting for loss in named_losses(as_configured, requested, 0)}
        return tuple(loss for loss in losses if loss.setting in lost_anyway)

    async def _look_for_regressions(self, plan: Plan, scope: Scope) -> None:
        """Dry-run the ledger's baseline. It stays the baseline for as long as the engine needs more for it."""
        self._journal.update(regressions=())
        baseline = await self._journal.baseline(scope, plan.settings)
        devices = plan.settings.devices + (baseline.settings.devices if baseline else ())
        if self._worker.stand_ins(devices):
            return
        if baseline:
            with suppress(RefusedError):
                memory = await self._worker.dry_run(baseline.settings)
                if grown := regressions(baseline.memory, memory, baseline.engine):
                    self._journal.regressed(grown, baseline.settings, plan.settings)
                    return
        await self._journal.set_baseline(scope, plan)


def _with_device_at_fault(failed: Attempt, hardware: Hardware) -> Failure | None:
    """The attempt's failure, naming the device that lacked memory if only one can have."""
    failure = failed.failure
    if failure and failure.out_of_memory:
        devices = retry.devices_at_fault(failure, failed, hardware)
        if len(devices) == 1:
            return structs.replace(failure, device=devices[0])
    return failure


def _missing_device(settings: Settings, hardware: Hardware) -> Failure | None:
    """Why settings that nothing failed on could not be loaded. None if they were only sized on a stand-in."""
    for name in settings.devices:
        device = hardware.device(name)
        if not device:
            return Failure(Cause.RPC, words="a node is gone")
        if device.untouched:
            return Failure(Cause.ESTIMATE, name, words=no_room(device))
    return None

"""Choose a job's next attempt: gather what the decisions in `fit/` need, and record what they give up."""

import time
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from fitserve.fit.attempt import Attempt, Fallback, regressions
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Hardware, footprints
from fitserve.fit.plan import NoFitError, Plan, Proposal, no_room
from fitserve.fit.planner.reasons import in_words
from fitserve.fit.recovery.fallbacks import caused_by, in_force, inherited, named_losses, requested_settings
from fitserve.fit.recovery.retry import devices_at_fault, learn
from fitserve.fit.settings import Settings
from fitserve.planning.session import PlanningSession
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.job import Floors, Job
from fitserve.supervisor.journal import Journal
from fitserve.supervisor.ledger import Ledger, Scope
from fitserve.worker.process import RefusedError


class Choice(NamedTuple):
    proposal: Proposal
    fallbacks: tuple[Fallback, ...] = ()  # how it differs from the attempt before


class Planning:
    def __init__(self, model: PlanningSession, journal: Journal, ledger: Ledger, configured: Limits) -> None:
        self._model, self._journal, self._ledger, self._configured = model, journal, ledger, configured

    async def under_new_limits(self, hardware: Hardware, floors: Floors) -> tuple[Job, Settings]:
        """As a start under them would be planned, so that nothing learnt under one limit is filed under another.

        With the settings that then count as requested.
        """
        fit = self._journal.fit
        job = Job(floors=floors, learned=fit.learned, fallbacks=fit.fallbacks)
        await self._inherit(job)
        job.failed, job.next = None, await self._model.propose(hardware, job.learned, floors())
        first = await self._without_lessons(job.next, hardware)
        return job, requested_settings(first, self._model.spec.requested)

    async def choose(self, job: Job) -> Choice | list[str]:
        """The next attempt, or the models that must be evicted first. Raises `CannotServeError` if there is none."""
        if job.next:
            await self._model.survey()  # a new worker has yet to meet the nodes
            if await self._model.prepare_for(job.next.plan.settings):
                await self._model.speedometer(job.next.plan)
                return Choice(job.next)
        await self._model.unload()
        if job.from_ledger and not job.inherited:
            await self._inherit(job)
        if job.failed and not job.learnt_from_failed:
            hardware = await self._learn(job, job.failed)
        else:
            hardware = await self._model.survey()
        found = await self._plan_or_evict(job, hardware)
        while isinstance(found, Proposal) and not await self._model.prepare_for(found.plan.settings):
            hardware = await self._model.survey()
            found = await self._plan_or_evict(job, hardware)
        if isinstance(found, list):
            return found
        await self._model.speedometer(found.plan)
        if job.from_ledger:
            return await self._announce_first(job, found, hardware)
        failure: Failure | None
        if job.failed and job.failed.failure:
            before, failure = job.failed.settings, job.failed.failure
        else:
            before = self._journal.snapshot.attempts[-1].settings
            failure = _device_missing(job.next.plan.settings if job.next else before, hardware)
        if job.is_worth_loading and not job.is_worth_loading(found.plan):
            raise CannotServeError(in_words(failure) if failure else "the card has less room than it seemed")
        return Choice(found, self._fall_back(job, failure, before, found.plan.settings, hardware) if failure else ())

    async def _inherit(self, job: Job) -> None:
        hardware, spec, facts = await self._model.survey(), self._model.spec, self._model.facts
        scope = self._journal.scope = Scope.of(
            spec.id, facts.fingerprint, facts.engine, hardware, spec.requested, self._model.limits
        )
        job.inherited = True
        if found := await self._ledger.in_order(lambda: self._ledger.inherit(scope)):
            job.learned, job.fallbacks = self._model.credible(hardware, found.learned), found.fallbacks
            job.lessons_in_reserve = found.learned.forgotten()  # a wrong lesson must not refuse a model for ever
            if found.unremedied:
                job.answer(found.unremedied)

    async def _learn(self, job: Job, failed: Attempt) -> Hardware:
        requested, shape = self._model.spec.requested, self._model.shape
        spilled = failed.failure and failed.failure.cause is Cause.SPILL  # so every allocation would succeed
        hardware = await self._model.survey(trial={} if spilled else footprints(failed.predicted))
        learned = learn(failed, requested, shape, hardware, job.learned)
        if learned is None and failed.failure and failed.outcome == "failed" and not job.from_ledger:
            raise CannotServeError(f"cannot be loaded ({failed.failure.cause}): {in_words(failed.failure)}")
        if failed.outcome == "crashed" and job.learned.is_restrictive and not job.from_ledger:
            # Faults that have passed can pile up lessons until nothing fits.
            job.lessons_in_reserve = learn(failed, requested, shape, hardware, job.learned.forgotten())
        job.learned, job.learnt_from_failed = learned or job.learned, True
        job.remedied |= learned is not None
        return hardware

    async def _plan_or_evict(self, job: Job, hardware: Hardware) -> Proposal | list[str]:
        evictable = self._model.evictable() if job.evicts else []
        if victims := await self._model.choose_victims(evictable, self._model.spec.requested, hardware, job.learned):
            return victims
        try:
            return await self._model.propose(hardware, job.learned, job.floors())
        except NoFitError as error:
            if job.lessons_in_reserve is None or job.lessons_in_reserve == job.learned:
                failure = job.failed and job.failed.failure
                raise CannotServeError(f"{in_words(failure)}, and now {error}" if failure else str(error)) from error
        self._journal.log.lessons_dropped()
        job.learned, job.lessons_in_reserve = job.lessons_in_reserve, None
        if job.from_ledger:
            job.fallbacks, job.failed = (), None
        return await self._plan_or_evict(job, hardware)

    async def _announce_first(self, job: Job, proposal: Proposal, hardware: Hardware) -> Choice:
        journal, requested, settings = self._journal, self._model.spec.requested, proposal.plan.settings
        first = await self._without_lessons(proposal, hardware)
        await self._look_for_regressions(first)
        reference, named = requested_settings(first, requested), await self._unchosen_losses(first, hardware)
        # What an unremedied failure costs is told as its own fallback, below.
        taught = job.failed.settings if job.failed else settings
        costs_something = job.fallbacks if job.failed else job.learned.is_restrictive
        earlier = inherited(job.fallbacks, first.settings, taught, time.time()) if costs_something else ()
        job.from_ledger, job.fallbacks = False, in_force(earlier, reference, settings)
        journal.update(requested=reference)
        counted = journal.snapshot.totals.fallbacks  # a swap inherits what this very server has learnt
        journal.count_fallbacks(named + tuple(f for f in job.fallbacks if (f.cause, f.setting) not in counted))
        journal.log.planned(first, named, await self._model.speedometer(first))
        journal.log.inherited(job.fallbacks)
        if job.failed and job.failed.failure:
            named += self._fall_back(job, job.failed.failure, job.failed.settings, settings, hardware)
        return Choice(proposal, named)

    async def _without_lessons(self, proposal: Proposal, hardware: Hardware) -> Plan:
        if proposal.learned.is_restrictive or proposal.usual_context:
            with suppress(NoFitError):
                return (await self._model.propose(hardware, LearnedLimits())).plan
        return proposal.plan

    async def _unchosen_losses(self, plan: Plan, hardware: Hardware) -> tuple[Fallback, ...]:
        """What is lost only to a limit that an operator set while the server ran is no fallback."""
        requested = self._model.spec.requested
        losses = named_losses(plan, requested, time.time())
        if losses and self._model.limits != self._configured:
            budget = replace(self._model.machine(hardware, LearnedLimits()), limits=self._configured).budget()
            with suppress(NoFitError):
                anyway = {
                    each.setting
                    for each in named_losses(await self._model.plan(requested, budget, LearnedLimits()), requested, 0)
                }
                return tuple(each for each in losses if each.setting in anyway)
        return losses

    def _fall_back(
        self, job: Job, failure: Failure, before: Settings, after: Settings, hardware: Hardware
    ) -> tuple[Fallback, ...]:
        if job.failed and failure.out_of_memory and len(named := devices_at_fault(failure, job.failed, hardware)) == 1:
            failure = replace(failure, device=named[0])
        fallbacks = caused_by(failure.cause, before, after, time.time())
        job.fallbacks += fallbacks
        self._journal.count_fallbacks(fallbacks)
        self._journal.log.fell_back(failure, before, after, fallbacks, self._model.speeds.meter(self._model.facts))
        return fallbacks

    async def _look_for_regressions(self, plan: Plan) -> None:
        """The baseline stays until the engine is as lean again, or the model's history is forgotten."""
        ledger, scope = self._ledger, self._journal.scope
        assert scope, "the job has inherited"
        self._journal.update(regressions=())
        baseline = await ledger.in_order(lambda: ledger.baseline(scope, plan.settings))
        if self._model.stand_ins([*plan.settings.devices, *(baseline.settings.devices if baseline else ())]):
            return
        if baseline:
            with suppress(RefusedError):
                if found := regressions(baseline.memory, await self._model.dry_run(baseline.settings), baseline.engine):
                    self._journal.update(regressions=found)
                    self._journal.log.regressed(found, baseline.settings, plan.settings)
                    return
        await ledger.in_order(lambda: ledger.set_baseline(scope, plan.settings, plan.memory))


def _device_missing(settings: Settings, hardware: Hardware) -> Failure | None:
    """Why settings that nothing failed on could not be loaded. None if they were only sized on a stand-in."""
    for name in settings.devices:
        if not (device := hardware.device(name)):
            return Failure(Cause.RPC, words="a node is gone")
        if device.untouched:
            return Failure(Cause.ESTIMATE, name, words=no_room(device))
    return None

"""Reloads by choice: find settings for a longer prompt or for new limits, or better ones than a degraded model has."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from fitserve.fit.budget import Budget, Limits, changes_in_words
from fitserve.fit.learned_limits import Backoff, LearnedLimits
from fitserve.fit.memory import Hardware
from fitserve.fit.plan import NoFitError, Plan, Proposal
from fitserve.fit.planner.defaults import longest_context
from fitserve.fit.planner.reasons import differences
from fitserve.fit.recovery import comeback
from fitserve.fit.settings import Settings
from fitserve.fit.sharing import sacrifices
from fitserve.planning.session import PlanningSession
from fitserve.planning.spec import Policy
from fitserve.protocol import messages as m
from fitserve.supervisor.job import Job, Refit
from fitserve.supervisor.journal import Journal
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.planning import Planning
from fitserve.supervisor.requests import InFlight
from fitserve.supervisor.states import LimitsChanged

T = TypeVar("T")

REFUSAL_HOLDS_SECONDS = 60
LONG_CONTEXT_STAYS_FOR = 10  # comeback periods: the conversation that needed it may go on


class _Review(NamedTuple):
    """One that found nothing, so that the next need not plan again unless something has changed."""

    question: object
    budget: Budget
    refused: list[dict[str, int]]  # the probes that failed


class Refits:
    def __init__(
        self,
        model: PlanningSession,
        journal: Journal,
        planning: Planning,
        neighbours: Neighbours,
        requests: InFlight,
        policy: Policy,
    ) -> None:
        self._planning = planning
        self._model, self._journal, self._neighbours, self._requests = model, journal, neighbours, requests
        self._enabled, self._period = policy.comeback, policy.comeback_seconds
        self._comebacks = Backoff()
        self._first: Settings | None = None  # as this server first requested them under the limits in force
        self._first_limits: Limits | None = None
        self.loaded()

    def loaded(self, *, went_back: bool = False) -> None:
        self._reviewed = self._long_context_used = time.monotonic()
        self._fruitless: _Review | None = None
        snapshot, self._loaded_beside = self._journal.snapshot, self._loaded_neighbours()
        if snapshot.fit and snapshot.fit.limits != self._first_limits:
            self._first, self._first_limits = snapshot.requested, snapshot.fit.limits
        if not went_back:
            self._out_of_reach = (0, 0.0)  # a prompt length that no settings could hold, and when

    async def for_longer_prompt(self, needed: int, answer: int) -> Refit | None:
        """Settings that hold `needed` tokens, with room for the answer and the next turn if that costs little."""
        requested, fit = self._model.spec.requested, self._journal.fit
        too_long, when = self._out_of_reach
        hopeless = 0 < too_long <= needed and time.monotonic() - when < REFUSAL_HOLDS_SECONDS
        if needed <= fit.plan.settings.context or hopeless or await self._model.changed_files():
            return None
        most = longest_context(requested, self._model.shape)
        floors = [min(most, needed + answer), needed]
        try:
            proposal = await self._plan_longer(floors, roomy=min(most, floors[0] * 5 // 4))
        except NoFitError:
            proposal = None
        self._out_of_reach = needed, time.monotonic()  # until a load shows otherwise
        if not proposal or proposal.plan.settings.context < needed:
            return None
        job = Job(
            floors=lambda: floors,
            is_worth_loading=lambda plan: plan.settings.context >= needed,
            learned=fit.learned,
            fallbacks=fit.fallbacks,
            next=proposal,
        )
        return Refit(job, "longer_prompt", f"refitting for a prompt of {needed:,} tokens")

    async def _plan_longer(self, floors: list[int], roomy: int) -> Proposal:
        model, learned = self._model, self._journal.fit.learned
        requested = replace(model.spec.requested, min_context=floors[-1])

        async def plan(hardware: Hardware) -> Proposal | list[str]:
            idle = model.evictable(idle_since=time.monotonic())
            if victims := await model.choose_victims(idle, requested, hardware, learned):
                return victims
            tight, spare = [await model.propose(hardware, learned, each) for each in (floors, [roomy, *floors])]
            on_gpus = [each.plan.settings.all_on_gpus(model.shape.layers) for each in (tight, spare)]
            return tight if on_gpus == [True, False] else spare

        return await self._with_room_made(plan)

    async def _with_room_made(self, plan: Callable[[Hardware], Awaitable[T | list[str]]]) -> T:
        """`plan` runs in this model's turn, and may name idle models to evict before it is asked again."""
        while True:
            async with self._neighbours.turn:
                await self._model.look_at_other_cards()
                found = await plan(await self._model.survey())
            if not isinstance(found, list):
                return found
            await self._neighbours.evict(found, self._model.spec.id, idle_only=True)

    async def for_new_limits(self, event: LimitsChanged) -> Refit | None:
        """Raises `NoFitError`."""
        fit = self._journal.fit
        job, reference = await self._with_room_made(
            lambda hardware: self._planning.under_new_limits(hardware, self._requests.floors)
        )
        assert job.next, "it has been planned"
        plan = job.next.plan
        if plan.settings.context < min(fit.plan.settings.context, self._requests.needed_context):
            event.too_short.append(plan.settings.context)
            return None
        self._journal.update(requested=reference)
        self._requests.keep_within(plan.settings.context)
        fits = all(
            each.total <= plan.budget.of(each.device)
            for each in fit.plan.memory
            if each.device in plan.settings.devices
        )
        if not fits or differences(fit.plan.settings, plan.settings, ["prompt_cache"]):
            return Refit(job, "limit", f"refitting for new limits ({changes_in_words(fit.limits, job.next.limits)})")
        self._journal.keep_load(job.next, job.fallbacks)
        self.loaded()
        return None

    async def without_lessons(self) -> Refit | None:
        """The lessons go once the better settings have loaded, or at once if there are none."""
        fit, floors = self._journal.fit, self._requests.floors

        def is_worth_loading(plan: Plan) -> bool:
            long_enough = plan.settings.context >= min(fit.plan.settings.context, self._requests.needed_context)
            return long_enough and comeback.is_step_up(fit.plan, plan, [each.setting for each in fit.fallbacks])

        if not fit.learned.is_restrictive:
            return None
        with suppress(NoFitError):
            proposal = await self._with_room_made(
                lambda hardware: self._model.propose(hardware, LearnedLimits(), floors())
            )
            if is_worth_loading(proposal.plan) and not await self._model.changed_files():
                job = Job(floors=floors, is_worth_loading=is_worth_loading, next=proposal)
                return Refit(job, "comeback", "what earlier failures taught was forgotten")
        await self._journal.start_afresh()
        return None

    def review_is_due(self) -> bool:
        fit, now = self._journal.fit, time.monotonic()
        if self._requests.take_longest() > (fit.usual_context or 0):
            self._long_context_used = now
        due = comeback.review_is_due(self._period, since_review=now - self._reviewed, idle_seconds=self._idle_seconds)
        return self._enabled and due and not self._neighbours.sharing_anew and self._could_be_better()

    def _could_be_better(self) -> bool:
        fit = self._journal.fit
        if (
            fit.degraded
            or fit.usual_context
            or fit.learned.is_restrictive
            or sacrifices(fit.plan, self._model.spec.requested)
        ):
            return True
        # Spare context is taken back from other programs, but not from our own models, which will want it again.
        shorter = self._first is not None and fit.plan.settings.context < self._first.context
        return shorter and self._loaded_beside <= self._loaded_neighbours()

    def _loaded_neighbours(self) -> set[str]:
        return {each.model for each in self._neighbours.of(self._model.spec.id) if each.held or each.promised}

    @property
    def _idle_seconds(self) -> float:
        snapshot = self._journal.snapshot
        return 0 if snapshot.in_use else time.monotonic() - snapshot.last_used

    async def review(self) -> Refit | None:
        """Better settings, if memory is free again, a lesson is due to be tried, or a long context is not needed."""
        try:
            if await self._model.changed_files():  # there would be no going back
                return None
            return await self._with_room_made(self._review)
        finally:
            self._reviewed = time.monotonic()

    async def _review(self, hardware: Hardware) -> Refit | list[str] | None:
        fit, now = self._journal.fit, time.time()
        retrial = comeback.retrial_is_due(fit.learned, self._period, now, idle=self._idle_seconds >= self._period)
        unused_for = time.monotonic() - self._long_context_used
        shrinks = bool(fit.usual_context) and unused_for >= LONG_CONTEXT_STAYS_FOR * self._period
        if not (retrial or comeback.wait_is_over(self._comebacks, self._period, now)):
            return None
        # A model that a fault pushed off the GPU may have lost its place to one that is now used less.
        idle = self._model.evictable(idle_since=self._journal.snapshot.last_used)
        options = comeback.lessons_to_try(fit.learned, retrial=retrial)
        question, budget = (retrial, shrinks, idle), self._model.budget(hardware, options[0])
        if await self._nothing_has_changed(question, budget):
            return None
        cautious = self._model.credible(hardware, options[-1])
        if victims := await self._model.choose_victims(idle, self._model.spec.requested, hardware, cautious):
            return victims

        def floors() -> Sequence[int]:
            kept = [fit.plan.settings.context] if fit.usual_context and not shrinks else []
            return sorted([*kept, *self._requests.floors()], reverse=True)[:1]

        def is_worth_loading(plan: Plan) -> bool:
            needed = max([self._requests.needed_context, *floors()])
            if plan.settings.context < min(fit.plan.settings.context, needed):
                return False
            if shrinks:
                return bool(differences(fit.plan.settings, plan.settings))
            return comeback.is_step_up(fit.plan, plan, [each.setting for each in fit.fallbacks])

        refused = []
        for learned in options:
            try:
                proposal = await self._model.propose(hardware, learned, floors())
            except NoFitError:
                break
            if not is_worth_loading(proposal.plan):
                if retrial and learned is options[0] and await self._is_planned_anyway(proposal, hardware, floors()):
                    await self._journal.start_afresh()
                break  # nor would any more cautious one be
            if await self._probe(sizes := comeback.probe_sizes(proposal.plan, hardware, fit.learned, learned)):
                job = Job(floors=floors, is_worth_loading=is_worth_loading, next=proposal)
                job.learned, job.fallbacks = (
                    self._count_try(learned, retrial),
                    fit.fallbacks if learned.is_restrictive else (),
                )
                why = "trying again without what earlier failures taught" if retrial else "memory is free again"
                return Refit(job, "comeback", "no request needs the longer context" if shrinks else why)
            refused.append(sizes)
        self._fruitless = None if self._requests.floors() else _Review(question, budget, refused)
        return None

    async def _is_planned_anyway(self, proposal: Proposal, hardware: Hardware, floors: Sequence[int]) -> bool:
        """Whether the lessons cost nothing now, so that they can go without a reload."""
        with suppress(NoFitError):
            cautious = await self._model.propose(hardware, self._journal.fit.learned, floors)
            return cautious.plan.settings == proposal.plan.settings
        return False

    async def _nothing_has_changed(self, question: object, budget: Budget) -> bool:
        fit, last = self._journal.fit, self._fruitless
        if last is None and not fit.learned.corrections.withheld:
            last = _Review((False, False, []), fit.plan.budget, [])
        if last is None or last.question != question or comeback.has_grown(last.budget, budget):
            return False
        return not (last.refused and await self._probe(last.refused[-1]))

    async def _probe(self, sizes: dict[str, int]) -> bool:
        return not sizes or (await self._model.call(m.Probe(sizes), m.Probed)).given

    def _count_try(self, learned: LearnedLimits, retrial: bool) -> LearnedLimits:
        fit, now = self._journal.fit, time.time()
        if not retrial:
            self._comebacks = comeback.after_a_try(self._comebacks, self._period, now)
            return learned
        retrials = comeback.after_a_try(learned.retrials, self._period, now)
        self._journal.update(fit=replace(fit, learned=replace(fit.learned, retrials=retrials)))
        return replace(learned, retrials=retrials)

"""Find settings for a reload by choice: for new limits, or to come back from a fallback or from a long context.

The model goes on serving while these are planned. Each returns a `Refit` for the load loop, or None to stay as it is.
"""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from fitserve.fit.budget import Budget, Limits, changes_in_words
from fitserve.fit.learned_limits import Backoff, LearnedLimits
from fitserve.fit.memory import Hardware
from fitserve.fit.plan import NoFitError, Plan, Proposal
from fitserve.fit.planner.card_choice import uses_a_slower_card
from fitserve.fit.planner.reasons import differences
from fitserve.fit.recovery import comeback
from fitserve.fit.recovery.fallbacks import reference_settings
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sharing import sacrifices
from fitserve.planning.spec import Policy
from fitserve.planning.stages import is_about_as_fast
from fitserve.protocol import messages as m
from fitserve.protocol.status import RefitReason
from fitserve.supervisor.arbiter import Arbiter, NeedsRoomError
from fitserve.supervisor.model.load import Loader, LoadGoal, LoadProgress
from fitserve.supervisor.model.worker import ModelWorker
from fitserve.supervisor.record.journal import Journal
from fitserve.supervisor.requests.in_flight import InFlight

LONG_CONTEXT_STAYS_FOR = 10  # comeback periods: the conversation that needed it may go on
ROOM_FOR_NEXT_TURN = 1.25


class Refit(NamedTuple):
    progress: LoadProgress
    goal: LoadGoal
    reason: RefitReason  # as the metrics count it
    why: str  # as the log says it


class ContextTooShortError(Exception):
    """New limits leave a context that a running answer might not fit."""

    def __init__(self, context: int) -> None:
        self.context = context


class _Occasion(NamedTuple):
    """What a review looks for, besides free memory."""

    retries_lessons: bool = False
    shorter_context: int | None = None  # that would do, in place of one that has grown
    drops_kept_kv_type: bool = False
    evictable: tuple[str, ...] = ()


class _FruitlessReview(NamedTuple):
    """Kept so that the next review need not plan again unless something has changed."""

    occasion: _Occasion
    budget: Budget
    refused_probe: dict[str, int] | None = None


class Refitter:
    def __init__(
        self, worker: ModelWorker, loader: Loader, journal: Journal, arbiter: Arbiter, answers: InFlight, policy: Policy
    ) -> None:
        self._worker = worker
        self._loader = loader
        self._journal = journal
        self._arbiter = arbiter
        self._answers = answers
        self._comes_back = policy.comeback
        self._period = policy.comeback_seconds
        self._comebacks = Backoff()
        self._first_reference: Settings | None = None  # this server's first, under `_first_limits`
        self._first_limits: Limits | None = None
        self._loaded_for = worker.spec.requested
        self.note_load()

    def note_load(self) -> None:
        self._reviewed_at = time.monotonic()
        self._fruitless: _FruitlessReview | None = None
        self._loaded_beside = self._loaded_neighbours()
        snapshot = self._journal.snapshot
        requested, self._loaded_for = self._loaded_for, self._worker.spec.requested
        if snapshot.load and (snapshot.load.limits != self._first_limits or requested != self._loaded_for):
            self._first_reference = snapshot.reference
            self._first_limits = snapshot.load.limits

    # An operator's actions

    async def for_new_limits(self) -> Refit | None:
        """Plan as a start under them would, so that nothing learnt under one limit is filed under another.

        Raises `NoFitError` or `ContextTooShortError`.
        """
        last, goal = self._journal.last_load, LoadGoal(required_contexts=self._answers.required_contexts)
        async with self.turn_to_plan() as hardware:
            progress = await self._loader.inherit(LoadProgress(learned=last.learned, fallbacks=last.fallbacks))
            proposal = await self._worker.propose(hardware, progress.learned, goal.required_contexts())
            unhindered = await self._loader.plan_as_if_nothing_failed(proposal, hardware)
        plan = proposal.plan
        if self.would_cut_an_answer(plan):
            raise ContextTooShortError(plan.promised_context)
        self._journal.update(reference=reference_settings(unhindered, self._worker.spec.requested))
        self._answers.keep_within(plan.promised_context)

        usages = [usage for usage in last.plan.memory if usage.device in plan.settings.devices]
        still_fits = all(usage.total <= plan.budget.of(usage.device) for usage in usages)
        has_new_settings = self._worker.spec.requested != self._loaded_for
        is_as_requested = not has_new_settings or plan.settings == last.plan.settings
        if still_fits and is_as_requested and not differences(last.plan.settings, plan.settings, ["prompt_cache"]):
            assert progress.scope, "the ledger has been read"
            self._journal.keep_load(proposal, progress.scope, progress.fallbacks)
            self.note_load()
            return None
        progress = replace(progress, is_first_plan=False, proposal=proposal, to_learn_from=None)
        why = f"refitting for new limits ({changes_in_words(last.limits, proposal.limits)})"
        return Refit(progress, goal, "limit", "refitting for new settings" if has_new_settings else why)

    async def without_lessons(self) -> Refit | None:
        """The lessons go once better settings have loaded, or at once if there are none."""
        last = self._journal.last_load
        if not last.learned.is_restrictive:
            return None

        def is_worth_loading(plan: Plan) -> bool:
            return not self.would_cut_an_answer(plan) and self._is_step_up(plan)

        goal = LoadGoal(required_contexts=self._answers.required_contexts, is_worth_loading=is_worth_loading)
        with suppress(NoFitError):
            async with self.turn_to_plan() as hardware:
                proposal = await self._worker.propose(hardware, LearnedLimits(), goal.required_contexts())
            if is_worth_loading(proposal.plan) and not await self._worker.changed_files():
                progress = replace(LoadProgress.after(last, proposal), learned=LearnedLimits(), fallbacks=())
                return Refit(progress, goal, "comeback", "what earlier failures taught was forgotten")
        await self._journal.drop_lessons()
        return None

    # Coming back

    def review_is_due(self) -> bool:
        now = time.monotonic()
        if not self._comes_back or self._arbiter.is_changing_limits:
            return False
        due = comeback.review_is_due(self._period, since_review=now - self._reviewed_at, idle_seconds=self._idle_for)
        return due and self._could_be_better()

    async def review(self) -> Refit | None:
        """Better settings, if memory is free again, a lesson is due to be tried, or a long context is not needed."""
        try:
            if await self._worker.changed_files():  # there would be no going back
                return None
            async with self.turn_to_plan() as hardware:
                occasion = self._occasion()
                return await self._look_for_better(occasion, hardware) if occasion else None
        finally:
            self._reviewed_at = time.monotonic()

    def _could_be_better(self) -> bool:
        last = self._journal.last_load
        if last.degraded or last.usual_context or last.plan.keeps_kv_type or last.learned.is_restrictive:
            return True
        if sacrifices(last.plan, self._worker.spec.requested) or uses_a_slower_card(last.plan):
            return True
        # Spare context is taken back from other programs, but not from our own models, which will want it again.
        has_shrunk = self._first_reference is not None and last.plan.settings.context < self._first_reference.context
        return has_shrunk and self._loaded_beside <= self._loaded_neighbours()

    def _occasion(self) -> _Occasion | None:
        """None while the back-off after an earlier comeback lasts."""
        last, period, now = self._journal.last_load, self._period, time.time()
        retries_lessons = comeback.retrial_is_due(last.learned, period, now, idle=self._idle_for >= period)
        if not retries_lessons and not comeback.wait_is_over(self._comebacks, period, now):
            return None
        # A model that a fault pushed off the GPU may have lost its place to one that is now used less.
        used_less = self.idle_models(since=self._journal.snapshot.last_used)
        if self._journal.snapshot.gave_room:  # and must not evict the model that it gave it to
            used_less = []
        drops_kept_kv_type = last.plan.keeps_kv_type and not self._worker.kv_type_to_keep
        return _Occasion(retries_lessons, self._shorter_context(), drops_kept_kv_type, tuple(used_less))

    def _shorter_context(self) -> int | None:
        """What would hold the conversations that may go on, if the context has grown beyond that."""
        last = self._journal.last_load
        longest = max(self._answers.longest, self._answers.lengths.longest(LONG_CONTEXT_STAYS_FOR * self._period))
        if not last.usual_context:
            return None
        if longest <= last.usual_context:
            return 0
        with_room = int(longest * ROOM_FOR_NEXT_TURN)
        return with_room if with_room < last.plan.settings.context else None

    async def _look_for_better(self, occasion: _Occasion, hardware: Hardware) -> Refit | None:
        worker, last = self._worker, self._journal.last_load
        options = comeback.lessons_to_try(last.learned, retrial=occasion.retries_lessons)
        boldest, most_cautious = options[0], worker.clamp_unusable_memory(hardware, options[-1])
        budget = worker.budget(hardware, boldest)
        if await self._nothing_has_changed(occasion, budget):
            return None
        await self.require_room(list(occasion.evictable), worker.spec.requested, hardware, most_cautious)

        goal = self._comeback_goal(occasion)
        assert goal.is_worth_loading, "a comeback is a choice"
        refused_probe = None
        for learned in options:
            try:
                proposal = await worker.propose(hardware, learned, goal.required_contexts())
            except NoFitError:
                break
            if not goal.is_worth_loading(proposal.plan):
                is_retrial = occasion.retries_lessons and learned is boldest
                if is_retrial and await self._lessons_cost_nothing(proposal, hardware, goal.required_contexts()):
                    await self._journal.drop_lessons()
                break  # nor would a more cautious plan be
            probe = comeback.probe_sizes(proposal.plan, hardware, last.learned, learned)
            if await self._devices_give(probe):
                return self._comeback(occasion, proposal, goal)
            refused_probe = probe
        is_busy = bool(self._answers.required_contexts())  # then the result says little about the next review's
        self._fruitless = None if is_busy else _FruitlessReview(occasion, budget, refused_probe)
        return None

    def _comeback_goal(self, occasion: _Occasion) -> LoadGoal:
        last = self._journal.last_load
        present = last.plan.settings

        def required_contexts() -> Sequence[int]:
            contexts = self._answers.required_contexts()
            if last.usual_context:
                contexts.append(present.context if occasion.shorter_context is None else occasion.shorter_context)
            return [max(contexts)] if contexts else []

        def is_worth_loading(plan: Plan) -> bool:
            is_too_short = plan.settings.context < min(max(required_contexts(), default=0), present.context)
            if is_too_short or self.would_cut_an_answer(plan):
                return False
            if occasion.shorter_context:  # between two stages, only speed is worth a reload
                return not is_about_as_fast(last.plan, plan, self._worker.shape)
            if occasion.shorter_context == 0 or occasion.drops_kept_kv_type:
                return bool(differences(present, plan.settings))
            return self._is_step_up(plan)

        return LoadGoal(required_contexts=required_contexts, is_worth_loading=is_worth_loading)

    def _comeback(self, occasion: _Occasion, proposal: Proposal, goal: LoadGoal) -> Refit:
        """Count the try, which doubles the wait before the next."""
        last, learned, now = self._journal.last_load, proposal.learned, time.time()
        if occasion.retries_lessons:
            retrials = comeback.after_a_try(learned.retrials, self._period, now)
            learned = structs.replace(learned, retrials=retrials)
            self._journal.count_retrial(retrials)
            why = "trying again without what earlier failures taught"
        else:
            self._comebacks = comeback.after_a_try(self._comebacks, self._period, now)
            why = "memory is free again"
        if occasion.shorter_context is not None:
            why = "no request needs the longer context"
        elif occasion.drops_kept_kv_type:
            why = "no conversation needs the cache type that was kept for it"
        fallbacks = last.fallbacks if learned.is_restrictive else ()
        progress = replace(LoadProgress.after(last, proposal), learned=learned, fallbacks=fallbacks)
        return Refit(progress, goal, "comeback", why)

    async def _lessons_cost_nothing(self, without: Proposal, hardware: Hardware, contexts: Sequence[int]) -> bool:
        """Whether the plan is the same with the lessons as without, so that they can go without a reload."""
        with suppress(NoFitError):
            cautious = await self._worker.propose(hardware, self._journal.last_load.learned, contexts)
            return cautious.plan.settings == without.plan.settings
        return False

    async def _nothing_has_changed(self, occasion: _Occasion, budget: Budget) -> bool:
        last, earlier = self._journal.last_load, self._fruitless
        if earlier is None and not last.learned.corrections.withheld:
            earlier = _FruitlessReview(_Occasion(), last.plan.budget)  # the load itself found nothing better
        if earlier is None or earlier.occasion != occasion or comeback.has_grown(earlier.budget, budget):
            return False
        return earlier.refused_probe is None or not await self._devices_give(earlier.refused_probe)

    async def _devices_give(self, sizes: dict[str, int]) -> bool:
        return not sizes or (await self._worker.call(m.Probe(sizes), m.Probed)).given

    # Shared by all refits, those of `growth.py` too

    @asynccontextmanager
    async def turn_to_plan(self) -> AsyncIterator[Hardware]:
        async with self._arbiter.load_lock:
            await self._worker.look_at_unused_cards()
            yield await self._worker.survey()

    async def require_room(
        self, idle_models: list[str], requested: RequestedSettings, hardware: Hardware, learned: LearnedLimits
    ) -> None:
        """Raises `NeedsRoomError` if the plan would be better without some of these models."""
        if victims := await self._worker.choose_victims(idle_models, requested, hardware, learned):
            still_idle = self.idle_models()  # one may have got a request meanwhile
            raise NeedsRoomError([victim for victim in victims if victim in still_idle])

    def idle_models(self, since: float | None = None) -> list[str]:
        return self._arbiter.evictable_for(
            self._worker.spec.id, idle_since=time.monotonic() if since is None else since
        )

    def _loaded_neighbours(self) -> set[str]:
        neighbours = self._arbiter.neighbours_of(self._worker.spec.id)
        return {neighbour.model for neighbour in neighbours if neighbour.held or neighbour.promised}

    def would_cut_an_answer(self, plan: Plan) -> bool:
        needed = self._answers.needed_context
        return plan.promised_context < min(needed, self._journal.snapshot.promised_context)

    def _is_step_up(self, plan: Plan) -> bool:
        last = self._journal.last_load
        return comeback.is_step_up(last.plan, plan, [fallback.setting for fallback in last.fallbacks])

    @property
    def _idle_for(self) -> float:
        snapshot = self._journal.snapshot
        return 0 if snapshot.in_use else time.monotonic() - snapshot.last_used

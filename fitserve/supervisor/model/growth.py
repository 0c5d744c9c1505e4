"""Find the refits that change only how much context a model has: more for a request, or less for a newcomer's sake.

`planning/stages.py` makes the plans. The way back from a long context is a comeback, in `refit.py`.
"""

import time

from msgspec.structs import replace

from fitserve.fit.plan import NoFitError, Plan
from fitserve.planning.spec import Policy
from fitserve.planning.stages import is_about_as_fast, longest_to_grow_to, losses_besides_context
from fitserve.supervisor.model.load import LoadGoal, LoadProgress
from fitserve.supervisor.model.refit import Refit, Refitter
from fitserve.supervisor.model.worker import ModelWorker
from fitserve.supervisor.record.journal import Journal
from fitserve.supervisor.requests.in_flight import InFlight

REFUSAL_HOLDS_SECONDS = 60


class Growth:
    def __init__(
        self, worker: ModelWorker, refitter: Refitter, journal: Journal, answers: InFlight, policy: Policy
    ) -> None:
        self._worker = worker
        self._refitter = refitter
        self._journal = journal
        self._answers = answers
        self._policy = policy
        self.forget_refusal()

    def forget_refusal(self) -> None:
        self._refused_length = 0  # that no settings could hold
        self._refused_at = 0.0

    async def to_hold(self, tokens: int) -> Refit | None:
        """The next stage: the fastest plan that holds so many tokens."""
        worker, last = self._worker, self._journal.last_load
        longest = longest_to_grow_to(worker.spec.requested, worker.shape) if self._policy.grow_context else 0
        refused_lately = time.monotonic() - self._refused_at < REFUSAL_HOLDS_SECONDS
        if not last.plan.settings.context < tokens <= longest or (refused_lately and self._refused_length <= tokens):
            return None
        if paths := await worker.changed_files():  # there would be no going back
            self._refuse(tokens, f"{paths[0]} has changed or is gone")
            return None

        self._answers.lengths.note(tokens)
        try:
            plan = await self._next_stage(tokens)
        except NoFitError as error:
            self._refuse(tokens, str(error))
            return None
        self._refused_length, self._refused_at = tokens, time.monotonic()  # until a load shows otherwise
        proposal = replace(last.proposal.stretched_to(plan), limits=worker.limits)
        goal = LoadGoal(required_contexts=lambda: [tokens], is_worth_loading=lambda plan: _holds(plan, tokens))
        why = f"growing the context for a request of {tokens:,} tokens"
        return Refit(LoadProgress.after(last, proposal), goal, "longer_prompt", why)

    async def _next_stage(self, tokens: int) -> Plan:
        worker, refitter, learned = self._worker, self._refitter, self._journal.last_load.learned
        async with refitter.turn_to_plan() as hardware:
            requested = replace(worker.spec.requested, min_context=tokens)
            await refitter.require_room(refitter.idle_models(), requested, hardware, learned)
            plan = await worker.stages(hardware, learned).step_to(tokens)
        if not _holds(plan, tokens):
            raise NoFitError(f"the other settings allow {plan.settings.context:,} at most")
        return plan

    def _refuse(self, tokens: int, why: str) -> None:
        self._refused_length, self._refused_at = tokens, time.monotonic()
        self._journal.log.cannot_grow(tokens, why)

    async def give_back_to(self, newcomer: str) -> Refit | None:
        """A plan that leaves the newcomer its share and is no slower, if a shorter context is enough for that."""
        worker, last = self._worker, self._journal.last_load
        requested = worker.spec.requested
        if await worker.changed_files():
            return None

        def is_harmless(plan: Plan) -> bool:
            loses_no_more = losses_besides_context(plan, requested) <= losses_besides_context(last.plan, requested)
            is_as_fast = is_about_as_fast(plan, last.plan, worker.shape)
            return loses_no_more and is_as_fast and not self._refitter.would_cut_an_answer(plan)

        goal = LoadGoal(required_contexts=self._answers.required_contexts, is_worth_loading=is_harmless)
        async with self._refitter.turn_to_plan() as hardware:
            budget = worker.budget(hardware, last.learned)
            if all(usage.footprint <= budget.of(usage.device) for usage in last.plan.memory):
                return None  # another model has given enough
            try:
                proposal = await worker.propose(hardware, last.learned, goal.required_contexts())
            except NoFitError:
                return None
        if not is_harmless(proposal.plan):
            return None
        if not last.degraded and proposal.plan.promised_context >= last.plan.promised_context:
            proposal = replace(proposal, plan=replace(proposal.plan, defers_context=True))
        return Refit(LoadProgress.after(last, proposal), goal, "newcomer", f"giving unused context to {newcomer}")


def _holds(plan: Plan, tokens: int) -> bool:
    return plan.settings.context >= tokens

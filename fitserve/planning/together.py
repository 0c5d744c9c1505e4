"""Plan several models as a server's start would: size each alone, share the memory out, and plan each in its share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from fitserve.fit.budget import with_host_share
from fitserve.fit.ladder import MODEST_CONTEXT
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import HOST
from fitserve.fit.plan import NoFitError
from fitserve.fit.sharing import Claim, Neighbour, share_out
from fitserve.planning.document import ModelPlan, PlansDocument
from fitserve.planning.locator import Locator
from fitserve.planning.preview import Preview, open_session, preview
from fitserve.planning.session import Neighbourhood, PlanningSession
from fitserve.planning.spec import Policy
from fitserve.planning.summary import summary_of_several
from fitserve.protocol.errors import CannotServeError

Shares = dict[str, dict[str, int]]  # bytes, by model and device


class Previews(NamedTuple):
    document: PlansDocument
    by_model: dict[str, Preview]  # without those that have a problem


class _Planned(Neighbourhood):
    """Models that are not loaded, and for each of which its share is left free."""

    def __init__(self, policy: Policy, shares: Shares) -> None:
        super().__init__(policy)
        self._shares = shares

    def neighbours_of(self, model: str) -> tuple[Neighbour, ...]:
        return tuple(Neighbour(model=other, promised=share) for other, share in self._shares.items() if other != model)


async def plan_together(locators: Sequence[Locator]) -> Previews:
    """One worker runs at a time, since each takes a GPU context from the memory that is planned."""
    by_id = {locator.spec.id: locator for locator in locators}
    problems: dict[str, str] = {}
    claims: list[Claim] = []
    modest_claims: list[Claim] = []
    for model, locator in by_id.items():
        try:
            async with open_session(locator) as session:
                claim = await session.claim(session.limits, LearnedLimits())
                modest_claims.append(await _claim_with_modest_context(session) or claim)
                claims.append(claim)
        except CannotServeError as error:
            problems[model] = str(error)

    fit_together = _fit_together(claims)
    at_start = _shares([claim for claim in claims if by_id[claim.model].spec.load != "demand"])
    shares = _shares(claims) if fit_together else dict(at_start)
    previews: dict[str, Preview] = {}
    for claim in sorted(claims, key=lambda claim: claim.model not in shares):
        model, locator = claim.model, by_id[claim.model]
        # A model without a share evicts all that it may.
        beside = {
            other: share for other, share in shares.items() if model in shares or by_id[other].spec.load == "start"
        }
        try:
            async with open_session(locator, _Planned(locator.policy, beside)) as session:
                previews[model] = await preview(session, locator.policy)
        except CannotServeError as error:
            problems[model] = str(error)
            shares.pop(model, None)
            continue
        if model in shares:
            shares[model] = _bytes_taken(previews[model])

    models = [
        ModelPlan(
            model=model,
            load="start" if model in at_start else "demand",
            plan=previews[model].document if model in previews else None,
            problem=problems.get(model),
        )
        for model in by_id
    ]
    if problems:
        summary = f"{', '.join(problems)} cannot be served, for the reason below."
    else:
        summary = summary_of_several(
            list(by_id),
            fit_together=fit_together,
            on_demand=[model for model in by_id if model not in at_start],
            context_that_fits=MODEST_CONTEXT if _fit_together(modest_claims) else None,
        )
    return Previews(PlansDocument(summary=summary, fit_together=fit_together and not problems, models=models), previews)


async def _claim_with_modest_context(session: PlanningSession) -> Claim | None:
    """As with -c 8192. It is None where that cannot be had."""
    requested = session.spec.requested
    if (requested.min_context or 0) > MODEST_CONTEXT:
        return None
    session.spec = replace(session.spec, requested=msgspec.structs.replace(requested, context=MODEST_CONTEXT))
    try:
        return await session.claim(session.limits, LearnedLimits())
    except NoFitError:
        return None


def _shares(claims: Sequence[Claim]) -> Shares:
    return share_out(claims, claims[-1].room) if claims else {}


def _fit_together(claims: Sequence[Claim]) -> bool:
    return len(_shares([claim._replace(must_stay=False) for claim in claims])) == len(claims)


def _bytes_taken(planned: Preview) -> dict[str, int]:
    sizes = {row.device: row.usage.total + row.scratch + row.driver for row in planned.document.memory}
    sizes[HOST] += planned.plan.settings.prompt_cache
    return with_host_share(sizes, planned.plan.budget.devices)

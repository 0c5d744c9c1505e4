"""Plan each of a repository's quantizations from its header, and choose the one to take."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from msgspec import UNSET

from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.quantization import Candidate, best
from fitserve.fit.settings import Settings
from fitserve.planning.document import QuantizationPlan
from fitserve.planning.session import PlanningSession
from fitserve.planning.source import Source
from fitserve.planning.spec import Located, ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.worker.process import RefusedError, WorkerFailedError


class Offer(NamedTuple):
    """A quantization that is yet to be planned."""

    row: QuantizationPlan  # planning fills it in
    usual: bool  # it is what the repository's name alone means
    located: Located | None  # None if the row has a problem


@dataclass(frozen=True)
class QuantizationTable:
    rows: Sequence[QuantizationPlan] = ()  # the smallest first
    reason: str = ""  # why the one that is taken is the best
    interrupted: Collection[str] = ()  # the rows whose worker was killed, which says nothing about them

    @property
    def taken(self) -> QuantizationPlan | None:
        return next((row for row in self.rows if row.take), None)


async def plan_quantizations(offers: Sequence[Offer], spec: ModelSpec, policy: Policy) -> QuantizationTable:
    """Plan them all in one worker, since each further one would take a GPU context from the memory that is planned."""
    session = PlanningSession(spec, policy)
    candidates = []
    interrupted = []
    try:
        for offer in offers:
            if offer.located is None:
                continue
            try:
                source = _fixed_source(spec, offer.located)
                await source.also_without_projector(partial(session.move_to, source))
                candidates.append(await _plan_offer(session, offer))
            except (CannotServeError, NoFitError, RefusedError, WorkerFailedError) as error:
                offer.row.problem = " ".join(str(error).split())
                if isinstance(error, WorkerFailedError) and error.outside:
                    interrupted.append(offer.row.name)
    finally:
        await session.close()

    rows = sorted((offer.row for offer in offers), key=lambda row: (row.size, row.name))
    if not candidates:
        return QuantizationTable(rows, interrupted=interrupted)
    chosen, reason = best(candidates, spec.requested)
    next(row for row in rows if row.name == chosen.name).take = True
    return QuantizationTable(rows, reason, interrupted)


def _fixed_source(spec: ModelSpec, located: Located) -> Source:
    async def locate(_: object) -> Located:
        return located

    return Source(replace(spec, locate=locate))


async def _plan_offer(session: PlanningSession, offer: Offer) -> Candidate:
    budget = session.budget(await session.survey(), LearnedLimits())
    plan = await session.plan(session.spec.requested, budget, LearnedLimits())
    row, settings, shape = offer.row, plan.settings, session.shape
    row.settings = settings
    row.placement = describe_placement(settings, shape.layers)
    if plan.pages_from_disk:
        row.placement += ", read from disk"
    else:
        speedometer = await session.speedometer(plan)
        row.speed = speedometer.of(settings) or UNSET
    on_gpus = settings.all_on_gpus(shape.layers)
    return Candidate(
        row.name, row.size, offer.usual, settings.context, shape.trained_context, on_gpus, plan.pages_from_disk
    )


def describe_placement(settings: Settings, layers: int) -> str:
    if settings.all_on_gpus(layers):
        return "all on GPU"
    if not settings.gpu_layers:
        return "CPU"
    parts = []
    if settings.gpu_layers < layers:
        parts.append(f"{settings.gpu_layers} of {layers} layers on GPU")
    if settings.cpu_moe_layers:
        parts.append(f"experts of {_layers(settings.cpu_moe_layers)} on CPU")
    if settings.cpu_ffn_layers:
        parts.append(f"FFN of {_layers(settings.cpu_ffn_layers)} on CPU")
    return ", ".join(parts)


def _layers(count: int) -> str:
    return "1 layer" if count == 1 else f"{count} layers"

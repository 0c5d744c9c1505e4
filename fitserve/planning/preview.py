"""Plan a model's first start without downloading, loading or serving it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import UNSET

from fitserve.config.options import ModelConfig
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.plan import NoFitError, Plan, slow_paths
from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.settings import RequestedSettings
from fitserve.planning.document import PlanDocument, Stage, device_memory
from fitserve.planning.locator import Locator, stand_in_folder
from fitserve.planning.session import Neighbourhood, PlanningSession
from fitserve.planning.spec import Policy
from fitserve.planning.summary import summary
from fitserve.protocol.errors import CannotServeError
from fitserve.worker.process import RefusedError, WorkerFailedError


class Preview(NamedTuple):
    """All that `plan` shows of one model."""

    requested: RequestedSettings
    plan: Plan
    document: PlanDocument
    speedometer: Speedometer


@contextmanager
def dry_locator(model: ModelConfig, policy: Policy) -> Iterator[Locator]:
    """Give a locator for which the headers of files stand in for those that are not downloaded."""
    with stand_in_folder() as folder:
        yield Locator(model, policy, stand_ins=Path(folder))


@asynccontextmanager
async def open_session(locator: Locator, neighbourhood: Neighbourhood | None = None) -> AsyncIterator[PlanningSession]:
    """Start a worker on the model. Every way in which planning fails becomes a `CannotServeError`."""
    session = PlanningSession(locator.spec, locator.policy, neighbourhood=neighbourhood)
    try:
        await session.also_without_projector(session.open)
        yield session
    except (CannotServeError, NoFitError, RefusedError, WorkerFailedError) as error:
        raise CannotServeError(". ".join([str(error), *session.facts.warnings])) from error
    finally:
        await session.close()


async def plan_first_start(session: PlanningSession) -> tuple[Plan, PlanDocument]:
    """Plan for the memory that is free now, with nothing learned from earlier failures."""
    hardware = await session.survey()
    plan = await session.stages(hardware, LearnedLimits()).first()
    document = PlanDocument(
        settings=plan.settings,
        memory=device_memory(plan, hardware),
        reachable_context=plan.promised_context,
        changes=plan.changes,
        model=session.spec.id,
        engine=session.facts.engine,
        pages_from_disk=plan.pages_from_disk,
        warnings=(*session.facts.warnings, *slow_paths(plan, hardware)),
    )
    return plan, document


async def preview(session: PlanningSession, policy: Policy) -> Preview:
    """Plan a first start, predict its speed, and sum it up."""
    plan, document = await plan_first_start(session)
    speedometer = await session.speedometer(plan)
    speed = None if plan.pages_from_disk else speedometer.of(plan.settings)
    requested = session.spec.requested
    document.speed = speed or UNSET
    if plan.promised_context > plan.settings.context:
        document.stages = await _stages(session, plan)
    document.approximate = bool(policy.assumed_gpus)
    document.summary = summary(session.spec.id, requested, plan, session.shape, speed)
    return Preview(requested, plan, document, speedometer)


async def _stages(session: PlanningSession, first: Plan) -> list[Stage]:
    stages = []
    for plan in [first, *await session.stages(session.hardware, LearnedLimits()).after(first)]:
        speed = None if plan.pages_from_disk else (await session.speedometer(plan)).of(plan.settings)
        stages.append(Stage(settings=plan.settings, speed=speed or UNSET))
    return stages

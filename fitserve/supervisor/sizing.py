"""How much memory a model needs and wants, so that it can be shared out."""

from contextlib import suppress

from msgspec.structs import replace

from fitserve.fit.budget import Limits, with_host_share
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import HOST, footprints
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.sharing import Claim
from fitserve.planning.session import PlanningSession
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.journal import Journal
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.states import TryLimits
from fitserve.worker.process import WorkerFailedError


class Sizing:
    def __init__(self, model: PlanningSession, journal: Journal, neighbours: Neighbours) -> None:
        self._model, self._journal, self._neighbours = model, journal, neighbours

    async def at_start(self) -> None:
        with suppress(NoFitError, WorkerFailedError, CannotServeError):  # the load meets the same trouble, and says so
            await self._model.open()
            self._journal.update(claim=await _claim(self._model, self._model.limits, LearnedLimits()))
        if self._model.holds_cards:  # its contexts would be missing from the next model's budget
            await self._model.close()
            self._journal.update()

    async def while_unloaded(self, trial: TryLimits) -> None:
        async with self._neighbours.turn:
            with suppress(WorkerFailedError, CannotServeError):
                await self._model.open()
                await self._try(trial, LearnedLimits())
            await self._model.close()

    async def while_serving(self, trial: TryLimits) -> None:
        if paths := await self._model.changed_files():
            trial.verdict.refusal = f"{paths[0]} has changed or is gone, so it cannot be refitted; unload it first"
            return
        async with self._neighbours.turn:
            await self._model.look_at_other_cards()
            await self._try(trial, self._journal.fit.learned)

    async def _try(self, trial: TryLimits, learned: LearnedLimits) -> None:
        try:
            trial.verdict.claim = await _claim(self._model, trial.limits, learned)
        except NoFitError as error:
            with suppress(NoFitError):  # then other programs are in the way, and a limit may still be set for later
                await _claim(self._model, self._model.limits, learned)
                trial.verdict.refusal = str(error)


async def _claim(model: PlanningSession, limits: Limits, learned: LearnedLimits) -> Claim:
    """What the model needs to serve without a sacrifice, and what it would take if it were alone."""
    spec, hardware = model.spec, await model.survey()
    machine = replace(model.machine(hardware, learned), limits=limits)
    budget = machine.budget(without=[each.model for each in machine.neighbours])
    alone = modest = await model.plan(spec.requested, budget, learned)
    roomy = max(ROOMY_CONTEXT, spec.requested.min_context or 0, spec.requested.soft_min_context or 0)
    if not spec.requested.names("context") and alone.settings.context > roomy:
        modest = await model.plan(replace(spec.requested, context=roomy), budget, learned)
    drivers = {device.name: device.driver for device in hardware.devices}

    def bytes_of(plan: Plan) -> dict[str, int]:
        sizes = {name: size + drivers.get(name, 0) for name, size in footprints(plan.memory).items()}
        return with_host_share(sizes, budget.devices)

    room = {each.name: each.bytes and each.bytes + drivers[each.name] for each in budget.devices}
    return Claim(spec.id, bytes_of(modest), bytes_of(alone), spec.load == "start", room | {HOST: budget.host})

"""Plan each of a repository's quantizations from its header, and show them side by side."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import UNSET, Struct, UnsetType

from fitserve.cli.tables import table
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.quantization import Candidate, best
from fitserve.fit.planner.speed import Speed, rate
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sizes import mib
from fitserve.planning.session import PlanningSession
from fitserve.planning.source import Source
from fitserve.planning.spec import Located, ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.worker.process import RefusedError, WorkerFailedError


class Row(Struct, kw_only=True):
    name: str
    file: str
    size: int = 0  # with the projector and the head
    settings: Settings | None = None
    placement: str = ""
    speed: Speed | UnsetType = UNSET
    problem: str | None = None
    take: bool = False


@dataclass(frozen=True)
class Subject:
    row: Row
    usual: bool
    located: Located | None  # None if the row has a problem


@dataclass(frozen=True)
class Comparison:
    rows: Sequence[Row] = ()
    reason: str = ""
    interrupted: Collection[str] = ()  # the rows whose worker was killed, which says nothing about them

    @property
    def taken(self) -> Row | None:
        return next((row for row in self.rows if row.take), None)


async def compare_quantizations(subjects: Sequence[Subject], spec: ModelSpec, policy: Policy) -> Comparison:
    """In one worker, since each further one would take a GPU context from the memory that is planned."""
    model, candidates = PlanningSession(spec, policy), []
    interrupted = []
    try:
        for subject in subjects:
            if subject.located:
                try:
                    source = _source(spec, subject.located)
                    await source.also_without_projector(partial(model.move_to, source))
                    candidates.append(await _plan(model, subject, spec.requested))
                except (CannotServeError, NoFitError, RefusedError, WorkerFailedError) as error:
                    subject.row.problem = " ".join(str(error).split())
                    if isinstance(error, WorkerFailedError) and error.outside:
                        interrupted.append(subject.row.name)
    finally:
        await model.close()
    rows = sorted((subject.row for subject in subjects), key=lambda row: (row.size, row.name))
    if not candidates:
        return Comparison(rows, interrupted=interrupted)
    chosen, reason = best(candidates, spec.requested)
    next(row for row in rows if row.name == chosen.name).take = True
    return Comparison(rows, reason, interrupted)


def report(comparison: Comparison, repository: str) -> str:
    rows = [["", "name", "download", "context", "cache", "placement", "tokens a second"]]
    for row in comparison.rows:
        fit = [f"{row.settings.context:,}", row.settings.kv_type, row.placement] if row.settings else ["", "", "none"]
        speed = rate(row.speed.generation) if row.speed else ""
        rows.append([" *" * row.take, row.name, mib(row.size) if row.size else "", *fit, speed])
    lines = ["Quantizations", table(rows)]
    lines += [table([["", f"{row.name}: {row.problem}"]]) for row in comparison.rows if row.problem]
    if taken := comparison.taken:
        lines += ["", table([[f"* Take {repository}:{taken.name}. It is {comparison.reason}."]])]
    return "\n".join(lines)


def _source(spec: ModelSpec, located: Located) -> Source:
    async def locate(_: object) -> Located:
        return located

    return Source(replace(spec, locate=locate))


async def _plan(model: PlanningSession, subject: Subject, requested: RequestedSettings) -> Candidate:
    plan = await model.plan(requested, model.budget(await model.survey(), LearnedLimits()), LearnedLimits())
    row, settings, shape = subject.row, plan.settings, model.shape
    on_gpus = settings.all_on_gpus(shape.layers)
    row.settings, row.placement = settings, "all on GPU" if on_gpus else _placement(settings, shape.layers)
    if plan.pages_from_disk:
        row.placement += ", read from disk"
    else:
        row.speed = (await model.speedometer(plan)).of(settings) or UNSET
    fit = settings.context, shape.trained_context, on_gpus, plan.pages_from_disk
    return Candidate(row.name, row.size, subject.usual, *fit)


def _placement(settings: Settings, layers: int) -> str:
    if not settings.gpu_layers:
        return "CPU"
    parts = [f"{settings.gpu_layers} of {layers} layers on GPU"] * (settings.gpu_layers < layers)
    return ", ".join(parts + [f"experts of {settings.cpu_moe_layers} layers on CPU"] * bool(settings.cpu_moe_layers))

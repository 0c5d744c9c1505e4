"""Answer the front's calls about what would fit, and how fast it would be."""

from functools import partial

from msgspec.structs import replace

from fitserve.engine.model import Model
from fitserve.fit.budget import Budget
from fitserve.fit.memory import Memory
from fitserve.fit.plan import EngineRefusesError, Plan
from fitserve.fit.planner.planner import make_plan
from fitserve.fit.settings import Settings
from fitserve.fit.sharing import choose_victims
from fitserve.protocol import messages as m


def answer(call: m.TryHead | m.MeasureBandwidth | m.MakePlan | m.ChooseVictims | m.DryRun, model: Model) -> m.Reply:
    match call:
        case m.TryHead():
            model.try_head(call.problem)
            return m.Tried(problem=model.shape.head_problem)
        case m.MeasureBandwidth():
            return m.Timed(bytes_a_second=model.measure_bandwidth(call.device, call.size))
        case m.MakePlan():
            return m.Planned(plan=_plan(model, call, call.budget))
        case m.ChooseVictims():
            plan = partial(_plan, model, call)
            return m.Chosen(victims=choose_victims(call.machine, call.candidates, call.requested, plan))
        case m.DryRun():
            return m.Measured(memory=model.dry_run(call.settings))


def _plan(model: Model, call: m.MakePlan | m.ChooseVictims, budget: Budget) -> Plan:
    def dry_run(settings: Settings) -> Memory:
        if settings.kv_type != (call.requested.kv_type or "f16") and model.attention_on_cpu(settings):
            raise EngineRefusesError(f"a {settings.kv_type} cache would put attention on the CPU")
        return model.dry_run(settings)

    plan = make_plan(call.requested, model.shape, budget, call.ceilings, dry_run)
    return replace(plan, attention_on_cpu=model.attention_on_cpu(plan.settings))

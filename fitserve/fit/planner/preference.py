"""Choose among the plans that the planner's strategies found."""

from collections.abc import Sequence

from fitserve.fit.memory import HOST, ModelShape
from fitserve.fit.plan import Plan
from fitserve.fit.planner.speed import Speedometer

# Only to rank plans, and never shown. Measured figures would make the plan differ from one start to the next.
NOMINAL_GPU, NOMINAL_HOST = 500e9, 50e9
NOTABLY_FASTER = 1.02


def preferred(candidates: Sequence[Plan], prefer: str | None, shape: ModelShape) -> Plan:
    """The first, unless another is better at what is preferred."""
    usual, *others = candidates
    others = [each for each in others if each.pages_from_disk <= usual.pages_from_disk]
    if prefer == "context":
        return max([usual, *others], key=lambda plan: plan.settings.context)
    bandwidths = {each.name: NOMINAL_GPU for each in usual.budget.devices} | {HOST: NOMINAL_HOST}

    def speed(plan: Plan) -> float:
        found = Speedometer(shape, bandwidths).of(plan.settings)
        return (found.generation if found else 0) * (NOTABLY_FASTER if plan is usual else 1)

    return max([usual, *others], key=speed)

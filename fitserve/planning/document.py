"""A plan as `plan --json` prints it and `compare` reads it."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from fitserve.fit.attempt import Change
from fitserve.fit.memory import HOST, Hardware, Usage, usage_on
from fitserve.fit.plan import Plan
from fitserve.fit.planner.speed import Speed
from fitserve.fit.settings import Settings


class DeviceMemory(Struct):
    """What a model takes on one device, beside what it may take there."""

    device: str
    weights: int
    cache: int
    compute: int
    budget: int = 0
    scratch: int = 0
    driver: int = 0
    traffic: int = 0

    @classmethod
    def of(cls, usage: Usage, *, budget: int, driver: int, traffic: int) -> "DeviceMemory":
        return cls(usage.device, usage.weights, usage.cache, usage.compute, budget, usage.scratch, driver, traffic)

    @property
    def usage(self) -> Usage:
        return Usage(self.device, self.weights, self.cache, self.compute)


class QuantizationPlan(Struct, kw_only=True):
    """How one of a repository's quantizations would run."""

    name: str
    file: str
    size: int = 0  # with the projector and the head
    settings: Settings | None = None
    placement: str = ""
    speed: Speed | UnsetType = UNSET
    problem: str | None = None
    take: bool = False


class Stage(Struct, kw_only=True):
    """One of the plans through which a context grows. It serves conversations of up to its `settings.context`."""

    settings: Settings
    speed: Speed | UnsetType = UNSET


class PlanDocument(Struct, kw_only=True):
    summary: str = ""
    settings: Settings
    memory: list[DeviceMemory]
    reachable_context: int = 0
    stages: list[Stage] = []  # from this plan to the reachable context, if that is longer
    changes: tuple[Change, ...] = ()
    model: str = ""
    engine: str = ""
    pages_from_disk: bool = False
    approximate: bool = False  # made with --assume-gpu
    warnings: tuple[str, ...] = ()
    speed: Speed | UnsetType = UNSET
    quantizations: list[QuantizationPlan] | UnsetType = UNSET


class ModelPlan(Struct, kw_only=True):
    """One of several models. It has either a plan or a problem."""

    model: str
    load: Literal["start", "demand"]
    plan: PlanDocument | None
    problem: str | None


class PlansDocument(Struct, kw_only=True):
    """What `plan --json` prints for several models."""

    summary: str
    fit_together: bool  # each with the settings that it would get alone, apart from a very long automatic context
    models: list[ModelPlan]


def device_memory(plan: Plan, hardware: Hardware) -> list[DeviceMemory]:
    """List the memory of each GPU that the plan uses, and then the host's."""
    driver_costs = {device.name: device.driver for device in hardware.devices}
    return [
        DeviceMemory.of(
            usage_on(plan.memory, name),
            budget=plan.budget.of(name),
            driver=driver_costs.get(name, 0),
            traffic=plan.budget.for_traffic if name == HOST else 0,
        )
        for name in (*plan.settings.devices, HOST)
    ]

"""Rank settings by their speed on a nominal machine. Measured speeds would change the plan from start to start."""

import math

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.memory import ModelShape
from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.planner.throughput import nominal_throughputs
from fitserve.fit.settings import Settings

NOTABLY_FASTER = 1.02


def nominal_speedometer(shape: ModelShape, budget: Budget) -> Speedometer:
    throughputs = nominal_throughputs(device.name for device in budget.devices)
    for device in budget.devices:
        if device.bandwidth:
            throughputs[device.name] = replace(throughputs[device.name], bandwidth=device.bandwidth)
    return Speedometer(shape, throughputs)


def depth_in_play(settings: Settings) -> int:
    """A context is allocated for conversations from about half its length up to all of it."""
    return settings.context * 3 // 4


def step_seconds(shape: ModelShape, budget: Budget, settings: Settings, depth: int) -> float:
    """The nominal time of one decode step. It is infinite where the model's speed cannot be predicted."""
    return nominal_speedometer(shape, budget).step_seconds(settings, depth) or math.inf

"""Rank settings by their speed on a nominal machine. Measured speeds would change the plan from start to start."""

import math

from fitserve.fit.budget import Budget
from fitserve.fit.memory import HOST, ModelShape
from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.settings import Settings

NOMINAL_GPU_BANDWIDTH = 500e9  # bytes a second
NOMINAL_HOST_BANDWIDTH = 50e9
NOTABLY_FASTER = 1.02


def nominal_speedometer(shape: ModelShape, budget: Budget) -> Speedometer:
    bandwidths = {device.name: NOMINAL_GPU_BANDWIDTH for device in budget.devices}
    return Speedometer(shape, bandwidths | {HOST: NOMINAL_HOST_BANDWIDTH})


def depth_in_play(settings: Settings) -> int:
    """A context is allocated for conversations from about half its length up to all of it."""
    return settings.context * 3 // 4


def step_seconds(shape: ModelShape, budget: Budget, settings: Settings, depth: int) -> float:
    """The nominal time of one decode step. It is infinite where the model's speed cannot be predicted."""
    return nominal_speedometer(shape, budget).reading_seconds(settings, depth) or math.inf

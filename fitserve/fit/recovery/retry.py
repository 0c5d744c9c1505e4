"""The rules of the load loop: whether a failure is worth another attempt, and what it teaches."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fitserve.fit.attempt import Attempt
from fitserve.fit.causes import Blame, Cause, Failure
from fitserve.fit.learned_limits import Case, LearnedLimits
from fitserve.fit.memory import HOST, Hardware, ModelShape, usage_on
from fitserve.fit.planner.reasons import in_words
from fitserve.fit.settings import RequestedSettings

MOST_ATTEMPTS = 16
MOST_OPTIONAL_ATTEMPTS = 4  # settings that work are waiting
MOST_FAILURES_WHILE_PLANNING = 4
MOST_CRASHES_IN_A_ROW = 8
KILLS_THAT_MEAN_MEMORY = 3  # in a row while loading: some killers, such as earlyoom, leave no other trace
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0


class Setback(NamedTuple):
    """One failed attempt of a load."""

    failure: Failure
    outside: bool = False  # killed or frozen, so neither the settings nor a request is at fault
    loading: bool = True  # or else it failed while planning


def why_hopeless(setbacks: Sequence[Setback]) -> str | None:
    """None if another attempt could end differently."""
    failure, outside, loading = setbacks[-1]
    if not outside and not failure.cause.row.remedies:
        return f"cannot be loaded: {in_words(failure)}" if loading else in_words(failure)
    while_planning = [setback for setback in setbacks[-MOST_FAILURES_WHILE_PLANNING:] if not setback.loading]
    if len(while_planning) == MOST_FAILURES_WHILE_PLANNING:
        return in_words(failure)
    return None


def out_of_attempts(setbacks: Sequence[Setback]) -> str:
    return f"gave up after {len(setbacks)} attempts: {in_words(setbacks[-1].failure)}"


def keeps_crashing(failure: Failure) -> str:
    return f"the worker keeps failing: {in_words(failure)}"


def failure_to_learn_from(setbacks: Sequence[Setback]) -> Failure | None:
    """None if the settings were not at fault for the latest setback, so that the same are tried again."""
    kills = [setback for setback in setbacks[-KILLS_THAT_MEAN_MEMORY:] if setback.loading and setback.outside]
    if len(kills) == KILLS_THAT_MEAN_MEMORY:
        return Failure(Cause.OOM_KILLED, HOST, words="the worker keeps dying while loading")
    latest = setbacks[-1]
    return latest.failure if latest.loading and not latest.outside else None


def next_plan_is_smaller(setbacks: Sequence[Setback]) -> bool:
    """After a lack of memory it is, so there is nothing to wait for."""
    failure = failure_to_learn_from(setbacks)
    return failure is not None and failure.out_of_memory


def crash_blames_settings(failure: Failure, *, outside: bool, held_requests: bool) -> bool:
    """The settings have passed their proof, so a crash that a request may have caused says nothing about them."""
    request_may_be_at_fault = held_requests and failure.can_blame(Blame.REQUEST)
    return not outside and not request_may_be_at_fault


def pause_after_crash(crashes_in_a_row: int) -> float:
    """No pause after the first crash, and then about twice as long each time."""
    return min(LONGEST_PAUSE, FIRST_PAUSE * (2.0 ** (crashes_in_a_row - 1) - 1))


def learn(
    attempt: Attempt, requested: RequestedSettings, shape: ModelShape, hardware: Hardware, learned: LearnedLimits
) -> LearnedLimits | None:
    """Apply the remedies of a failed attempt's cause. None if no other plan can help."""
    if (failure := attempt.failure) is None:
        return learned
    case = Case(
        cause=failure.cause.value,
        refused_bytes=failure.bytes,
        refused_buffer=failure.buffer,
        suspects=devices_at_fault(failure, attempt, hardware),
        settings=attempt.settings,
        predicted=attempt.predicted,
        actual=attempt.actual,
        pages_from_disk=attempt.pages_from_disk,
        was_serving=attempt.outcome == "crashed",
        requested=requested,
        shape=shape,
        hardware=hardware,
        learned=learned,
    )
    for group in failure.cause.row.remedies:
        outcomes = [remedy(case) for remedy in group]
        if any(outcomes):
            return case.learned
    return None


def devices_at_fault(failure: Failure, attempt: Attempt, hardware: Hardware) -> list[str]:
    """The device that the log names, else those that give less than was planned, else all in use."""
    used, named = attempt.settings.devices, failure.device or ""
    if not failure.can_blame(Blame.DEVICE) or not used or re.search("^CPU|_Host$", named):
        return [HOST]
    if named in used:
        return [named]

    devices = [device for device in hardware.devices if device.name in used]
    if at_endpoint := [device.name for device in devices if device.endpoint and device.endpoint in named]:
        return at_endpoint
    if number := re.search(r"\d+$", named):  # some messages give only the device's number
        for device in devices:
            if not device.endpoint and re.search(rf"\D{number[0]}$", device.name):
                return [device.name]
    short = [name for name in used if hardware.available_on(name) < usage_on(attempt.predicted, name).total]
    return short or list(used)

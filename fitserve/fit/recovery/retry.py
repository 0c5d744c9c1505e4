"""What comes after a failure: the same settings, a new plan under new lessons, or giving up."""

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
MOST_ATTEMPTS_BY_CHOICE = 4  # settings that work are waiting
MOST_FAILURES_WHILE_PLANNING = 4
MOST_CRASHES_IN_A_ROW = 8
KILLS_THAT_MEAN_MEMORY = 3  # in a row while loading: some killers, such as earlyoom, leave no other trace
LONGEST_PAUSE = 5.0


class Setback(NamedTuple):
    failure: Failure
    outside: bool = False  # killed or frozen, so neither the settings nor a request is at fault
    loading: bool = True  # or else while planning


class Retry(NamedTuple):
    pause: float
    learn_from: Failure | None = None  # without one, the same is tried again


class GiveUp(NamedTuple):
    reason: str


def after_setbacks(history: Sequence[Setback], *, by_choice: bool) -> Retry | GiveUp:
    """The next move of a load, given all its setbacks so far."""
    failure, outside, loading = history[-1]
    if not outside and not failure.cause.row.remedies:
        return GiveUp(f"cannot be loaded: {in_words(failure)}" if loading else in_words(failure))
    if _ends_with(history, MOST_FAILURES_WHILE_PLANNING, loading=False):
        return GiveUp(in_words(failure))
    if len(history) >= (MOST_ATTEMPTS_BY_CHOICE if by_choice else MOST_ATTEMPTS):
        return GiveUp(f"gave up after {len(history)} attempts: {in_words(failure)}")
    if _ends_with(history, KILLS_THAT_MEAN_MEMORY, loading=True, outside=True):
        return Retry(0, Failure(Cause.OOM_KILLED, HOST, words="the worker keeps dying while loading"))
    teaches = loading and not outside
    # After a lack of memory the next plan differs, so there is nothing to wait for.
    pause = 0 if teaches and failure.out_of_memory else min(LONGEST_PAUSE, 0.1 * 2 ** (len(history) - 1))
    return Retry(pause, failure if teaches else None)


def after_crash(crash: Setback, *, in_a_row: int, held_requests: bool) -> Retry | GiveUp:
    """The next move when a worker fails in service. `in_a_row` counts this crash and those since any progress."""
    if in_a_row > MOST_CRASHES_IN_A_ROW:
        return GiveUp(f"the worker keeps failing: {in_words(crash.failure)}")
    # These settings passed their proof, so a crash that a request may have caused says nothing about them.
    teaches = not crash.outside and not (held_requests and crash.failure.can_blame(Blame.REQUEST))
    return Retry(min(LONGEST_PAUSE, 0.1 * (2 ** (in_a_row - 1) - 1)), crash.failure if teaches else None)


def _ends_with(history: Sequence[Setback], count: int, **traits: bool) -> bool:
    alike = [all(getattr(each, name) == value for name, value in traits.items()) for each in history[-count:]]
    return sum(alike) == count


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
    index = re.search(r"\d+$", named)
    if index and (numbered := [d.name for d in devices if not d.endpoint and re.search(rf"\D{index[0]}$", d.name)]):
        return numbered[:1]
    short = [name for name in used if hardware.available_on(name) < usage_on(attempt.predicted, name).total]
    return short or list(used)

"""When a model looks for better settings, which lessons it then does without, and whether a reload is worth it."""

from collections.abc import Collection

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.learned_limits import Backoff, LearnedLimits
from fitserve.fit.memory import Hardware, usage_on
from fitserve.fit.plan import Plan
from fitserve.fit.planner import card_choice
from fitserve.fit.planner.reasons import differences
from fitserve.fit.settings import is_lower
from fitserve.fit.sizes import MiB

BUSY_PERIODS = 10  # a model that is never idle looks this much less often
LONGEST_WAIT_PERIODS = 128
HOUR, WEEK = 3600, 7 * 86400
WAIT_FOR_EACH_KILL = 64
NOTABLE_CHANGE = 1.05
LEAST_SIGN_OF_CHANGE = 64 * MiB


def review_is_due(period: float, *, since_review: float, idle_seconds: float) -> bool:
    return since_review >= period * (1 if idle_seconds >= period else BUSY_PERIODS)


def wait_is_over(backoff: Backoff, period: float, now: float) -> bool:
    # The first kill may have been anyone's doing. A second shows a limit that cannot be seen.
    factor = WAIT_FOR_EACH_KILL ** min(max(backoff.kills - 1, 0), 8)
    wait = min(period * 2 ** min(backoff.tries, 16), _longest_wait(period)) * factor
    waited = now - backoff.since
    clock_was_set_back = waited < 0
    return clock_was_set_back or waited >= min(wait, max(WEEK, period))


def after_a_try(backoff: Backoff, period: float, now: float) -> Backoff:
    """Each try doubles the wait, whatever comes of it, so that nothing can flap. A long calm starts afresh."""
    calm = now - backoff.since
    tries = 0 if calm > 2 * _longest_wait(period) else backoff.tries
    return Backoff(tries=tries + 1, since=now, kills=backoff.kills)


def after_a_kill(backoff: Backoff, now: float) -> Backoff:
    return replace(backoff, since=now, kills=1 if now - backoff.since > 2 * WEEK else backoff.kills + 1)


def _longest_wait(period: float) -> float:
    return max(period, min(HOUR, LONGEST_WAIT_PERIODS * period))


def retrial_is_due(learned: LearnedLimits, period: float, now: float, *, idle: bool) -> bool:
    """Whether to load without the lessons that only a load can test. One that may kill the server waits for a lull."""
    untestable = learned.with_withheld({}).is_restrictive
    return untestable and wait_is_over(learned.retrials, period, now) and (idle or not learned.retrials.kills)


def lessons_to_try(learned: LearnedLimits, *, retrial: bool) -> list[LearnedLimits]:
    """The learned limits for a comeback to plan under, the boldest first.

    What a device withheld may have come back whole, in part or not at all.
    """
    kept = learned.forgotten() if retrial else learned
    options = [kept.with_withheld({})]
    if withheld := learned.corrections.withheld:
        halves = {name: size // 2 for name, size in withheld.items()}
        options += [kept.with_withheld(halves), kept.with_withheld(withheld)]
    return options


def probe_sizes(plan: Plan, hardware: Hardware, known: LearnedLimits, tried: LearnedLimits) -> dict[str, int]:
    """For each device that `tried` trusts more than `known`, the one allocation that shows whether it may.

    That is what the plan would add there, and at least a little more than was left while the memory was withheld.
    """
    sizes = {}
    for device in hardware.devices:
        before = known.corrections.withheld.get(device.name, 0)
        now = tried.corrections.withheld.get(device.name, 0)
        added = usage_on(plan.memory, device.name).footprint - device.held
        if now < before and added > 0:
            sizes[device.name] = max(added, min(device.free - before + LEAST_SIGN_OF_CHANGE, device.free - now))
    return sizes


def has_grown(before: Budget, now: Budget) -> bool:
    had = {device.name: device.bytes for device in before.devices}
    gpu_has_grown = any(device.bytes > had.get(device.name, 0) * NOTABLE_CHANGE for device in now.devices)
    return gpu_has_grown or now.host > before.host * NOTABLE_CHANGE


def is_step_up(current: Plan, new: Plan, lowered: Collection[str] = ()) -> bool:
    """Whether `new` is worth a reload. `lowered` names the settings that failures took from `current`.

    One place can gain memory while another loses it, so a trade counts only if no GPU in use has lost any.
    """
    changed = differences(current.settings, new.settings, lowered)
    misses_a_card = any(change.setting == "devices" for change in current.changes)  # else more cards are no gain
    gains = [is_lower(name, old, now) for name, old, now in changed if name != "devices" or misses_a_card]
    if card_choice.gain(current.settings, new.settings, new.budget) >= card_choice.NOTABLE_GAIN:
        gains.append(True)
    left = {device.name: device.bytes for device in new.budget.devices}
    squeezed = any(left.get(name, 0) * NOTABLE_CHANGE < current.budget.of(name) for name in current.settings.devices)
    return any(gains) and (all(gains) or not squeezed)

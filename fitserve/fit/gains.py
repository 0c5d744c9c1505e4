"""Whether a reload would be worth it."""

from fitserve.fit.budget import Budget
from fitserve.fit.ladder import is_lower
from fitserve.fit.plan import Plan
from fitserve.fit.reasons import differences

NOTABLE_CHANGE = 1.05


def has_grown(before: Budget, now: Budget) -> bool:
    had = {device.name: device.bytes for device in before.devices}
    return now.host > before.host * NOTABLE_CHANGE or any(
        device.bytes > had.get(device.name, 0) * NOTABLE_CHANGE for device in now.devices
    )


def is_step_up(current: Plan, new: Plan) -> bool:
    """One place can gain memory while another loses it, so a trade counts only if no GPU in use has lost any."""
    gains = [is_lower(name, old, now) for name, old, now in differences(current.settings, new.settings)]
    left = {device.name: device.bytes for device in new.budget.devices}
    squeezed = any(left.get(name, 0) * NOTABLE_CHANGE < current.budget.of(name) for name in current.settings.devices)
    return any(gains) and (all(gains) or not squeezed)

"""Which differences between settings count as fallbacks, and the reason for each difference."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fitserve.fit.attempt import Change, Fallback
from fitserve.fit.causes import Cause
from fitserve.fit.plan import Plan
from fitserve.fit.planner.reasons import differences
from fitserve.fit.settings import REPORTED, RequestedSettings, Settings, is_lower


def reference_settings(first: Plan, requested: RequestedSettings) -> Settings:
    """Named settings as named, and automatic ones as they are planned where nothing has failed."""
    return replace(first.settings, **{name: getattr(first.wanted, name) for name in REPORTED if requested.names(name)})


def named_losses(plan: Plan, requested: RequestedSettings, now: float) -> tuple[Fallback, ...]:
    """Of what a plan gives up, only a named setting is a fallback, and a head that cannot be used."""
    fallbacks = []
    for change in plan.changes:
        splits_named_layers = change.setting == "cpu_ffn_layers" and requested.names("gpu_layers")
        is_fallback = requested.names(change.setting) or splits_named_layers or change.setting in plan.causes
        is_by_choice = change.setting == "context" and plan.defers_context
        if is_fallback and not is_by_choice and is_lower(change.setting, change.effective, change.requested):
            cause = plan.causes.get(change.setting, Cause.ESTIMATE)
            fallbacks.append(Fallback(cause, change.setting, change.requested, change.effective, now))
    return tuple(fallbacks)


def caused_by(cause: Cause, before: Settings, after: Settings, now: float) -> tuple[Fallback, ...]:
    return tuple(Fallback(cause, name, old, new, now) for name, old, new in differences(before, after))


def in_force(fallbacks: Iterable[Fallback], reference: Settings, settings: Settings) -> tuple[Fallback, ...]:
    """The latest fallback for each cause and setting, of those whose setting is still lower than in `reference`."""
    latest = {}
    for fallback in fallbacks:
        name = fallback.setting
        if is_lower(name, getattr(settings, name), getattr(reference, name)):
            latest[fallback.cause, name] = fallback
    return tuple(latest.values())


def inherited(fallbacks: Sequence[Fallback], first: Settings, settings: Settings, now: float) -> tuple[Fallback, ...]:
    """What the ledger's lessons cost today, against the `first` plan without them. What is free may have changed."""
    latest_cause = fallbacks[-1].cause if fallbacks else Cause.UNKNOWN
    causes = {fallback.setting: fallback.cause for fallback in fallbacks}
    return tuple(
        Fallback(causes.get(name, latest_cause), name, before, after, now)
        for name, before, after in differences(first, settings)
        if is_lower(name, after, before)
    )


def explained(plan: Plan, reference: Settings, fallbacks: Iterable[Fallback], *, stretched: bool) -> tuple[Change, ...]:
    """Every setting that differs from what was wanted or first planned, each with the one reason that decided it."""
    causes = {fallback.setting: fallback.cause for fallback in fallbacks}
    changes = {change.setting: change for change in plan.changes}
    for name, before, after in differences(reference, plan.settings):
        if name in causes:
            reason = f"after a failure ({causes[name]})"
        elif stretched and name == "context" and is_lower(name, after, before):
            reason = "it has grown only as far as a request needed"
        elif stretched and (name == "context" or is_lower(name, after, before)):
            reason = "a request needed a longer context"
        else:
            reason = changes[name].reason if name in changes else "planned anew for the memory that was free"
        changes[name] = Change(name, changes[name].requested if name in changes else before, after, reason)
    return tuple(changes[name] for name in REPORTED if name in changes)

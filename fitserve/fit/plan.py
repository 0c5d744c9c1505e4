"""What the planner returns, the errors that it raises, and the warnings that a plan deserves."""

from msgspec import Struct
from msgspec.structs import replace

from fitserve.fit.attempt import Change
from fitserve.fit.budget import Budget, Limits
from fitserve.fit.causes import Cause
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Device, Hardware, Memory
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import mib


class Plan(Struct, frozen=True, kw_only=True):
    """Settings that fit a budget, what they will take, and what was given up for that."""

    settings: Settings
    memory: Memory  # without the prompt cache, which fills later
    budget: Budget
    wanted: Settings  # where the planner started
    changes: tuple[Change, ...] = ()
    causes: dict[str, Cause] = {}  # by setting, of the changes that come from a fault and not from the budget
    pages_from_disk: bool = False
    attention_on_cpu: bool = False  # for layers that are on a GPU
    reachable: int = 0  # the context to which later plans can grow
    defers_context: bool = False  # a named context would fit at once, and is shorter only by choice
    keeps_kv_type: bool = False  # for the sake of saved conversations; another type would be the usual choice

    @property
    def promised_context(self) -> int:
        return max(self.settings.context, self.reachable)


class Proposal(Struct, frozen=True, kw_only=True):
    """A plan to load, with the limits that it was made under."""

    plan: Plan
    learned: LearnedLimits
    limits: Limits
    usual_context: int | None = None  # set if the plan's is longer than that for some request's sake

    def stretched_to(self, longer: Plan) -> "Proposal":
        """The same promise, with a later stage as its plan."""
        plan = replace(longer, reachable=self.plan.reachable, defers_context=self.plan.defers_context)
        return replace(self, plan=plan, usual_context=self.usual_context or self.plan.settings.context)


class NoFitError(Exception):
    """No allowed settings fit. The message says what is missing and what would help."""


class EngineRefusesError(Exception):
    """Raised by a dry run of settings that the engine will not take at any size."""


def slow_paths(plan: Plan, hardware: Hardware) -> list[str]:
    """Warn of what makes a plan much slower than its user would expect."""
    settings = plan.settings
    warnings = []
    for name in plan.wanted.devices:
        card = hardware.device(name)
        is_full = not plan.budget.of(name) and name not in plan.budget.capped
        if name not in settings.devices and card and card.untouched and is_full:
            instead = "" if settings.devices else " and the CPU serves"
            warnings.append(f"{no_room(card)}, so it is left alone{instead}")
    if plan.attention_on_cpu:
        named = f"a {settings.kv_type} cache" if settings.kv_type != "f16" else "--flash-attn on"
        warnings.append(
            f"attention is computed on the CPU, which is slow: the GPU has no kernel for {named} with this model; "
            "leave out --kv-type and --flash-attn"
        )
    return warnings


def no_room(card: Device) -> str:
    """Say why a card cannot be used at all."""
    if card.refusal and "out of memory" not in card.refusal:
        return f"the driver refuses {card.name} ({card.refusal})"
    return f"{card.name} has no room for the driver's context (about {mib(card.driver)}) and the margin"

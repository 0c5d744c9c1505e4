"""What makes a plan slow without any failure, in words."""

from fitserve.fit.memory import Device, Hardware
from fitserve.fit.plan import Plan
from fitserve.fit.sizes import mib


def slow_paths(plan: Plan, hardware: Hardware) -> list[str]:
    settings = plan.settings
    unused = (hardware.device(name) for name in plan.wanted.devices if name not in settings.devices)
    full = [card for card in unused if card and card.untouched and not plan.budget.of(card.name)]
    warnings = [
        f"{no_room(card)}, so it is left alone{'' if settings.devices else ' and the CPU serves'}" for card in full
    ]
    if plan.attention_on_cpu:
        named = f"a {settings.kv_type} cache" if settings.kv_type != "f16" else "--flash-attn on"
        warnings.append(
            f"attention is computed on the CPU, which is slow: the GPU has no kernel for {named} with this model; "
            "leave out --kv-type and --flash-attn"
        )
    return warnings


def no_room(card: Device) -> str:
    if card.refusal and "out of memory" not in card.refusal:
        return f"the driver refuses {card.name} ({card.refusal})"
    return f"{card.name} has no room for the driver's context (about {mib(card.driver)}) and the margin"

"""What `plan --json` prints and `compare` reads."""

from msgspec import UNSET, Struct, UnsetType

from fitserve.cli.fit_report import DeviceMemory
from fitserve.cli.quantizations import Row
from fitserve.fit.attempt import Change
from fitserve.fit.memory import HOST, Hardware, usage_on
from fitserve.fit.plan import Plan
from fitserve.fit.planner.speed import Speed
from fitserve.fit.settings import Settings


class PlanDocument(Struct):
    settings: Settings
    memory: list[DeviceMemory]
    changes: tuple[Change, ...] = ()
    model: str = ""
    engine: str = ""
    pages_from_disk: bool = False
    approximate: bool = False  # made with --assume-gpu
    warnings: tuple[str, ...] = ()
    speed: Speed | UnsetType = UNSET
    quantizations: list[Row] | UnsetType = UNSET


def device_memory(plan: Plan, hardware: Hardware) -> list[DeviceMemory]:
    usages = (usage_on(plan.memory, name) for name in (*plan.settings.devices, HOST))
    drivers = {device.name: device.driver for device in hardware.devices}
    traffic = {HOST: plan.budget.for_traffic}
    return [
        DeviceMemory.of(each, plan.budget.of(each.device), drivers.get(each.device, 0), traffic.get(each.device, 0))
        for each in usages
    ]

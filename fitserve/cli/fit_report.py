"""How `plan` and `ps` word a model's memory, and what it gave up."""

from collections.abc import Sequence

from msgspec import Struct

from fitserve.cli.tables import printable, table
from fitserve.fit.attempt import Change
from fitserve.fit.memory import HOST, Usage
from fitserve.fit.planner.reasons import transition
from fitserve.fit.sizes import mib

BAR_WIDTH = 30
MAIN_SETTINGS = ("context", "ubatch", "gpu_layers", "kv_type", "parallel", "speculation", "prompt_cache")


class DeviceMemory(Struct):
    device: str
    weights: int
    cache: int
    compute: int
    budget: int = 0
    scratch: int = 0
    driver: int = 0
    traffic: int = 0

    @classmethod
    def of(cls, usage: Usage, budget: int, driver: int, traffic: int) -> "DeviceMemory":
        return cls(usage.device, usage.weights, usage.cache, usage.compute, budget, usage.scratch, driver, traffic)

    @property
    def usage(self) -> Usage:
        return Usage(self.device, self.weights, self.cache, self.compute)


def memory_lines(memory: Sequence[DeviceMemory]) -> list[str]:
    rows = [["device", "budget", "weights", "cache", "workspace", "# weights  = cache  + workspace"]]
    notes = []
    for each in memory:
        rows.append([each.device, *map(mib, (each.budget, each.weights, each.cache, each.compute)), _bar(each)])
        if each.driver:
            notes.append(f"{printable(each.device)} also gives {mib(each.driver)} to the driver's context.")
        if each.scratch and each.device != HOST:
            notes.append(f"{printable(each.device)} also gives up to {mib(each.scratch)} to attention.")
        if each.traffic:
            notes.append(f"{HOST} also gives up to {mib(each.traffic)} to traffic, besides the prompt cache.")
    return [*table(rows).splitlines(), *notes]


def given_up(change: Change) -> str:
    return f"{transition(change.setting, change.requested, change.effective)}: {change.reason}"


def _bar(memory: DeviceMemory) -> str:
    scale, bar, sofar = max(memory.budget, memory.usage.total, 1), "", 0
    for mark, size in (("#", memory.weights), ("=", memory.cache), ("+", memory.compute)):
        sofar += size
        bar = bar.ljust(round(BAR_WIDTH * sofar / scale), mark)
    return f"[{bar.ljust(BAR_WIDTH, '.')}]"

"""`fitserve ps`: a running server's models, their memory and what they gave up."""

import argparse
import math
from itertools import accumulate, pairwise

import msgspec
from msgspec import Struct

from fitserve.cli.errors import CommandError
from fitserve.cli.fit_report import MAIN_SETTINGS, DeviceMemory, given_up, memory_lines
from fitserve.cli.running_server import find_server
from fitserve.cli.tables import print_json, printable, table
from fitserve.cli.wiring import configure
from fitserve.fit.attempt import Change, Value
from fitserve.fit.memory import Memory
from fitserve.fit.planner.reasons import shown
from fitserve.fit.settings import ROWS
from fitserve.fit.sizes import MiB, mib
from fitserve.protocol.status import DeviceStatus

SHOWN_IF_SET = ("cpu_moe_layers", "moe_cache", "mtp")
OLD_AFTER = 5  # seconds


# Only what is shown, and no closed lists of words, since the server may be older or newer than this command.


class _Attempt(Struct):
    outcome: str
    actual: Memory = ()


class _Happening(Struct):
    kind: str
    why: str


class _Model(Struct):
    id: str
    state: str
    error: str | None
    effective: dict[str, object] | None
    changes: list[Change]
    attempts: list[_Attempt]
    devices: list[DeviceStatus]
    requests_running: int
    requests_waiting: int
    degraded: bool
    pages_from_disk: bool
    stalled: bool = False
    warnings: list[str] = []
    happenings: list[_Happening] = []


class _Status(Struct):
    models: list[_Model]
    phase: str = "running"
    limits: dict[str, str | None] = {}


def run(arguments: argparse.Namespace) -> int:
    server = find_server(arguments, configure(arguments))
    status = server.read("/status", object)
    if arguments.json:
        print_json(status)
        return 0
    try:
        print(report(server.url, msgspec.convert(status, _Status)))
    except msgspec.ValidationError as error:
        raise CommandError(
            f"cannot read the status of {server.url} ({error}); use its own version, or --json"
        ) from None
    return 0


def report(url: str, status: _Status) -> str:
    limits = ", ".join(f"{name} {value}" for name, value in status.limits.items() if value)
    parts = [[printable(f"{url}: {status.phase}" + (f", with {limits}" if limits else ""))]]
    parts += [[_heading(model), *(f"  {printable(line)}" for line in _details(model))] for model in status.models]
    if devices := {device.name: device for model in status.models for device in model.devices}:
        parts.append([_device_table(list(devices.values()))])
    return "\n\n".join("\n".join(lines) for lines in parts)


def _heading(model: _Model) -> str:
    facts = [printable(model.state), *["degraded"] * (model.degraded and model.state == "ready")]
    facts += ["stalled"] * model.stalled
    counts = {"running": model.requests_running, "waiting": model.requests_waiting}
    facts += [f"{count} {word}" for word, count in counts.items() if count]
    return f"{printable(model.id)}: {', '.join(facts)}"


def _details(model: _Model) -> list[str]:
    """The status keeps the settings and memory of the latest load, which hold only while the model is ready."""
    if model.state == "failed":
        return (model.error or "").splitlines()
    if model.state == "unloaded":
        return [each.why for each in model.happenings[-1:] if each.kind in ("unloaded", "evicted")]
    if model.state != "ready" or not model.effective:
        return []
    names = [*MAIN_SETTINGS, *filter(model.effective.get, SHOWN_IF_SET)]
    values = msgspec.convert({name: model.effective.get(name) for name in names}, dict[str, Value])
    lines = [", ".join(f"{name} {shown(name, value)}" for name, value in values.items() if value is not None)]
    if memory := _memory(model):
        lines += memory_lines(memory)
    if model.changes:
        lines += ["Given up", *(f"  {_given_up(change)}" for change in model.changes)]
    warnings = [*model.warnings, *["the weights do not fit in RAM and are read from disk"] * model.pages_from_disk]
    if warnings:
        lines += ["Warnings", *(f"  {warning}" for warning in warnings)]
    return lines


def _given_up(change: Change) -> str:
    return given_up(change) if change.setting in ROWS else f"{change.setting}: {change.reason}"


def _memory(model: _Model) -> list[DeviceMemory]:
    budgets = {device.name: device.budget for device in model.devices}
    traffic = {device.name: device.traffic for device in model.devices}
    held = next((each.actual for each in reversed(model.attempts) if each.outcome == "loaded"), ())
    return [
        DeviceMemory.of(each, budgets.get(each.device, 0), each.driver, traffic.get(each.device, 0)) for each in held
    ]


def _device_table(devices: list[DeviceStatus]) -> str:
    rows = [["device", "total", "fitserve", "other programs", "unusable", "free", ""]]
    for each in devices:
        ours = max(0, each.total - each.other_programs - each.unusable - each.free)
        sizes = [mib(each.total), *_rounded_together(ours, each.other_programs, each.unusable, each.free)]
        rows.append([each.name, *sizes, f"read {_span(each.reading_age)} ago" if each.reading_age > OLD_AFTER else ""])
    if not any(each.unusable for each in devices):
        rows = [row[:4] + row[5:] for row in rows]
    return table(rows)


def _rounded_together(*parts: int) -> list[str]:
    """So that they still add up to the total that is shown."""
    edges = [math.ceil(edge / MiB) * MiB for edge in accumulate(parts, initial=0)]
    return [mib(end - start) for start, end in pairwise(edges)]


def _span(seconds: float) -> str:
    unit, length = next(each for each in (("h", 3600), ("min", 60), ("s", 1)) if seconds >= 2 * each[1])
    return f"{seconds / length:.0f} {unit}"

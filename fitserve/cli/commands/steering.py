"""`fitserve ps`, `load`, `unload`, `stop`, `limit` and `reload`: look at a running server, and steer it."""

import math
import sys
from itertools import accumulate, pairwise

import click
from msgspec import Struct
from rich.text import Text

from fitserve.cli.flags import Command, configure, json_flag, server_flags, stacked
from fitserve.cli.output import (
    MAIN_SETTINGS,
    Line,
    describe_change,
    indented,
    memory_table,
    print_json,
    printable,
    section,
    show,
    styled,
    table,
)
from fitserve.client.finding import RunningServer, find_server, url_in_flags
from fitserve.client.http import ServerStatus
from fitserve.config.load import Flags
from fitserve.config.options import LIMITS
from fitserve.fit.attempt import Change
from fitserve.fit.planner.reasons import shown
from fitserve.fit.settings import ROWS, Settings, is_lower
from fitserve.fit.sizes import MiB, mib
from fitserve.planning.document import DeviceMemory
from fitserve.protocol.reloaded import Reloaded
from fitserve.protocol.status import DeviceStatus, ModelStatus

SHOWN_IF_SET = ("cpu_moe_layers", "cpu_ffn_layers", "moe_cache", "mtp")
STALE_AFTER_SECONDS = 5
MOST_UNLOADED_SHOWN = 5  # a library's would push the loaded ones off the screen
HOLDS_ITS_MEMORY = ("ready", "unloading")  # in other states, the status has the settings of a load that is gone
STATE_COLOURS = {"ready": "green", "failed": "red", "unloaded": "dim"}


class ActionDone(Struct, omit_defaults=True):
    success: bool
    model: str
    unchanged: bool = False


def _find(url: str | None, flags: Flags) -> RunningServer:
    config = configure(flags)
    return find_server(url_in_flags(url, flags, config), config)


@click.command(cls=Command)
@json_flag
@server_flags
def ps_command(as_json: bool, url: str | None, flags: Flags) -> None:
    """Show a running server's models, their memory and what they gave up."""
    server = _find(url, flags)
    if as_json:
        print_json(server.read("/status", object))
        return

    status = server.read("/status", ServerStatus)
    limits = ", ".join(f"{name} {value}" for name, value in status.limits.items() if value)
    lines: list[Line] = [f"{server.url}: {status.phase}" + (f", with {limits}" if limits else "")]
    unused = [model for model in status.models if model.state == "unloaded" and not model.requests_waiting]
    left_out = unused if len(unused) > MOST_UNLOADED_SHOWN else []
    for model in status.models:
        if model not in left_out:
            lines += ["", _model_heading(model), *indented(_model_details(model))]
    if left_out:
        lines += ["", f"{len(left_out)} models are unloaded, and load on demand."]
    if devices := {device.name: device for model in status.models for device in model.devices}:
        lines += ["", *_device_table(list(devices.values()))]
    show(*lines)


@click.command(cls=Command)
@click.argument("name", required=False)
@json_flag
@server_flags
def load_command(name: str | None, as_json: bool, url: str | None, flags: Flags) -> None:
    """Load one of a running server's models, and wait until it serves.

    NAME is a name from `fitserve ps`. With one model, it may be left out.
    """
    done = _steer_model(_find(url, flags), "load", name)
    if as_json:
        print_json(done)
    else:
        show(f"{printable(done.model)} is loaded.")


@click.command(cls=Command)
@click.argument("name", required=False)
@json_flag
@server_flags
def unload_command(name: str | None, as_json: bool, url: str | None, flags: Flags) -> None:
    """Let a model finish its answers, and free its memory until its next request.

    NAME is a name from `fitserve ps`. With one model, it may be left out.
    """
    done = _steer_model(_find(url, flags), "unload", name)
    if as_json:
        print_json(done)
    else:
        _say_unloaded(done)


@click.command(cls=Command)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@server_flags
def stop_command(names: tuple[str, ...], url: str | None, flags: Flags) -> None:
    """Unload the named models, or all that are loaded, once their answers have ended. The server runs on."""
    server = _find(url, flags)
    if not names:
        models = server.read("/status", ServerStatus, to_steer=True).models
        names = tuple(model.id for model in models if model.state not in ("unloaded", "failed"))
    if not names:
        show("No model is loaded.")
    for name in names:
        _say_unloaded(_steer_model(server, "unload", name))


def _say_unloaded(done: ActionDone) -> None:
    outcome = "was not loaded." if done.unchanged else "is unloaded. Its next request loads it again."
    show(f"{printable(done.model)} {outcome}")


def _steer_model(server: RunningServer, action: str, name: str | None) -> ActionDone:
    if name is None:
        ids = [model.id for model in server.read("/status", ServerStatus, to_steer=True).models]
        if len(ids) != 1:
            known = ", ".join(map(printable, ids)) or "none"
            raise click.ClickException(f"name the model to {action}; the server has: {known}")
        name = ids[0]
    return server.steer(f"/models/{action}", ActionDone, {"model": name})


# These are not config flags: a limit in a variable or a file is meant for a start, and must not be sent.
limit_flags = stacked(
    *(
        click.option(
            limit.flag, metavar=limit.metavar, multiple=True, help=f"{limit.help}, or none for {limit.default}"
        )
        for limit in LIMITS
    )
)


@click.command(cls=Command)
@limit_flags
@json_flag
@server_flags
def limit_command(as_json: bool, url: str | None, flags: Flags, **given: tuple[str, ...]) -> None:
    """Show a running server's limits on memory, or change them until it restarts."""
    changes = {}
    for name, values in given.items():
        if values:
            by_device = any("=" in value for value in values)
            value = ", ".join(values) if by_device else values[-1]
            changes[name] = None if value.strip().lower() == "none" else value

    server = _find(url, flags)
    if changes:
        if sys.stderr.isatty():
            show("Models refit first, after any answer that the new limits would cut short.", err=True)
        limits = server.steer("/limits", dict[str, str | None], changes)
    else:
        limits = server.read("/limits", dict[str, str | None])

    if as_json:
        print_json(limits)
    else:
        show(*table(None, [[limit.name, limits.get(limit.name) or f"not set ({limit.default})"] for limit in LIMITS]))


@click.command(cls=Command)
@json_flag
@server_flags
def reload_command(as_json: bool, url: str | None, flags: Flags) -> int:
    """Have a running server read its configuration and its key file again.

    The server reads the files that it was started with. If they have a mistake, nothing changes.
    """
    done = _find(url, flags).steer("/reload", Reloaded, {})
    if as_json:
        print_json(done)
    else:
        lists = {"Added": done.added, "Removed": done.removed, "Changed": done.changed}
        lists |= {"Needs a restart": done.needs_restart, "Problems": done.problems}
        lines = [line for title, items in lists.items() for line in section(title, items)]
        show("Reloaded." if lines else "Reloaded, and nothing has changed.", *lines)
    return 0 if done.success else 1


def _model_heading(model: ModelStatus) -> Text:
    facts = [Text(model.state, STATE_COLOURS.get(model.state, "yellow"))]
    if model.degraded and model.state in HOLDS_ITS_MEMORY:
        facts.append(Text("degraded", "yellow"))
    if model.stalled:
        facts.append(Text("stalled", "red"))
    if model.requests_running:
        facts.append(Text(f"{model.requests_running} running"))
    if model.requests_waiting:
        facts.append(Text(f"{model.requests_waiting} waiting"))
    return Text.assemble(styled(model.id, "bold"), ": ", Text(", ").join(facts))


def _model_details(model: ModelStatus) -> list[Line]:
    if model.state in HOLDS_ITS_MEMORY and model.effective:
        return _loaded_details(model, model.effective)
    if model.state == "failed":
        return list((model.error or "").splitlines())
    if model.happenings:
        latest = model.happenings[-1]
        was_an_unload = latest.kind in ("unloaded", "evicted")
        if model.state == ("unloaded" if was_an_unload else "refitting"):
            return [latest.why]
    return []


def _loaded_details(model: ModelStatus, settings: Settings) -> list[Line]:
    names = [*MAIN_SETTINGS, *(name for name in SHOWN_IF_SET if getattr(settings, name))]
    lines: list[Line] = [", ".join(f"{name} {shown(name, getattr(settings, name))}" for name in names)]
    if (model.reachable_context or 0) > settings.context:
        lines.append(f"the context grows on demand, up to {model.reachable_context:,}")
    if memory := _memory_in_use(model):
        lines += memory_table(memory)
    given_up: list[str] = []
    raised: list[str] = []
    for change in model.changes:
        if change.setting not in ROWS:  # a newer server may report a setting that this command cannot format
            given_up.append(f"{change.setting}: {change.reason}")
        else:
            (raised if _is_raised(change) else given_up).append(describe_change(change))
    warnings = list(model.warnings)
    if model.pages_from_disk:
        warnings.append("the weights do not fit in RAM and are read from disk")
    lines += [*section("Given up", given_up), *section("Raised", raised)]
    return [*lines, *section("Warnings", warnings), *section("Next", model.outlook)]


def _is_raised(change: Change) -> bool:
    are_numbers = isinstance(change.requested, int) and isinstance(change.effective, int)
    return are_numbers and is_lower(change.setting, change.requested, change.effective)


def _memory_in_use(model: ModelStatus) -> list[DeviceMemory]:
    loaded = [attempt for attempt in model.attempts if attempt.outcome == "loaded"]
    budgets = {device.name: device.budget for device in model.devices}
    traffic = {device.name: device.traffic for device in model.devices}
    return [
        DeviceMemory.of(
            usage, budget=budgets.get(usage.device, 0), driver=usage.driver, traffic=traffic.get(usage.device, 0)
        )
        for usage in (loaded[-1].actual if loaded else ())
    ]


def _device_table(devices: list[DeviceStatus]) -> list[Line]:
    shows_unusable = any(device.unusable for device in devices)
    rows = []
    for device in devices:
        ours = max(0, device.total - device.other_programs - device.unusable - device.free)
        parts = [ours, device.other_programs, *([device.unusable] if shows_unusable else []), device.free]
        age = f"read {_duration(device.reading_age)} ago" if device.reading_age > STALE_AFTER_SECONDS else ""
        rows.append([device.name, mib(device.total), *_rounded_together(parts), age])
    header = ["device", "total", "fitserve", "other programs", *(["unusable"] if shows_unusable else []), "free", ""]
    return table(header, rows)


def _rounded_together(parts: list[int]) -> list[str]:
    """Round sizes to MiB so that they still add up to the total that is shown."""
    edges = [math.ceil(edge / MiB) * MiB for edge in accumulate(parts, initial=0)]
    return [mib(end - start) for start, end in pairwise(edges)]


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.0f} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"

"""`fitserve plan` and `compare`: what would be chosen and why, and what another engine would change about it."""

import asyncio
import json
import logging
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click
import msgspec
from msgspec import UNSET

from fitserve.cli.flags import (
    ModelCommand,
    complete_file,
    config_flags,
    configure,
    json_flag,
    model_argument,
    named_model,
    stacked,
)
from fitserve.cli.output import MAIN_SETTINGS, Line, describe_change, memory_table, print_json, section, show, table
from fitserve.config.load import Flags
from fitserve.config.options import LIMITS, OPTIONS, SETTINGS, WITHOUT_A_SERVER, Config
from fitserve.fit.attempt import BUFFERS
from fitserve.fit.cards import assumed_cards
from fitserve.fit.memory import ModelShape
from fitserve.fit.plan import Plan
from fitserve.fit.planner.reasons import shown
from fitserve.fit.planner.speed import Speed, Speedometer, rate, with_cost
from fitserve.fit.settings import KV_BITS, Settings, kv_types
from fitserve.fit.sizes import Amount, MiB, mib, parse_amount
from fitserve.models.errors import ModelError
from fitserve.planning.alternatives import alternatives
from fitserve.planning.compare import EngineComparison, compare_engines
from fitserve.planning.document import PlanDocument
from fitserve.planning.llama_args import llama_args
from fitserve.planning.locator import Locator
from fitserve.planning.preview import dry_locator, open_session, plan_first_start
from fitserve.planning.quantizations import QuantizationTable
from fitserve.planning.spec import Policy

logger = logging.getLogger("fitserve")

GREW = 3  # the exit status of `compare`; 1 is an error
SHOWN_FLAGS = ("revision", "projector", "draft", "lora", "engine", "verbose", "rpc")

planning_flags = stacked(
    click.option(
        "--assume-gpu", metavar="SIZE[@GB/s],...", help="pretend to have these GPUs, such as 24GiB or 24GiB@936GB/s"
    ),
    json_flag,
)


@click.command(
    cls=ModelCommand, epilog="--no-mtp turns --mtp off, and likewise for each switch. llama-server's flags work too."
)
@model_argument
@click.option("--llama-args", "as_llama_args", is_flag=True, help="print the same fit as llama-server flags")
@planning_flags
@config_flags([*WITHOUT_A_SERVER, OPTIONS["rpc"]], [*SHOWN_FLAGS, *(option.name for option in SETTINGS + LIMITS)])
def plan_command(model: str | None, as_llama_args: bool, assume_gpu: str | None, as_json: bool, flags: Flags) -> None:
    """Show which settings would be chosen, and why, without loading or downloading the model.

    MODEL is a GGUF path, org/repo[:QUANT], or a name from `fitserve list`.
    """
    config = configure(flags, model)
    policy = _policy(config, assume_gpu)
    with dry_locator(named_model(config), policy) as locator:
        if as_llama_args:
            asyncio.run(_print_llama_args(locator))
        elif as_json:
            asyncio.run(_print_document(locator))
        else:
            asyncio.run(_print_report(locator))

    if assume_gpu:
        note = "This is an approximation, for an NVIDIA card that nothing else uses."
        if "@" not in assume_gpu:
            note += " For its speed, add its bandwidth, as in 24GiB@936GB/s."
        show("", note, err=as_json or as_llama_args)


def _policy(config: Config, assume_gpu: str | None) -> Policy:
    if assume_gpu is None:
        return Policy.of(config)
    try:
        return replace(Policy.of(config), assumed_gpus=assumed_cards(assume_gpu))
    except ValueError as error:
        raise click.ClickException(f"--assume-gpu: {error}") from error


async def _print_llama_args(locator: Locator) -> None:
    async with open_session(locator) as session:
        plan, document = await plan_first_start(session)
        speedometer = await session.speedometer(plan)
        files = await session.locate()
    print(shlex.join(await llama_args(locator, files, plan.settings, session.shape)), flush=True)
    show(*_given_up(plan, speedometer), *document.warnings, err=True)


async def _print_document(locator: Locator) -> None:
    async with open_session(locator) as session:
        plan, document = await plan_first_start(session)
        speedometer = await session.speedometer(plan)
    document.approximate = bool(locator.policy.assumed_gpus)
    document.speed = _speed(plan, speedometer) or UNSET
    document.quantizations = list((await _quantizations(locator)).rows) or UNSET
    print_json(document)


async def _print_report(locator: Locator) -> None:
    """Print each part as soon as it is known, since the later ones take many more dry runs."""
    async with open_session(locator) as session:
        plan, document = await plan_first_start(session)
        speedometer = await session.speedometer(plan)
        files = await session.locate()
        if locator.hub:
            show(Path(files.model).name, "")
        show(*memory_table(document.memory))
        _show_section("Settings", _settings_table(plan.settings, session.shape, session.spec.requested.named))
        _show_section("Speed", _speed_lines(_speed(plan, speedometer)))
        _show_section("Given up", list(_given_up(plan, speedometer)))
        if plan.pages_from_disk:
            show("", "The weights do not fit in RAM. They would be read from disk, which is slow.")
        _show_section("Warnings", list(document.warnings))
        _show_section("Nearby", list(await alternatives(session, plan)))

    quantizations = await _quantizations(locator)
    if locator.hub and quantizations.rows:
        _show_quantizations(quantizations)
        if taken := quantizations.taken:
            show("", f"* Take {locator.hub.repository}:{taken.name}. It is {quantizations.reason}.")
            if locator.hub.is_auto and not files.model.endswith(f"/{taken.file}"):
                show("  :auto keeps to the file that it chose before, until `fitserve rm` removes that.")


async def _quantizations(locator: Locator) -> QuantizationTable:
    """Plan the repository's other quantizations, unless the name picks a file. The plan stands without them."""
    if locator.hub and (locator.hub.is_auto or not locator.hub.wanted):
        try:
            return await locator.quantizations()
        except ModelError as error:
            logger.warning("the other quantizations are left out: %s", error)
    return QuantizationTable()


def _show_section(title: str, lines: list[Line]) -> None:
    if lines:
        show("", *section(title, lines))


def _settings_table(settings: Settings, shape: ModelShape, named: Iterable[str]) -> list[Line]:
    applies = {
        "cpu_moe_layers": bool(shape.experts),
        "cpu_ffn_layers": bool(settings.cpu_ffn_layers),
        "moe_cache": bool(shape.experts),
        "swa_full": shape.sliding,
        "projector_on_gpu": shape.has_projector,
        "draft": shape.has_draft,
        "mtp": shape.has_head,
    }
    names = [*MAIN_SETTINGS, *(name for name in applies if applies[name]), *named]
    values = {name: shown(name, getattr(settings, name)) for name in names}
    values["gpu_layers"] += f" of {shape.layers}"
    if len(settings.devices) > 1:
        shares = [f"{layers} on {name}" for name, layers in zip(settings.devices, settings.layer_split, strict=True)]
        values["gpu_layers"] += f" ({', '.join(shares)})"
    return table(None, list(values.items()))


def _speed(plan: Plan, speedometer: Speedometer) -> Speed | None:
    return None if plan.pages_from_disk else speedometer.of(plan.settings)


def _speed_lines(speed: Speed | None) -> list[Line]:
    if speed is None:
        return []
    lines: list[Line] = [f"{rate(speed.generation)} tokens a second, and {rate(speed.full_context)} at a full context"]
    if speed.without_guesses < speed.generation:
        lines.append(f"{rate(speed.without_guesses)} without the head")
    return lines


def _given_up(plan: Plan, speedometer: Speedometer) -> list[str]:
    return [with_cost(describe_change(change), speedometer.cost_of(change, plan.settings)) for change in plan.changes]


def _show_quantizations(quantizations: QuantizationTable) -> None:
    rows = []
    for row in quantizations.rows:
        fit = [f"{row.settings.context:,}", row.settings.kv_type, row.placement] if row.settings else ["", "", "none"]
        speed = rate(row.speed.generation) if row.speed else ""
        rows.append(["*" if row.take else "", row.name, mib(row.size) if row.size else "", *fit, speed])
    header = ["", "name", "download", "context", "cache", "placement", "tokens a second"]
    problems = [f"{row.name}: {row.problem}" for row in quantizations.rows if row.problem]
    _show_section("Quantizations", [*table(header, rows), *problems])


@click.command(cls=ModelCommand, epilog="The other flags of `fitserve plan` work too, except for --llama-args.")
@model_argument
@click.option(
    "--against", metavar="PLAN.json", shell_complete=complete_file, help="the output of `plan --json`; or give --engine"
)
@click.option("--threshold", default="2%", metavar="SIZE", help="growth of a device's total that fails (default: 2%)")
@planning_flags
@config_flags([*WITHOUT_A_SERVER, OPTIONS["rpc"]], [*SHOWN_FLAGS, *(option.name for option in LIMITS)])
def compare_command(
    model: str | None, against: str | None, threshold: str, assume_gpu: str | None, as_json: bool, flags: Flags
) -> int:
    """Show which buffers grew since a saved plan, or in another build of the engine.

    The exit status is 3 if a device's total grew by more than the threshold.
    """
    try:
        allowed_growth = parse_amount(threshold)
    except ValueError as error:
        raise click.ClickException(f"--threshold: {error}") from error
    config = configure(flags, model)
    saved = _read_plan(against) if against else None
    if not saved and not config.engine:
        raise click.ClickException("name what to compare: --against PLAN.json, or another build with --engine DIR")

    model_config = named_model(config)
    if not saved:
        with dry_locator(model_config, _policy(replace(config, engine=None), assume_gpu)) as installed:
            saved = asyncio.run(_plan_document(installed))
        model_config = installed.chosen_model
    with dry_locator(model_config, _policy(config, assume_gpu)) as locator:
        comparison = asyncio.run(_compare(locator, saved, allowed_growth))

    if as_json:
        print_json(comparison)
    else:
        _show_comparison(comparison, saved.settings, threshold)
    return GREW if comparison.grew else 0


async def _plan_document(locator: Locator) -> PlanDocument:
    async with open_session(locator) as session:
        _, document = await plan_first_start(session)
    return document


async def _compare(locator: Locator, saved: PlanDocument, allowed_growth: Amount) -> EngineComparison:
    async with open_session(locator) as session:
        return await compare_engines(session, saved, allowed_growth, other_backend=bool(locator.policy.engine))


def _read_plan(file: str) -> PlanDocument:
    advice = "save one with `fitserve plan MODEL --json > PLAN.json`"
    try:
        document = json.loads(Path(file).expanduser().read_bytes())  # PowerShell's > writes UTF-16, which this reads
        saved = msgspec.convert(document, PlanDocument)
    except OSError as error:
        raise click.ClickException(f"cannot read {file}: {error.strerror}; {advice}") from error
    except (ValueError, RuntimeError, msgspec.ValidationError) as error:
        raise click.ClickException(f"{file} is not a plan ({error}); {advice}") from error

    settings = saved.settings
    has_sizes = all(0 < size < 2**31 for size in (settings.context, settings.ubatch, settings.batch, settings.parallel))
    has_cache_types = set(kv_types(settings.kv_type)) <= KV_BITS.keys()
    has_placement = len(settings.layer_split) == len(settings.devices) and (settings.devices or not settings.gpu_layers)
    if not (has_sizes and has_cache_types and has_placement):
        raise click.ClickException(f"{file} has settings that no plan could have; {advice}")
    # The engine would cut a ubatch that was raised by hand down to the batch, and measure the wrong thing.
    saved.settings = msgspec.structs.replace(settings, batch=max(settings.batch, settings.ubatch, settings.parallel))
    return saved


def _show_comparison(comparison: EngineComparison, settings: Settings, threshold: str) -> None:
    rows = []
    for row in comparison.memory:
        change = f"{round((row.after - row.before) / MiB):+,} MiB"
        rows.append([row.device, BUFFERS[row.buffer], mib(row.before), mib(row.after), change])
    largest_context = f"{comparison.largest_context:,}" if comparison.largest_context else "none"
    show(
        f"engine {comparison.engine_before or 'unknown'} -> {comparison.engine}",
        f"context {settings.context:,}, ubatch {settings.ubatch:,}, kv_type {settings.kv_type}",
        "",
        *table(["device", "buffer", "before", "now", "change"], rows),
        "",
        f"Largest context that fits with these settings: {largest_context}",
    )
    if comparison.lower_ubatch:
        show(f"fitserve would now lower ubatch to {comparison.lower_ubatch:,}; that saving is not the engine's.")
    if comparison.grew:
        show(f"More than {threshold} growth on {', '.join(comparison.grew)}.")
    else:
        show("Within the threshold.")

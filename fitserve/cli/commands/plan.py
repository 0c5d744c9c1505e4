"""`fitserve plan` and `compare`: what would be chosen and why, and what another engine would change about it."""

import asyncio
import json
import logging
import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
import msgspec
from msgspec import UNSET

from fitserve.cli.flags import (
    ModelCommand,
    PlanningCommand,
    complete_file,
    complete_model,
    config_flags,
    configure,
    json_flag,
    model_argument,
    named_model,
    stacked,
)
from fitserve.cli.output import print_json, show, table
from fitserve.cli.plan_report import assumptions, given_up, show_plan, show_plans, show_quantizations, show_section
from fitserve.config.load import Flags
from fitserve.config.options import LIMITS, OPTIONS, SETTINGS, WITHOUT_A_SERVER, Config
from fitserve.fit.attempt import BUFFERS
from fitserve.fit.cards import assumed_cards
from fitserve.fit.settings import KV_BITS, Settings, kv_types
from fitserve.fit.sizes import Amount, MiB, mib, parse_amount
from fitserve.models.errors import ModelError
from fitserve.planning.alternatives import alternatives
from fitserve.planning.compare import EngineComparison, compare_engines
from fitserve.planning.document import PlanDocument
from fitserve.planning.llama_args import llama_args
from fitserve.planning.locator import Locator
from fitserve.planning.preview import dry_locator, open_session, plan_first_start, preview
from fitserve.planning.quantizations import QuantizationTable
from fitserve.planning.spec import Policy
from fitserve.planning.together import plan_together

logger = logging.getLogger("fitserve")

GREW = 3  # the exit status of `compare`; 1 is an error
SHOWN_FLAGS = ("revision", "projector", "draft", "lora", "engine", "verbose", "rpc")

planning_flags = stacked(
    click.option(
        "--assume-gpu",
        metavar="CARD,...",
        help='pretend to have these GPUs, such as "RTX 3090", "M4 Pro 48GB", 12GB or 12GB@360GB/s',
    ),
    json_flag,
)


@click.command(
    cls=PlanningCommand,
    epilog="--no-mtp turns --mtp off, and likewise for each switch. A whole llama-server line works too.",
)
@click.argument("models", nargs=-1, metavar="[MODEL]...", shell_complete=complete_model)
@click.option("--llama-args", "as_llama_args", is_flag=True, help="print the same fit as llama-server flags")
@planning_flags
@config_flags(OPTIONS.values(), [*SHOWN_FLAGS, *(option.name for option in SETTINGS + LIMITS)])
def plan_command(
    models: tuple[str, ...], as_llama_args: bool, assume_gpu: str | None, as_json: bool, flags: Flags
) -> int:
    """Show whether models fit, how fast they would be and with which settings, without loading or downloading them.

    MODEL is a GGUF path, org/repo[:QUANT], or a name from `fitserve list`. Several, or those of --config, are planned
    together.
    """
    config = configure(flags, *models)
    policy = _policy(config, assume_gpu)
    status = 0
    if len(config.models) > 1:
        if as_llama_args:
            raise click.ClickException("llama-server's flags are for one model; name one")
        status = _print_several(policy, as_json=as_json)
    else:
        print_plan = _print_llama_args if as_llama_args else _print_document if as_json else _print_report
        if as_llama_args:  # llama-server keeps one plan
            policy = replace(policy, grow_context=False)
        with dry_locator(named_model(config), policy) as locator:
            asyncio.run(print_plan(locator))

    if policy.assumed_gpus:
        show("", *assumptions(policy.assumed_gpus), err=as_json or as_llama_args)
    return status


def _policy(config: Config, assume_gpu: str | None) -> Policy:
    if assume_gpu is None:
        return Policy.of(config)
    try:
        return replace(Policy.of(config), assumed_gpus=assumed_cards(assume_gpu))
    except ValueError as error:
        raise click.ClickException(f"--assume-gpu: {error}") from error


def _print_several(policy: Policy, *, as_json: bool) -> int:
    with ExitStack() as stack:
        locators = [stack.enter_context(dry_locator(model, policy)) for model in policy.models]
        plans = asyncio.run(plan_together(locators))
    if as_json:
        print_json(plans.document)
    else:
        show_plans(plans)
    return 1 if any(model.problem for model in plans.document.models) else 0


async def _print_llama_args(locator: Locator) -> None:
    async with open_session(locator) as session:
        planned = await preview(session, locator.policy)
        files = await session.locate()
    print(shlex.join(await llama_args(locator, files, planned.plan.settings, session.shape)), flush=True)
    show(*given_up(planned), *planned.document.warnings, err=True)


async def _print_document(locator: Locator) -> None:
    async with open_session(locator) as session:
        document = (await preview(session, locator.policy)).document
    document.quantizations = list((await _quantizations(locator)).rows) or UNSET
    print_json(document)


async def _print_report(locator: Locator) -> None:
    """Print each part as soon as it is known, since the later ones take many more dry runs."""
    async with open_session(locator) as session:
        planned = await preview(session, locator.policy)
        files = await session.locate()
        show_plan(planned, file=Path(files.model).name if locator.hub else None)
        show_section("Nearby", await alternatives(session, planned.plan))

    quantizations = await _quantizations(locator)
    if locator.hub and quantizations.rows:
        show_quantizations(quantizations)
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
    if len(config.models) > 1:
        logger.warning("comparing the first of %d models; name another to compare that", len(config.models))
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

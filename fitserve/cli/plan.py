"""`fitserve plan`: what would be chosen, and why."""

import argparse
import asyncio
import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec import UNSET

from fitserve.cli import quantizations
from fitserve.cli.alternatives import alternatives
from fitserve.cli.errors import CommandError
from fitserve.cli.fit_report import MAIN_SETTINGS, given_up, memory_lines
from fitserve.cli.llama_args import llama_args
from fitserve.cli.locator import Locator
from fitserve.cli.plan_document import PlanDocument, device_memory
from fitserve.cli.quantizations import Comparison
from fitserve.cli.tables import print_json, printable, table
from fitserve.cli.wiring import configure, dry_locator, opened_model
from fitserve.config import Config
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Hardware, ModelShape
from fitserve.fit.plan import Plan, slow_paths
from fitserve.fit.planner.reasons import shown
from fitserve.fit.planner.speed import Speed, Speedometer, rate, with_cost
from fitserve.models.cache import IMPORTS
from fitserve.models.errors import ModelError
from fitserve.protocol.errors import CannotServeError
from fitserve.protocol.messages import ModelFiles

APPROXIMATION = "This is an approximation, for an NVIDIA card that nothing else uses."
NO_BANDWIDTH = " For its speed, add its bandwidth, as in 24GiB@936GB/s."


def run(arguments: argparse.Namespace) -> int:
    asyncio.run(_plan(configure(arguments), arguments))
    return 0


async def _plan(config: Config, arguments: argparse.Namespace) -> None:
    assumed = bool(arguments.assume_gpu)
    with dry_locator(config, arguments.assume_gpu) as locator:
        async with opened_model(locator) as model:
            hardware, files = await model.survey(), await model.locate()
            plan = await model.plan(model.spec.requested, model.budget(hardware, LearnedLimits()), LearnedLimits())
            warnings, meter = (*model.facts.warnings, *slow_paths(plan, hardware)), await model.speedometer(plan)
            if not (arguments.json or arguments.llama_args):
                print(f"{printable(Path(files.model).name)}\n\n" if locator.hub else "", end="")
                print(report(plan, hardware, meter, warnings), flush=True)
                if nearby := await alternatives(model, plan):
                    print("\nNearby", *(f"  {line}" for line in nearby), sep="\n", flush=True)
        if arguments.llama_args:
            print(shlex.join(await _for_llama_server(locator, files, plan, model.shape)))
            sys.stderr.writelines(f"{line}\n" for line in (*_given_up(plan, meter), *warnings))
        elif arguments.json:
            about = model.spec.id, model.facts.engine, plan.pages_from_disk, assumed, warnings
            extras = _speed(plan, meter) or UNSET, list((await _comparison(locator)).rows) or UNSET
            print_json(PlanDocument(plan.settings, device_memory(plan, hardware), plan.changes, *about, *extras))
        elif locator.hub and (comparison := await _comparison(locator)).rows:
            print(f"\n{quantizations.report(comparison, locator.hub.repository)}")
            if locator.hub.is_auto and comparison.taken and not files.model.endswith(f"/{comparison.taken.file}"):
                print("  :auto keeps to the file that it chose before, until `fitserve rm` removes that.")
    if assumed:
        hint = "" if "@" in arguments.assume_gpu else NO_BANDWIDTH
        print(f"\n{APPROXIMATION}{hint}", file=sys.stderr if arguments.json or arguments.llama_args else sys.stdout)


async def _comparison(locator: Locator) -> Comparison:
    """None where the name picks a file. The plan itself stands without it."""
    if locator.hub and (locator.hub.is_auto or not locator.hub.wanted):
        try:
            return await locator.comparison()
        except ModelError as error:
            logging.getLogger("fitserve").warning("the other quantizations are left out: %s", error)
    return Comparison()


async def _for_llama_server(locator: Locator, files: ModelFiles, plan: Plan, shape: ModelShape) -> list[str]:
    """It can fetch a lone file itself. Any other that is only a stand-in must be downloaded, to have a path."""
    hub, folder = locator.hub, f"{locator.stand_ins}/"
    if not any(path.startswith(folder) for path in files.stamps):
        return llama_args(files, plan.settings, shape)
    if hub and files.model.startswith(folder):
        file = files.model.removeprefix(f"{folder}{hub.repository}/").partition("/")[2]  # after the commit
        pinned, imported = hub.revision or locator.model.revision, file.startswith(f"{IMPORTS}/")
        if not (files.projector or files.head or files.draft or pinned or imported):
            return llama_args(files, plan.settings, shape, on_hub=(hub.repository, file))
    try:
        real = await Locator(locator.chosen_model, locator.policy).locate()
    except CannotServeError as error:
        raise CommandError(str(error)) from error
    return llama_args(real.files, plan.settings, shape)


def report(plan: Plan, hardware: Hardware, meter: Speedometer, warnings: Sequence[str]) -> str:
    shape, settings, names = meter.shape, plan.settings, list(MAIN_SETTINGS)
    names += ["cpu_moe_layers", "moe_cache"] * bool(shape.experts) + ["swa_full"] * shape.sliding
    names += ["projector_on_gpu"] * shape.has_projector + ["draft"] * shape.has_draft + ["mtp"] * shape.has_head
    values = {name: shown(name, getattr(settings, name)) for name in names}
    values["gpu_layers"] += f" of {shape.layers}"
    if len(settings.devices) > 1:
        shares = zip(settings.devices, settings.layer_split, strict=True)
        values["gpu_layers"] += f" ({', '.join(f'{count} on {device}' for device, count in shares)})"
    lines = memory_lines(device_memory(plan, hardware))
    lines += ["", "Settings", table([["", name, value] for name, value in values.items()])]
    if speed := _speed(plan, meter):
        lines += [
            "",
            "Speed",
            f"  {rate(speed.generation)} tokens a second, and {rate(speed.full_context)} at a full context",
        ]
        lines += [f"  {rate(speed.without_guesses)} without the head"] * (speed.without_guesses < speed.generation)
    if plan.changes:
        lines += ["", "Given up", *(f"  {line}" for line in _given_up(plan, meter))]
    if plan.pages_from_disk:
        lines += ["", "The weights do not fit in RAM. They would be read from disk, which is slow."]
    if warnings:
        lines += ["", "Warnings", *(f"  {warning}" for warning in warnings)]
    return "\n".join(lines)


def _speed(plan: Plan, meter: Speedometer) -> Speed | None:
    return None if plan.pages_from_disk else meter.of(plan.settings)


def _given_up(plan: Plan, meter: Speedometer) -> list[str]:
    return [with_cost(given_up(each), meter.cost_of(each, plan.settings)) for each in plan.changes]

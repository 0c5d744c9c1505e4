"""`fitserve compare`: dry-run another build's plan under this engine, to gate an upgrade."""

import argparse
import asyncio
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fitserve.cli.alternatives import largest_context
from fitserve.cli.errors import CommandError
from fitserve.cli.locator import Locator
from fitserve.cli.plan_document import PlanDocument, device_memory
from fitserve.cli.tables import print_json, table
from fitserve.cli.wiring import configure, dry_locator, opened_model
from fitserve.decoding import encoding_of
from fitserve.fit.attempt import BUFFERS, NOISE_BYTES
from fitserve.fit.budget import Budget
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import HOST, usage_on
from fitserve.fit.planner.estimates import proportional
from fitserve.fit.settings import KV_BITS, Settings, kv_types
from fitserve.fit.sizes import Amount, MiB, mib, parse_amount

GREW = 3  # the exit status; 1 and 2 are errors


def run(arguments: argparse.Namespace) -> int:
    try:
        threshold = parse_amount(arguments.threshold)
    except ValueError as error:
        raise CommandError(f"--threshold: {error}") from error
    config, saved = configure(arguments), _read(arguments.against) if arguments.against else None
    if not (saved or config.engine):
        raise CommandError("name what to compare: --against PLAN.json, or another build with --engine DIR")
    if not saved:
        with dry_locator(replace(config, engine=None), arguments.assume_gpu) as locator:
            saved = asyncio.run(_planned(locator))
            config = replace(config, models=(locator.chosen_model,))
    with dry_locator(config, arguments.assume_gpu) as locator:
        return asyncio.run(_compare(locator, saved, threshold, arguments, other_build=bool(config.engine)))


async def _planned(locator: Locator) -> PlanDocument:
    async with opened_model(locator) as model:
        hardware = await model.survey()
        plan = await model.plan(model.spec.requested, model.budget(hardware, LearnedLimits()), LearnedLimits())
    return PlanDocument(plan.settings, device_memory(plan, hardware), engine=model.facts.engine)


async def _compare(
    locator: Locator, saved: PlanDocument, threshold: Amount, arguments: argparse.Namespace, *, other_build: bool
) -> int:
    async with opened_model(locator) as model:
        budget = model.budget(await model.survey(), LearnedLimits())
        saved = _renamed(saved, budget) if other_build else saved
        before, settings = tuple(each.usage for each in saved.memory), _placed(saved, budget)
        if full := model.stand_ins(settings.devices):
            raise CommandError(f"{full[0]} is full or not named, so the engine cannot size the plan there; free it")
        after = await model.dry_run(settings)
        largest = await largest_context(model, budget, settings)
        fresh = (
            (await model.plan(model.spec.requested, budget, LearnedLimits())).settings
            if largest < settings.context
            else None
        )
    names = dict.fromkeys(usage.device for usage in (*before, *after))
    pairs = [(usage_on(before, name), usage_on(after, name)) for name in names]
    grown = [old.device for old, new in pairs if new.total - old.total > _allowed(threshold, old.total)]
    buffers = [(old.device, name, getattr(old, name), getattr(new, name)) for old, new in pairs for name in BUFFERS]
    lower_ubatch = fresh.ubatch if fresh and fresh.ubatch < settings.ubatch else None
    if arguments.json:
        memory = [dict(zip(("device", "buffer", "before", "after"), row, strict=True)) for row in buffers]
        engines = {"engine_before": saved.engine, "engine": model.facts.engine}
        print_json(
            engines | {"memory": memory, "largest_context": largest, "lower_ubatch": lower_ubatch, "grew": grown}
        )
    else:
        rows = [
            [device, BUFFERS[name], mib(old), mib(new), f"{round((new - old) / MiB):+,} MiB"]
            for device, name, old, new in buffers
        ]
        print(f"engine {saved.engine or 'unknown'} -> {model.facts.engine}")
        print(f"context {settings.context:,}, ubatch {settings.ubatch:,}, kv_type {settings.kv_type}\n")
        print(table([["device", "buffer", "before", "now", "change"], *rows]))
        print(f"\nLargest context that fits with these settings: {f'{largest:,}' if largest else 'none'}")
        if lower_ubatch:
            print(f"fitserve would now lower ubatch to {lower_ubatch:,}; that saving is not the engine's.")
        print(f"More than {arguments.threshold} growth on {', '.join(grown)}." if grown else "Within the threshold.")
    return GREW if grown else 0


def _allowed(threshold: Amount, before: int) -> int:
    """A share of a tiny total would trip on rounding."""
    return max(threshold.of(before), NOISE_BYTES if threshold.share else 0)


def _renamed(saved: PlanDocument, budget: Budget) -> PlanDocument:
    """Another backend has other names for the same cards, as Vulkan0 for CUDA0. They are paired in order."""
    theirs, ours = saved.settings.devices, [device.name for device in budget.devices]
    if set(theirs) & set(ours) or len(theirs) != len(ours):
        return saved
    names = dict(zip(theirs, ours, strict=True))
    memory = [replace(each, device=names.get(each.device, each.device)) for each in saved.memory]
    return replace(saved, settings=replace(saved.settings, devices=tuple(ours)), memory=memory)


def _placed(saved: PlanDocument, budget: Budget) -> Settings:
    settings = saved.settings
    devices = settings.devices or tuple(each.device for each in saved.memory if each.device != HOST)
    present = [device.name for device in budget.devices]
    if missing := [name for name in devices if name not in present]:
        raise CommandError(
            f"the saved plan uses {missing[0]}, but this engine sees {', '.join(present) or 'no GPU'}; "
            "compare on the same devices, or with the same --assume-gpu"
        )
    split = settings.layer_split
    if len(split) != len(devices):
        split = proportional(settings.gpu_layers, [budget.of(name) for name in devices]) if devices else ()
    return replace(
        settings, devices=devices, layer_split=split, batch=max(settings.batch, settings.ubatch, settings.parallel)
    )


def _read(file: str) -> PlanDocument:
    advice = "save one with `fitserve plan MODEL --json > PLAN.json`"
    try:
        data = Path(file).expanduser().read_bytes()
        saved = msgspec.json.decode(data.decode(encoding_of(data)).lstrip("\ufeff"), type=PlanDocument)
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}; {advice}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise CommandError(f"{file} is not a plan ({error}); {advice}") from error
    settings = saved.settings
    sized = all(0 < count < 2**31 for count in (settings.context, settings.ubatch, settings.parallel))
    if not sized or not set(kv_types(settings.kv_type)) <= KV_BITS.keys():
        raise CommandError(f"{file} has settings that no plan could have; {advice}")
    return saved

"""From the configuration to what the supervisor is given."""

import argparse
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from fitserve.cli.discovery import Discovery
from fitserve.cli.errors import CommandError
from fitserve.cli.locator import Locator, stand_in_folder
from fitserve.cli.logs import set_up_logging
from fitserve.config import Config, ModelConfig, load
from fitserve.fit.plan import NoFitError
from fitserve.fit.sizes import parse_bandwidth, parse_bytes
from fitserve.models.resolve import check_local
from fitserve.planning.session import PlanningSession
from fitserve.planning.spec import AssumedCard, DiskQuota, ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.routing import ReadFolder
from fitserve.worker.process import ENGINE_COMMAND, RefusedError, WorkerFailedError

logger = logging.getLogger("fitserve")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ASSUMED_GPUS = 15  # with the CPU, all the backends that the engine's scheduler takes


def configure(arguments: argparse.Namespace) -> Config:
    config = load(arguments, os.environ)
    set_up_logging(config)
    return config


def policy_of(config: Config, assumed_gpus: tuple[AssumedCard, ...] = ()) -> Policy:
    return Policy(
        limits=config.limits,
        default_model=config.default_model,
        nodes=config.rpc,
        assumed_gpus=assumed_gpus,
        verbose=config.verbose,
        hang_seconds=config.hang_seconds,
        max_queue=config.max_queue,
        comeback=config.comeback,
        comeback_seconds=config.comeback_seconds,
        grow_context=config.grow_context,
        disk_cache=DiskQuota(config.state_dir / "conversations", config.disk_cache) if config.disk_cache else None,
        speeds_folder=config.state_dir / "speeds",
        worker_command=(*ENGINE_COMMAND, f"--engine={config.engine}") if config.engine else ENGINE_COMMAND,
    )


def models_of(config: Config) -> tuple[list[ModelSpec], ReadFolder | None]:
    """Those to start with, and how to find the ones in `models_dir` again."""
    policy = policy_of(config)
    discovery = Discovery(config, policy)
    found = [*discovery.read_folder(), *discovery.installed]
    if not (config.models or found) and (config.models_dir or config.installed_models):
        raise CommandError("found no model to serve; check --models-dir, or see `fitserve list`")

    named = config.models or (() if found else (config.model_config(DEFAULT_MODEL),))
    # One bad file is a mistake to correct now. Among several, the others should still serve.
    for model in named if len(named) == 1 else ():
        check_local(model.model, model.draft)

    specs = [*(Locator(model, policy).spec for model in named), *found]
    names = Counter(name for spec in specs for name in (spec.id, *spec.aliases))
    if clashes := [name for name, count in names.items() if count > 1]:
        raise CommandError(f"two models are called {clashes[0]!r}; give one another `id` in the configuration file")
    if config.default_model and config.default_model not in names:
        raise CommandError(f"--default-model names no model of this server; choose one of {', '.join(names)}")
    return specs, discovery.read_folder if config.models_dir else None


def _assumed_cards(text: str) -> tuple[AssumedCard, ...]:
    try:
        cards = tuple(
            AssumedCard(f"GPU{index}", parse_bytes(size), parse_bandwidth(bandwidth) if at else None)
            for index, (size, at, bandwidth) in enumerate(each.partition("@") for each in text.split(","))
        )
    except ValueError as error:
        raise CommandError(f"--assume-gpu: {error}") from error
    if len(cards) > MOST_ASSUMED_GPUS or not all(card.size for card in cards):
        raise CommandError(f"--assume-gpu takes up to {MOST_ASSUMED_GPUS} sizes above zero")
    return cards


def named_model(config: Config) -> ModelConfig:
    """For a command that takes one."""
    if not config.models:
        raise CommandError("name a model: a GGUF path, org/repo[:QUANT], or a name from `fitserve list`")
    return config.models[0]


@contextmanager
def dry_locator(config: Config, assume_gpu: str | None) -> Iterator[Locator]:
    """For dry runs of the one model that a command names. What is not downloaded, its headers stand in for."""
    policy = policy_of(config, _assumed_cards(assume_gpu) if assume_gpu is not None else ())
    with stand_in_folder() as folder:
        yield Locator(named_model(config), policy, Path(folder))


@asynccontextmanager
async def opened_model(locator: Locator) -> AsyncIterator[PlanningSession]:
    model = PlanningSession(locator.spec, locator.policy)
    try:
        await model.also_without_projector(model.open)
        yield model
    except (CannotServeError, NoFitError, RefusedError, WorkerFailedError) as error:
        raise CommandError(". ".join([str(error), *model.facts.warnings])) from error
    finally:
        await model.close()

"""From the configuration to what the supervisor is given."""

import argparse
import asyncio
import logging
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from fitserve.cli.errors import CommandError
from fitserve.cli.logs import set_up_logging
from fitserve.config import Config, ModelConfig, load
from fitserve.errors import CannotServeError
from fitserve.file_stamps import stamps_of
from fitserve.fit.plan import NoFitError
from fitserve.fit.sizes import parse_bandwidth, parse_bytes
from fitserve.messages import ModelFiles
from fitserve.models import stores
from fitserve.models.errors import ModelError
from fitserve.models.filenames import shards
from fitserve.models.resolve import NO_PROJECTOR, check_local, is_on_hub, model_id, resolve
from fitserve.process.worker import RefusedError, WorkerFailedError
from fitserve.supervisor.model_worker import ModelWorker
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.source import Source
from fitserve.supervisor.spec import AssumedCard, DiskQuota, Located, ModelSpec, Policy

logger = logging.getLogger("fitserve")

T = TypeVar("T")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ASSUMED_GPUS = 15  # with the CPU, all the backends that the engine's scheduler takes


def configure(arguments: argparse.Namespace) -> Config:
    config = load(arguments, os.environ)
    set_up_logging(config)
    return config


def policy_of(config: Config, assumed_gpus: tuple[AssumedCard, ...] = ()) -> Policy:
    return Policy(
        limits=config.limits,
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
    )


def specs_of(config: Config) -> list[ModelSpec]:
    found = [str(path) for path in stores.in_folder(config.models_dir)] if config.models_dir else []
    if config.installed_models:
        found += [each.name for each in stores.installed() if not each.problem]
    if not (config.models or found) and (config.models_dir or config.installed_models):
        raise CommandError("found no model to serve; check --models-dir, or see `fitserve list`")
    named = config.models or (() if found else (config.model_config(DEFAULT_MODEL),))
    # One bad file is a mistake to correct now. Among several, the others should still serve.
    for model in named if len(named) == 1 else ():
        for name in filter(None, (model.model, model.draft)):
            check_local(name)
    specs = [spec_of(model) for model in named]
    taken = Counter(name for spec in specs for name in (spec.id, *spec.aliases))
    if clashes := [name for name, count in taken.items() if count > 1]:
        raise CommandError(f"two models are called {clashes[0]!r}; give one another `id` in the configuration file")
    for name in found:
        spec = spec_of(replace(config.model_config(name), load="demand", id=None, aliases=()))
        if spec.id in taken:
            logger.info("not adding %s: there is already a model called %s", name, spec.id)
        else:
            taken[spec.id] += 1
            specs.append(spec)
    return specs


def spec_of(model: ModelConfig) -> ModelSpec:
    downloads = any(map(is_on_hub, filter(None, (model.model, model.draft))))

    def locate(known: ModelFiles | None) -> Located:
        named = model
        if known and downloads:  # only the start asks the hub
            named = replace(
                model, model=known.model, projector=known.projector or NO_PROJECTOR, draft=known.draft, revision=None
            )
        try:
            main = resolve(named.model, revision=named.revision, projector=named.projector, with_head=model.wants_head)
            draft = resolve(named.draft, projector=NO_PROJECTOR) if named.draft else None
        except ModelError as error:
            raise CannotServeError(str(error)) from error
        head = main.head or (Path(known.head) if known and known.head and downloads else None)
        paths = [*shards(main.path), *filter(None, [main.projector, head]), *(shards(draft.path) if draft else ())]
        files = ModelFiles(
            str(main.path),
            str(main.projector) if main.projector else None,
            str(draft.path) if draft else None,
            stamps_of(map(str, paths)),
            str(head) if head else None,
        )
        extras = [str(main.projector.stat().st_size) if main.projector else "", draft.fingerprint if draft else ""]
        return Located(files, "+".join([main.fingerprint, *extras, *([head.name] if head else [])]))

    return ModelSpec(
        id=model.id or model_id(model.model),
        locate=lambda known: in_background(lambda: locate(known)),
        downloads=downloads,
        wish=model.wish,
        aliases=model.aliases,
        load=model.load,
        idle_unload=model.idle_unload,
        chat_template=model.chat_template,
        sampling=model.sampling,
    )


async def in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but the process can exit in the middle of it, as during a download."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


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


@asynccontextmanager
async def opened_model(config: Config, assume_gpu: str | None) -> AsyncIterator[ModelWorker]:
    """A short-lived worker for dry runs of the one model that a command names."""
    spec, cards = spec_of(config.models[0]), _assumed_cards(assume_gpu) if assume_gpu is not None else ()
    model = ModelWorker(spec, policy_of(config, cards), Source(spec), Neighbours())
    try:
        await model.open()
        yield model
    except (CannotServeError, NoFitError, RefusedError, WorkerFailedError) as error:
        raise CommandError(". ".join([str(error), *model.facts.warnings])) from error
    finally:
        await model.close()

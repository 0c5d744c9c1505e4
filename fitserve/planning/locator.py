"""Find a configured model's files, downloading them if need be, and choose the quantization for `:auto`."""

import asyncio
import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from fitserve.config.options import ModelConfig
from fitserve.fit.sizes import Amount, mib
from fitserve.hardware.host import read_host
from fitserve.models.audio_encoders import sample_rate_of
from fitserve.models.errors import ChoiceNeededError, LargeDownloadError, ModelError
from fitserve.models.hub.choice import remember_choice, remembered_choice
from fitserve.models.hub.fetch import HubUse
from fitserve.models.local.model import LocalModel, adapter_fingerprint
from fitserve.models.names import HubName, draft_kind, model_id, shards
from fitserve.models.resolve import on_hub, quantizations_of, resolve, resolve_draft
from fitserve.planning.document import QuantizationPlan
from fitserve.planning.quantizations import Offer, QuantizationTable, plan_quantizations
from fitserve.planning.spec import Located, ModelSpec, Policy, files_id
from fitserve.protocol.errors import CannotServeError
from fitserve.protocol.file_stamps import stamps_of
from fitserve.protocol.messages import Adapter, ModelFiles, Survey, Surveyed
from fitserve.protocol.tokens import Task
from fitserve.worker.gpus import worker_on_cards
from fitserve.worker.process import RefusedError, WorkerFailedError

T = TypeVar("T")

logger = logging.getLogger("fitserve")

TASK_BY_POOLING: dict[str | None, Task] = {
    "rank": "rerank",
    "mean": "embedding",
    "cls": "embedding",
    "last": "embedding",
}


class Locator:
    """Turns a model's options into its `spec`, and finds its files whenever that is asked for them.

    With the folder `stand_ins`, it downloads only headers, into that folder, and remembers no choice.
    """

    def __init__(
        self, model: ModelConfig, policy: Policy, *, stand_ins: Path | None = None, hub_use: HubUse = "if needed"
    ) -> None:
        self.model = model
        self.chosen_model = model  # with `auto` replaced, if this is where it was chosen
        self.policy = policy
        self.stand_ins = stand_ins
        self.hub = on_hub(model.model)
        self._hub_use = hub_use
        self._quantizations: QuantizationTable | None = None

        id = model.id or model_id(model.model)
        named = replace(model, id=id, aliases=tuple(alias for alias in model.aliases if alias != id))
        downloads = bool(self.hub or (model.draft and on_hub(model.draft)))
        self.spec = ModelSpec(**vars(named), locate=self.locate, downloads=downloads)

    async def locate(self, known: ModelFiles | None = None) -> Located:
        """Find the files. Only the first search may ask the hub; a later one passes the `known` files."""
        try:
            if known or self._hub_use == "never":
                return await in_background(partial(self._resolve, self.chosen_model, "never"))
            return await self._locate_first_time()
        except ModelError as error:
            raise CannotServeError(str(error)) from error

    async def quantizations(self) -> QuantizationTable:
        """Plan each quantization of the repository. The table has no rows if there is only one."""
        if self._quantizations is None:
            with ExitStack() as stack:
                folder = self.stand_ins or Path(stack.enter_context(stand_in_folder()))
                offers = await in_background(partial(self._offers, folder))
                self._quantizations = await plan_quantizations(offers, self.spec, self.policy)
        return self._quantizations

    async def _locate_first_time(self) -> Located:
        hub = self.hub
        if hub and hub.is_auto and self.policy.assumed_gpus:  # what was chosen for this machine does not count
            return await self._choose_and_locate(hub)

        # A repository's name alone says nothing about the size, so a huge download gets a warning first.
        ram = _within(self.policy.limits.max_ram, read_host().total) if hub and not hub.wanted else None
        try:
            return await in_background(partial(self._resolve, self.model, self._hub_use, max_download=ram))
        except ChoiceNeededError:
            if not (hub and hub.is_auto):
                raise
            return await self._choose_and_locate(hub)
        except LargeDownloadError as download:
            await self._warn_if_no_memory_holds(download, ram or 0)
        return await in_background(partial(self._resolve, self.model, self._hub_use))

    async def _choose_and_locate(self, hub: HubName) -> Located:
        table = await self.quantizations()
        taken = table.taken
        for row in table.rows:
            if row.name in table.interrupted:
                raise ModelError(f"cannot choose, since planning {row.name} was cut short; run the command again")
        if table.rows and not taken:
            smallest = table.rows[0]
            raise ModelError(f"no quantization of {hub.repository} can be used; {smallest.name}: {smallest.problem}")

        name = f"{hub.repository}:{taken.file}" if taken else hub.repository
        self.chosen_model = replace(self.model, model=name, revision=self.model.revision or hub.revision)
        resolve_chosen = partial(self._resolve, self.chosen_model, self._hub_use)
        if not taken or self.stand_ins:
            return await in_background(resolve_chosen)

        logger.info("%s:auto is %s from now on: %s", hub.repository, taken.name, table.reason)
        # A first choice holds for a download that is broken off. An earlier one holds until this file is whole.
        if not remembered_choice(hub.repository):
            remember_choice(hub.repository, taken.file)
        located = await in_background(resolve_chosen)
        remember_choice(hub.repository, taken.file)
        return located

    def _offers(self, stand_ins: Path) -> list[Offer]:
        """Fetch the header of each quantization. It blocks."""
        assert self.hub
        model = self.model
        draft = resolve_draft(model.draft, stand_ins=stand_ins, hub_use="if needed") if model.draft else None
        quantizations = quantizations_of(
            self.hub,
            revision=model.revision,
            projector=model.projector,
            with_head=model.wants_head and not isinstance(draft, Path),
            stand_ins=stand_ins,
        )
        offers = []
        for name, file, usual, local in quantizations:
            if isinstance(local, str):
                offers.append(Offer(QuantizationPlan(name=name, file=file, problem=local), usual, None))
            else:
                size = local.size + sum(path.stat().st_size for path in (local.projector, local.head) if path)
                row = QuantizationPlan(name=name, file=file, size=size)
                offers.append(Offer(row, usual, _gather_files(local, draft, model)))
        return offers

    def _resolve(self, model: ModelConfig, hub_use: HubUse, max_download: int | None = None) -> Located:
        """Find or download the model and its draft. It blocks."""
        draft = resolve_draft(model.draft, stand_ins=self.stand_ins, hub_use=hub_use) if model.draft else None
        main = resolve(
            model.model,
            revision=model.revision,
            projector=model.projector,
            with_head=model.wants_head and not isinstance(draft, Path),
            stand_ins=self.stand_ins,
            most_bytes=max_download,
            hub_use=hub_use,
        )
        return _gather_files(main, draft, model)

    async def _warn_if_no_memory_holds(self, download: LargeDownloadError, ram: int) -> None:
        assert self.hub
        memory = ram + await self._usable_vram()
        if download.size > memory and not self.policy.nodes:
            logger.warning(
                "%s is %s, more than the %s of memory here, so it would be read from disk as it runs; "
                "stop with Ctrl-C and see `fitserve plan %s`, or name %s:auto",
                download.file,
                mib(download.size),
                mib(memory),
                self.hub.repository,
                self.hub.repository,
            )

    async def _usable_vram(self) -> int:
        named = self.model.requested.devices
        devices = []
        with suppress(RefusedError, WorkerFailedError):
            async with worker_on_cards(self.policy.start_worker, ()) as (worker, cards):
                surveyed = await worker.call(Survey(), Surveyed)
                devices = cards.complete(surveyed.devices)
        usable = [device for device in devices if not device.unified and (named is None or device.name in named)]
        return sum(_within(self.policy.limits.ceiling_on(device.name), device.total) for device in usable)


def stand_in_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fitserve-headers-", ignore_cleanup_errors=True)


async def in_background(work: Callable[[], T]) -> T:
    """Run blocking work like `asyncio.to_thread`, but let the process exit in the middle of it, as of a download."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _within(limit: Amount | None, total: int) -> int:
    return min(total, limit.of(total)) if limit else total


def _gather_files(main: LocalModel, named_draft: LocalModel | Path | None, config: ModelConfig) -> Located:
    """Gather a model's projector, draft and adapters. `named_draft` is a smaller model, or the path of a head."""
    draft = named_draft if isinstance(named_draft, LocalModel) else None
    head = named_draft if isinstance(named_draft, Path) else main.head
    adapter_fingerprints = [f"{adapter_fingerprint(lora.path, main.path)}x{lora.scale}" for lora in config.lora]

    paths = shards(main.path)
    paths += [path for path in (main.projector, head) if path]
    paths += shards(draft.path) if draft else []
    paths += [lora.path for lora in config.lora]
    files = ModelFiles(
        model=str(main.path),
        projector=str(main.projector) if main.projector else None,
        draft=str(draft.path) if draft else None,
        stamps=stamps_of(map(str, paths)),
        head=str(head) if head else None,
        adapters=tuple(Adapter(str(lora.path), lora.scale) for lora in config.lora),
        head_is_named=isinstance(named_draft, Path),
        ollama_template=main.ollama_template,
    )

    # The ledger and the disk cache are keyed by this text, so its form must not change. They stay valid when an EAGLE3
    # or block draft is put beside the model.
    unkeyed = files.head if head and not files.head_is_named and draft_kind(head) != "mtp" else None
    fingerprint = "+".join(
        [
            main.fingerprint,
            str(main.projector.stat().st_size) if main.projector else "",
            draft.fingerprint if draft else "",
            *([head.name] if head and not unkeyed else []),
            *adapter_fingerprints,
        ]
    )

    without_projector = None
    if main.projector and not config.projector:
        without_projector = _gather_files(replace(main, projector=None), named_draft, config)
    task = TASK_BY_POOLING.get(config.pooling, main.task)
    hears_audio = bool(main.projector and sample_rate_of(main.projector))
    return Located(files, fingerprint, task, files_id(main.path, config.lora), without_projector, unkeyed, hears_audio)

"""From a configured model to its files, with the decisions about a download that take a worker."""

import dataclasses
import hashlib
import logging
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fitserve.cli.background import in_background
from fitserve.cli.quantizations import Comparison, Row, Subject, compare_quantizations
from fitserve.config import ModelConfig
from fitserve.fit.sizes import Amount, mib
from fitserve.hardware.host import read_host
from fitserve.models.errors import ChoiceNeededError, LargeDownloadError, ModelError
from fitserve.models.hub.choice import remember_choice, remembered_choice
from fitserve.models.hub.fetch import HubUse
from fitserve.models.local.model import LocalModel, adapter_fingerprint
from fitserve.models.names import HubName, model_id, shards
from fitserve.models.resolve import on_hub, quantizations_of, resolve, resolve_draft
from fitserve.planning.spec import Located, ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.protocol.file_stamps import stamps_of
from fitserve.protocol.messages import Adapter, ModelFiles, Survey, Surveyed
from fitserve.protocol.tokens import Task
from fitserve.worker.gpus import worker_on_cards
from fitserve.worker.process import RefusedError, WorkerFailedError

logger = logging.getLogger("fitserve")

TASKS: dict[str | None, Task] = {"rank": "rerank", "mean": "embedding", "cls": "embedding", "last": "embedding"}


class Locator:
    """With the folder `stand_ins`, it downloads no weights and remembers nothing."""

    def __init__(
        self, model: ModelConfig, policy: Policy, stand_ins: Path | None = None, hub_use: HubUse = "if needed"
    ) -> None:
        self.model, self.policy, self.stand_ins, self.hub = model, policy, stand_ins, on_hub(model.model)
        self.chosen_model = model  # with `auto` replaced, if this is where it was chosen
        self._hub_use = hub_use
        self._comparison: Comparison | None = None
        self.spec = ModelSpec(
            id=model.id or model_id(model.model),
            locate=self.locate,
            downloads=bool(self.hub or (model.draft and on_hub(model.draft))),
            requested=model.requested,
            aliases=model.aliases,
            load=model.load,
            idle_unload=model.idle_unload,
            chat_template=model.chat_template,
            sampling=model.sampling,
            pooling=model.pooling,
            prefill_assistant=model.prefill_assistant,
            template_kwargs=model.chat_template_kwargs,
        )

    async def locate(self, known: ModelFiles | None = None) -> Located:
        try:
            if known or self._hub_use == "never":  # only the start asks the hub
                return await in_background(partial(self._located, self.chosen_model, "never"))
            return await self._first()
        except ModelError as error:
            raise CannotServeError(str(error)) from error

    async def comparison(self) -> Comparison:
        """Of a repository's quantizations. It has no rows if there is only one."""
        if self._comparison is None:
            with ExitStack() as stack:
                folder = self.stand_ins or Path(stack.enter_context(stand_in_folder()))
                subjects = await in_background(partial(self._subjects, folder))
                self._comparison = await compare_quantizations(subjects, self.spec, self.policy)
        return self._comparison

    async def _first(self) -> Located:
        hub, most = self.hub, None
        if hub and hub.is_auto and self.policy.assumed_gpus:  # what was chosen for this machine does not count
            return await self._choose_and_locate(hub)
        if hub and not hub.wanted:
            most = _within(self.policy.limits.max_ram, read_host().total)
        try:
            return await in_background(partial(self._located, self.model, self._hub_use, most))
        except ChoiceNeededError:
            if not (hub and hub.is_auto):
                raise
            return await self._choose_and_locate(hub)
        except LargeDownloadError as large:
            await self._warn_if_beyond_the_gpus(large, most or 0)
        return await in_background(partial(self._located, self.model, self._hub_use))

    async def _choose_and_locate(self, hub: HubName) -> Located:
        comparison = await self.comparison()
        taken = comparison.taken
        if unplanned := next((row for row in comparison.rows if row.name in comparison.interrupted), None):
            raise ModelError(f"cannot choose, since planning {unplanned.name} was cut short; run the command again")
        if comparison.rows and not taken:
            smallest = comparison.rows[0]
            raise ModelError(f"no quantization of {hub.repository} can be used; {smallest.name}: {smallest.problem}")

        name = f"{hub.repository}:{taken.file}" if taken else hub.repository
        self.chosen_model = replace(self.model, model=name, revision=self.model.revision or hub.revision)
        locate = partial(self._located, self.chosen_model, self._hub_use)
        if not taken or self.stand_ins:
            return await in_background(locate)
        logger.info("%s:auto is %s from now on: %s", hub.repository, taken.name, comparison.reason)
        # A first choice holds for a download that is broken off. An earlier one holds until this file is whole.
        if not remembered_choice(hub.repository):
            remember_choice(hub.repository, taken.file)
        located = await in_background(locate)
        remember_choice(hub.repository, taken.file)
        return located

    def _subjects(self, folder: Path) -> list[Subject]:
        assert self.hub
        model, subjects = self.model, []
        draft = resolve_draft(model.draft, stand_ins=folder, hub_use="if needed") if model.draft else None
        with_head = model.wants_head and not isinstance(draft, Path)
        found = quantizations_of(
            self.hub, revision=model.revision, projector=model.projector, with_head=with_head, stand_ins=folder
        )
        for name, file, usual, local in found:
            if isinstance(local, str):
                subjects.append(Subject(Row(name=name, file=file, problem=local), usual, None))
            else:
                size = local.size + sum(path.stat().st_size for path in (local.projector, local.head) if path)
                subjects.append(Subject(Row(name=name, file=file, size=size), usual, _together(local, draft, model)))
        return subjects

    def _located(self, model: ModelConfig, hub_use: HubUse, most: int | None = None) -> Located:
        draft = resolve_draft(model.draft, stand_ins=self.stand_ins, hub_use=hub_use) if model.draft else None
        main = resolve(
            model.model,
            revision=model.revision,
            projector=model.projector,
            with_head=model.wants_head and not isinstance(draft, Path),
            stand_ins=self.stand_ins,
            most_bytes=most,
            hub_use=hub_use,
        )
        return _together(main, draft, model)

    async def _warn_if_beyond_the_gpus(self, large: LargeDownloadError, host: int) -> None:
        assert self.hub
        named, memory = self.model.requested.devices, host
        with suppress(RefusedError, WorkerFailedError):
            async with worker_on_cards(self.policy.start_worker, ()) as (worker, cards):
                devices = cards.complete((await worker.call(Survey(), Surveyed)).devices)
            own = (each for each in devices if not each.unified and (named is None or each.name in named))
            memory += sum(_within(self.policy.limits.max_vram, each.total) for each in own)
        if large.size > memory and not self.policy.nodes:
            logger.warning(
                "%s is %s, more than the %s of memory here, so it would be read from disk as it runs; "
                "stop with Ctrl-C and see `fitserve plan %s`, or name %s:auto",
                *(large.file, mib(large.size), mib(memory), self.hub.repository, self.hub.repository),
            )


def stand_in_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fitserve-headers-", ignore_cleanup_errors=True)


def _within(limit: Amount | None, total: int) -> int:
    return min(total, limit.of(total)) if limit else total


def _together(main: LocalModel, named_draft: LocalModel | Path | None, config: ModelConfig) -> Located:
    """`named_draft` is a smaller model, or the path of a head."""
    draft = named_draft if isinstance(named_draft, LocalModel) else None
    head = named_draft if isinstance(named_draft, Path) else main.head
    paths = [*shards(main.path), *filter(None, [main.projector, head]), *(shards(draft.path) if draft else ())]
    adapters = [f"{adapter_fingerprint(lora.path, main.path)}x{lora.scale}" for lora in config.lora]
    files = ModelFiles(
        str(main.path),
        str(main.projector) if main.projector else None,
        str(draft.path) if draft else None,
        stamps_of(map(str, [*paths, *(lora.path for lora in config.lora)])),
        str(head) if head else None,
        tuple(Adapter(str(lora.path), lora.scale) for lora in config.lora),
        head_is_named=isinstance(named_draft, Path),
        ollama_template=main.ollama_template,
    )
    extras = [str(main.projector.stat().st_size) if main.projector else "", draft.fingerprint if draft else ""]
    fingerprint = "+".join([main.fingerprint, *extras, *([head.name] if head else []), *adapters])

    weights = [files.stamps[str(path)] for path in shards(main.path)]
    adapted = [(files.stamps[adapter.path], adapter.scale) for adapter in files.adapters]
    files_id = hashlib.sha256(repr((main.fingerprint, weights, adapted)).encode()).hexdigest()[:16]

    without_projector = None
    if main.projector and not config.projector:
        without_projector = _together(dataclasses.replace(main, projector=None), named_draft, config)
    return Located(files, fingerprint, TASKS.get(config.pooling, main.task), files_id, without_projector)

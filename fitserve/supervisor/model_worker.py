"""Keep a worker open on one model, and ask it what there is and what would fit."""

import logging
import os
import time
from collections.abc import Mapping

from msgspec.structs import replace

from fitserve import messages as m
from fitserve.fit.budget import Budget, budget_for
from fitserve.fit.memory import HOST, Device, Hardware, Memory
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.remedies import Lessons
from fitserve.fit.settings import Settings, Wish
from fitserve.hardware.cores import usable_cores
from fitserve.hardware.devices import cross_check, missing_backend_advice
from fitserve.hardware.host import anonymous_bytes, read_host
from fitserve.nodes.client import NodeError, NodeInfo, ask_node
from fitserve.process.worker import RefusedError, Worker
from fitserve.supervisor.errors import CannotServeError
from fitserve.supervisor.site import Located, ModelSpec, Site

logger = logging.getLogger("fitserve")


class ModelWorker:
    def __init__(self, spec: ModelSpec, site: Site) -> None:
        self.spec, self._site = spec, site
        self.worker: Worker | None = None
        self.located: Located | None = None
        self.engine = ""
        self.hardware: Hardware | None = None  # as last seen
        self.surveyed = 0.0
        self.ours_when_surveyed: dict[str, int] = {}
        self._info: m.ModelInfo | None = None
        self._engine_source = ""
        self._idle_bytes = 0  # of the worker with nothing loaded
        self._connected: set[str] = set()
        self._warnings: set[str] = set()

    @property
    def embeds(self) -> bool:
        return self._info is not None and self._info.shape.embedding

    @property
    def info(self) -> m.ModelInfo:
        if self._info is None:
            raise CannotServeError(f"{self.spec.id} has not been opened")
        return self._info

    @property
    def awaits_download(self) -> bool:
        return self.spec.downloads and self.located is None

    async def locate(self) -> Located:
        self.located = self.located or await self.spec.locate()
        return self.located

    async def open(self) -> Worker:
        if self.worker and self.worker.alive:
            return self.worker
        policy, self._connected = self._site.policy, set()
        worker = self.worker = await Worker.start(verbose=policy.verbose, hang_seconds=policy.hang_seconds)
        try:
            files = (await self.locate()).files
            survey = await worker.call(m.Survey(), m.Surveyed)
            opened = await worker.call(m.Open(files, self.spec.wish.threads or usable_cores()), m.Opened)
        except BaseException as error:
            await self.close()
            if isinstance(error, RefusedError):
                raise CannotServeError(str(error)) from error
            raise
        self.engine, self._engine_source = survey.engine, survey.engine_source
        self._idle_bytes = anonymous_bytes(worker.pid)
        self._info = replace(opened.info, sampling=opened.info.sampling | self.spec.sampling)
        if self.spec.chat_template:
            self._info = replace(self._info, chat_template=self.spec.chat_template, tool_template=None)
        if policy.nodes and "RPC" not in survey.backends:
            raise CannotServeError(m.NO_RPC)
        self._warn_once(missing_backend_advice(survey.backends, survey.devices))
        if not opened.can_estimate:
            self._warn_once("this engine's dry runs cannot be read, so estimates are rough and real loads decide")
        return worker

    async def close(self) -> None:
        worker, self.worker = self.worker, None
        if worker:
            await worker.stop()

    async def survey(self, *, trial: bool = False) -> Hardware:
        worker, nodes = await self.open(), await self._usable_nodes()
        call = m.Survey(trial, tuple(nodes), self._site.policy.assumed_gpus)
        try:
            devices = (await worker.call(call, m.Surveyed)).devices
        except RefusedError as error:
            raise CannotServeError(str(error)) from error
        self._connected |= nodes.keys()
        others = self._site.claimed_by_others(self.spec.id).held
        self.ours_when_surveyed = {device.name: device.held + others.get(device.name, 0) for device in devices}
        held = max(0, anonymous_bytes(worker.pid) - self._idle_bytes)
        host = read_host(own=anonymous_bytes(os.getpid()) + self._idle_bytes + others.get(HOST, 0), held=held)
        self.hardware = Hardware(cross_check([_within_offer(device, nodes) for device in devices]), host)
        self.surveyed = time.monotonic()
        return self.hardware

    def budget(self, hardware: Hardware, lessons: Lessons) -> Budget:
        claimed = self._site.claimed_by_others(self.spec.id)
        return budget_for(hardware, self._site.policy.limits, lessons.corrections, claimed.held, claimed.promised)

    async def plan(self, wish: Wish, budget: Budget, lessons: Lessons) -> Plan:
        if wish.devices:  # a named node that is gone is no typing error
            present = {device.name for device in budget.devices}
            kept = (
                name
                for name in wish.devices
                if name in present or name.rpartition("/")[0] not in self._site.policy.nodes
            )
            wish = replace(wish, devices=tuple(kept))
        try:
            return (await (await self.open()).call(m.MakePlan(wish, budget, lessons.ceilings), m.Planned)).plan
        except RefusedError as error:
            raise NoFitError(str(error)) from error

    async def dry_run(self, settings: Settings) -> Memory:
        """Raises `RefusedError` for settings that the engine will not take."""
        return (await (await self.open()).call(m.DryRun(settings), m.Measured)).memory

    async def _usable_nodes(self) -> dict[str, NodeInfo]:
        usable = {}
        for endpoint in self._site.policy.nodes:
            try:
                usable[endpoint] = await ask_node(endpoint, self._engine_source, ours=endpoint in self._connected)
            except NodeError as error:
                self._warn_once(f"not using the node {endpoint}: {error}")
        return usable

    def _warn_once(self, warning: str | None) -> None:
        if warning and warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s", warning)


def _within_offer(device: Device, nodes: Mapping[str, NodeInfo]) -> Device:
    if not device.endpoint:
        return device
    offer = nodes[device.endpoint].devices[int(device.name.rpartition("/")[2])]
    total = device.total if offer.limit is None else min(device.total, offer.limit)
    free = device.free if offer.free is None else offer.free
    return replace(device, total=total, free=max(0, min(free, total - device.held)))

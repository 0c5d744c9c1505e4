"""A node: llama.cpp's RPC server in a worker on loopback, behind a relay that also says what the node is.

The engine's own server tells only its protocol version, and cannot answer at all while it has a client.
"""

import asyncio
import logging
import math
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec

from fitserve.fit.budget import Limits
from fitserve.fit.memory import HOST, Device
from fitserve.fit.plan import no_room
from fitserve.fit.settings import RequestedSettings
from fitserve.hardware.host import read_host, usable_cores
from fitserve.hardware.unused_gpus import unused_gpu_advice
from fitserve.nodes.client import GREETING, NodeInfo, OfferedDevice
from fitserve.protocol import messages as m
from fitserve.worker.gpus import Cards
from fitserve.worker.process import RefusedError, Worker, WorkerFailedError
from fitserve.worker.visible_gpus import CardView

logger = logging.getLogger("fitserve")

RELAY_BYTES = 2**20
FIRST_BYTE_SECONDS = 10
ENGINE_START_SECONDS = 30


class NodeServer:
    """Offers this machine's devices to one fitserve at a time."""

    def __init__(self, requested: RequestedSettings, limits: Limits, *, verbose: bool, command: Sequence[str]) -> None:
        self._requested = requested
        self._limits = limits
        self._start = partial(Worker.start, verbose=verbose, hang_seconds=math.inf, command=command)
        self._cards = Cards(self._start, requested.devices, limits=lambda: limits)
        self._worker: Worker | None = None
        self._offered: dict[str, int] = {}  # the total bytes of each device
        self._engine_port = 0
        self._clients = 0

    async def serve(self, listener: socket.socket, address: str) -> None:
        """Serve until cancelled, and restart the engine whenever it aborts."""
        worker = await self._start_worker()
        relay = await asyncio.start_server(self._accept, sock=listener.dup(), limit=RELAY_BYTES)
        logger.info("offering %s at %s", ", ".join(self._offered), address)
        try:
            while True:
                await self._run_engine(worker)
                worker = await self._start_worker()
        finally:
            relay.close()

    async def stop(self) -> None:
        if self._worker:
            await self._worker.stop()

    async def _run_engine(self, worker: Worker) -> None:
        """Run llama.cpp's RPC server on a free loopback port, until it fails."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._engine_port = probe.getsockname()[1]
        threads = self._requested.threads or usable_cores()
        try:
            await worker.call(m.OfferDevices(f"127.0.0.1:{self._engine_port}", tuple(self._offered), threads), m.Done)
        except WorkerFailedError as error:
            logger.warning("the engine failed (%s): %s; restarting it", error.failure.cause, error)

    async def _start_worker(self) -> Worker:
        await self.stop()
        worker = await self._cards.open(self._replace_worker)
        if "RPC" not in self._cards.engine.backends:
            raise RefusedError(m.NO_RPC)
        survey = await worker.call(m.Survey(), m.Surveyed)
        self._offered = self._choose_devices(self._cards.complete(survey.devices))
        return worker

    def _choose_devices(self, gpus: Sequence[Device]) -> dict[str, int]:
        """The named devices or else all GPUs, less the cards that are full. Without any, the CPU."""
        totals = {gpu.name: gpu.total for gpu in gpus} | {HOST: read_host().total}
        names = self._requested.devices
        if problem := self._limits.misnamed([gpu.name for gpu in gpus]):
            raise RefusedError(problem)
        if names is None:
            names = [gpu.name for gpu in gpus if not self._limits.bars(gpu)]
        for name in names:
            if name not in totals:
                raise RefusedError(f"there is no device {name!r}; --devices takes: {', '.join(totals)}")

        full = {gpu.name: gpu for gpu in gpus if gpu.name in names and gpu.untouched}
        for gpu in full.values():
            logger.warning("%s", no_room(gpu))
        for advice in unused_gpu_advice(self._cards.engine.backends, self._cards.engine.failed, gpus):
            logger.warning("%s", advice)
        offered = {name: totals[name] for name in names or [HOST] if name not in full}
        if not offered:
            raise RefusedError("no card has room to offer; free some memory, or offer the CPU with --devices none")
        return offered

    async def _replace_worker(self, view: CardView) -> Worker:
        await self.stop()
        self._worker = await self._start(view)
        return self._worker

    def _info(self) -> NodeInfo:
        devices = []
        for name, total in self._offered.items():
            limit = self._limits.ceiling_on(name)
            free = read_host().free if name == HOST else None
            devices.append(OfferedDevice(free=free, limit=limit.of(total) if limit else total))
        return NodeInfo(self._cards.engine.engine_source, busy=self._clients > 0, devices=devices)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer a greeting ourselves, and pass anything else on to the engine."""
        try:
            first = await asyncio.wait_for(reader.read(RELAY_BYTES), FIRST_BYTE_SECONDS)
            if first.startswith(GREETING[:1]):
                writer.write(msgspec.json.encode(self._info()) + b"\n")
            elif first:
                await self._relay(first, reader, writer)
        except (OSError, asyncio.CancelledError):
            pass  # the client sees its connection close
        finally:
            writer.close()

    async def _relay(self, first: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A client that vanishes without closing would hold the node for ever.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._clients += 1
        try:
            engine_reader, engine_writer = await self._connect_to_engine()
            engine_writer.write(first)
            await asyncio.gather(_copy(reader, engine_writer), _copy(engine_reader, writer))
        finally:
            self._clients -= 1

    async def _connect_to_engine(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async with asyncio.timeout(ENGINE_START_SECONDS):
            while True:
                with suppress(ConnectionRefusedError):  # it gives no sign of when it listens
                    return await asyncio.open_connection("127.0.0.1", self._engine_port, limit=RELAY_BYTES)
                await asyncio.sleep(0.05)


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await source.read(RELAY_BYTES)) and not target.is_closing():
            target.write(data)
            await target.drain()
    target.close()

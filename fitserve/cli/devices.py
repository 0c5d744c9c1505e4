"""`fitserve devices`: what the engine and NVML see, and the host's limit."""

import argparse
import asyncio
import logging

from fitserve.cli.errors import CommandError
from fitserve.cli.tables import print_json, table
from fitserve.cli.wiring import configure, policy_of
from fitserve.config import Config
from fitserve.fit.memory import Device
from fitserve.fit.plan import no_room
from fitserve.fit.sizes import mib
from fitserve.hardware.devices import read_gpus
from fitserve.hardware.host import read_host, usable_cores
from fitserve.hardware.unused_gpus import unused_gpu_advice
from fitserve.nodes.client import NodeError, ask_node
from fitserve.protocol.messages import Started, Survey, Surveyed
from fitserve.worker.gpus import worker_on_cards
from fitserve.worker.process import RefusedError, WorkerFailedError


def run(arguments: argparse.Namespace) -> int:
    engine, devices = asyncio.run(_survey(configure(arguments)))
    host, gpus, cores = read_host(), read_gpus(), usable_cores()
    advice = "\n".join(unused_gpu_advice(engine.backends, engine.failed, devices)) or None
    if arguments.json:
        seen = {"engine": engine.engine, "backends": engine.backends, "devices": devices}
        print_json(seen | {"nvml": gpus, "host": host, "cores": cores, "advice": advice})
        return 0
    rows = [["seen by", "device", "total", "free", ""]]
    for each in devices:
        notes = [each.description, each.pci_id, "shares the host's memory" if each.unified else None]
        if each.untouched or each.driver:
            notes.append(no_room(each) if each.untouched else f"each process pays {mib(each.driver)}")
        rows.append(["engine", each.name, mib(each.total), mib(each.free), ", ".join(filter(None, notes))])
    for gpu in gpus:
        sizes = ("" if size is None else mib(size) for size in (gpu.total, gpu.free))
        rows.append(["NVML", gpu.name, *sizes, gpu.pci_id or ""])
    limit = "limited by its container" if host.limited else "no container limit"
    rows.append(["system", "CPU", mib(host.total), mib(host.free), f"{cores} usable cores, {limit}"])
    print(f"engine {engine.engine} with {', '.join(engine.backends)}\n\n{table(rows)}")
    if advice or not gpus:
        print(f"\n{advice or 'NVML is absent or sees no GPU.'}")
    return 0


async def _survey(config: Config) -> tuple[Started, list[Device]]:
    try:
        async with worker_on_cards(policy_of(config).start_worker) as (worker, cards):
            nodes = []
            for endpoint in config.rpc:
                try:
                    await ask_node(endpoint, cards.engine.engine_source, ours=False)
                    nodes.append(endpoint)
                except NodeError as error:
                    logging.getLogger("fitserve").warning("cannot use the node %s: %s", endpoint, error)
            return cards.engine, cards.complete((await worker.call(Survey(nodes=tuple(nodes)), Surveyed)).devices)
    except (RefusedError, WorkerFailedError) as error:
        raise CommandError(str(error)) from error

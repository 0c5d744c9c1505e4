"""`fitserve devices`: what the engine and NVML see, and the host's limit."""

import argparse
import asyncio
import logging

from fitserve.cli.errors import CommandError
from fitserve.cli.tables import print_json, table
from fitserve.cli.wiring import configure
from fitserve.config import Config
from fitserve.fit.sizes import mib
from fitserve.hardware.cores import usable_cores
from fitserve.hardware.devices import missing_backend_advice
from fitserve.hardware.host import read_host
from fitserve.hardware.nvml import read_gpus
from fitserve.messages import Survey, Surveyed
from fitserve.nodes.client import NodeError, ask_node
from fitserve.process.worker import RefusedError, Worker, WorkerFailedError


def run(arguments: argparse.Namespace) -> int:
    survey = asyncio.run(_survey(configure(arguments)))
    host, gpus, cores = read_host(), read_gpus(), usable_cores()
    advice = missing_backend_advice(survey.backends, survey.devices)
    if arguments.json:
        engine = {"engine": survey.engine, "backends": survey.backends, "devices": survey.devices}
        print_json(engine | {"nvml": gpus, "host": host, "cores": cores, "advice": advice})
        return 0
    rows = [["seen by", "device", "total", "free", ""]]
    for each in survey.devices:
        notes = [each.description, each.pci_id, "shares the host's memory" if each.unified else None]
        rows.append(["engine", each.name, mib(each.total), mib(each.free), ", ".join(filter(None, notes))])
    for gpu in gpus:
        sizes = ("" if size is None else mib(size) for size in (gpu.total, gpu.free))
        rows.append(["NVML", gpu.name, *sizes, gpu.pci_id or ""])
    limit = "limited by its container" if host.limited else "no container limit"
    rows.append(["system", "CPU", mib(host.total), mib(host.free), f"{cores} usable cores, {limit}"])
    print(f"engine {survey.engine} with {', '.join(survey.backends)}\n\n{table(rows)}")
    if advice or not gpus:
        print(f"\n{advice or 'NVML is absent or sees no GPU.'}")
    return 0


async def _survey(config: Config) -> Surveyed:
    worker = await Worker.start(verbose=config.verbose, hang_seconds=config.hang_seconds)
    try:
        local, nodes = await worker.call(Survey(), Surveyed), []
        for endpoint in config.rpc:
            try:
                await ask_node(endpoint, local.engine_source, ours=False)
                nodes.append(endpoint)
            except NodeError as error:
                logging.getLogger("fitserve").warning("cannot use the node %s: %s", endpoint, error)
        return await worker.call(Survey(nodes=tuple(nodes)), Surveyed)
    except (RefusedError, WorkerFailedError) as error:
        raise CommandError(str(error)) from error
    finally:
        await worker.stop()

"""`fitserve node`: offer this machine's devices to a server elsewhere."""

import argparse
import asyncio
import logging
import socket

from fitserve.cli.errors import CommandError
from fitserve.cli.listening import address_of, first_of, is_loopback, listen, on_stop_signal, run_loop
from fitserve.cli.wiring import configure, policy_of
from fitserve.config import Config
from fitserve.nodes.server import NodeServer
from fitserve.worker.process import RefusedError, WorkerFailedError

logger = logging.getLogger("fitserve")


def run(arguments: argparse.Namespace) -> int:
    config = configure(arguments)
    with listen(arguments.host, arguments.port) as listener:
        if not is_loopback(listener):
            logger.warning(
                "RPC has no authentication or encryption: anyone who can reach %s can use this machine's memory "
                "and may be able to run code on it; keep it on a network that you trust",
                address_of(listener),
            )
        return run_loop(_offer(config, listener))


async def _offer(config: Config, listener: socket.socket) -> int:
    stopping = asyncio.Event()
    on_stop_signal(stopping.set)
    node = NodeServer(
        config.model_defaults.requested, config.limits, verbose=config.verbose, command=policy_of(config).worker_command
    )
    try:
        await first_of(node.serve(listener, address_of(listener)), stopping.wait())
    except (RefusedError, WorkerFailedError) as error:
        raise CommandError(str(error)) from error
    finally:
        await node.stop()
    return 0

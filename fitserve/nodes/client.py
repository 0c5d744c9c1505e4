"""Ask a node what it is before the engine may connect to it."""

import asyncio
from contextlib import suppress

import msgspec
from msgspec import Struct

GREETING = b"fitserve?\n"  # no RPC command starts with this byte
ANSWER_SECONDS = 3
RELEASE_SECONDS = 2.0


class OfferedDevice(Struct):
    free: int | None = None  # from the OS, for a node's CPU: the engine calls all RAM free
    limit: int | None = None


class NodeInfo(Struct):
    engine_source: str
    busy: bool
    devices: list[OfferedDevice]


class NodeError(Exception):
    pass


async def ask_node(endpoint: str, engine_source: str, *, ours: bool) -> NodeInfo:
    """Raises `NodeError` unless the node is safe to use. `ours` says that we may be the client keeping it busy."""
    deadline = asyncio.get_running_loop().time() + RELEASE_SECONDS
    while (node := await _greet(endpoint)).busy and not ours:
        if asyncio.get_running_loop().time() > deadline:
            raise NodeError("it is serving another model, and takes one at a time")
        await asyncio.sleep(0.1)  # a worker that has just died may not have been noticed there yet
    if any(there != here for there, here in zip(node.engine_source.split("-"), engine_source.split("-"), strict=False)):
        raise NodeError(
            f"its engine is {node.engine_source[:80]} and ours is {engine_source}, and mixed builds can compute "
            "garbage without any error; install the same version on both"
        )
    return node


async def _greet(endpoint: str) -> NodeInfo:
    host, _, port = endpoint.rpartition(":")
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            try:
                writer.write(GREETING)
                return msgspec.json.decode(await reader.readline(), type=NodeInfo)
            finally:
                writer.close()
                with suppress(OSError):
                    await writer.wait_closed()
    except (msgspec.DecodeError, ValueError, ConnectionResetError) as error:
        raise NodeError("it is not a `fitserve node`, so its engine build cannot be checked") from error
    except OSError as error:
        raise NodeError("it does not answer; start `fitserve node` there") from error

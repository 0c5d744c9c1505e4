"""Ask a node what it is before the engine may connect to it."""

import asyncio
from contextlib import suppress

import msgspec
from msgspec import Struct

GREETING = b"fitserve?\n"  # no RPC command starts with this byte
ANSWER_SECONDS = 3
RELEASE_SECONDS = 2.0  # for a node to notice that its last client has died


class OfferedDevice(Struct):
    free: int | None = None  # only for a node's CPU, where the engine would call all RAM free
    limit: int | None = None  # the most that the node offers


class NodeInfo(Struct):
    """A node's answer to the greeting."""

    engine_source: str
    busy: bool
    devices: list[OfferedDevice]


class NodeError(Exception):
    """A node cannot be used. The message says why."""


async def ask_node(endpoint: str, engine_source: str, *, ours: bool) -> NodeInfo:
    """Greet a node, and raise `NodeError` unless it is safe to use.

    `ours` says that we may be the client that keeps it busy.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + RELEASE_SECONDS
    node = await _greet(endpoint)
    while node.busy and not ours:
        if loop.time() > deadline:
            raise NodeError("it is serving another model, and takes one at a time")
        await asyncio.sleep(0.1)
        node = await _greet(endpoint)
    if not _is_same_engine(node.engine_source, engine_source):
        raise NodeError(
            f"its engine is {node.engine_source[:80]} and ours is {engine_source}, and mixed builds can compute "
            "garbage without any error; install the same version on both"
        )
    return node


def _is_same_engine(theirs: str, ours: str) -> bool:
    """Compare the parts that both have, since some builds know only their version and not their commit."""
    parts = zip(theirs.split("-"), ours.split("-"), strict=False)
    return all(their_part == our_part for their_part, our_part in parts)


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

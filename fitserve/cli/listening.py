"""Open a port, and wait for the signals that close it."""

import asyncio
import errno
import ipaddress
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import click

from fitserve.worker.os_setup import STOP_SIGNALS


def listen(host: str, port: int) -> socket.socket:
    name = host.strip("[]")
    try:
        if not 0 <= port < 65536:
            raise OverflowError("the port must be from 0 to 65535")
        family, *_, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        ipv4_too = name == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=ipv4_too)
    except (OSError, OverflowError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"port {port} on {host} is in use; stop what holds it, or choose another --port"
        else:
            reason = getattr(error, "strerror", None) or error
            message = f"cannot listen on {host}:{port}: {reason}; check --host and --port"
        raise click.ClickException(message) from error


def is_loopback(listener: socket.socket) -> bool:
    address, _, _zone = listener.getsockname()[0].partition("%")
    return ipaddress.ip_address(address).is_loopback


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def on_stop_signal(callback: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not under_nohup:
            loop.add_signal_handler(number, callback)


async def first_of(*waits: Coroutine[Any, Any, object]) -> None:
    """Wait until one of these ends, and cancel the others."""
    tasks = [asyncio.create_task(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()

"""Start stub workers as forks of a process that has done its imports, which takes milliseconds."""

import asyncio
import multiprocessing
import os
import socket
from functools import partial
from multiprocessing.connection import Connection

from tests.supervisor.stub_worker import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.supervisor.stub_worker", "fitserve.worker.intake.calls"])


class ForkedProcess:
    """As much of `asyncio.subprocess.Process` as a `Worker` uses."""

    def __init__(self, process, stdin, stdout, stderr):
        self.pid, self.returncode = process.pid, None
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        self._process, self._ended = process, asyncio.Event()
        asyncio.get_running_loop().add_reader(process.sentinel, self._reap)

    async def wait(self):
        await self._ended.wait()
        return self.returncode

    def _reap(self):
        asyncio.get_running_loop().remove_reader(self._process.sentinel)
        self.returncode = self._process.exitcode
        self._process.close()
        self._ended.set()


class ClosesAtEof(asyncio.StreamReaderProtocol):
    def eof_received(self):
        super().eof_received()
        return False


async def fork_stub(folder, *_flags, pass_fds, **_options):
    """In place of `asyncio.create_subprocess_exec`. The command is the stubs' folder."""
    loop = asyncio.get_running_loop()
    inherited = {fd: Connection(os.dup(fd)) for fd in pass_fds}  # in which any descriptor can travel
    readers, transports = [asyncio.StreamReader() for _ in range(3)], []
    for descriptor, reader in enumerate(readers):
        ours, inherited[descriptor] = socket.socketpair()
        transport, _ = await loop.create_unix_connection(partial(ClosesAtEof, reader), sock=ours)
        transports.append(transport)
    process = CONTEXT.Process(target=main, args=(folder, inherited), daemon=True)
    process.start()
    for end in inherited.values():
        end.close()
    return ForkedProcess(process, transports[0], readers[1], readers[2])

"""The real supervisor in the test's own event loop, over stub workers."""

import asyncio
import contextlib
import functools
import itertools
import os
from array import array

import psutil
import uvloop

from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import parse_amount
from fitserve.planning.spec import Located, ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.protocol.file_stamps import stamps_of
from fitserve.protocol.messages import ModelFiles
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Prompt
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.ledger import Ledger
from tests.rig.files import replace
from tests.supervisor.stub_worker import TOKENS

CARD_MIB = 12000  # holds the made-up model once, with 56,064 tokens of context
DEADLINE_SECONDS = 30


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        uvloop.run(asyncio.wait_for(test(*arguments, **named), 4 * DEADLINE_SECONDS))

    return run


async def until(holds):
    async with asyncio.timeout(DEADLINE_SECONDS):
        while not (value := holds()):
            await asyncio.sleep(0.002)
    return value


def expected(prompt, tokens, stride=1):
    return [(prompt[-1] + stride * step) % TOKENS for step in range(1, tokens + 1)]


async def read_all(answer):
    ids = []
    while tokens := await answer.read():
        ids += [token.id for token in tokens]
    return ids


def stubs(folder):
    """Every living process of the stubs that share this folder, their forks included."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if process.cwd() == str(folder) else []
    return found


class Stage:
    """`models` gives each model's name with its spec's fields and its requested settings. The rest is policy."""

    def __init__(self, folder, models=None, **policy):
        self.folder, self._numbers = folder, itertools.count()
        self.set("card", CARD_MIB)
        specs = [self._spec(name, **fields) for name, fields in (models or {"a": {}}).items()]
        self.fleet = Fleet(specs, Policy(worker_command=(str(folder),), **policy), Ledger(folder / "state"))
        self.arbiter = self.fleet._arbiter

    async def __aenter__(self):
        self.fleet.start()
        return self

    async def __aexit__(self, *_):
        self.open_gate()
        await self.fleet.stop()
        await until(lambda: not stubs(self.folder))

    def _spec(self, name, load="auto", idle_unload=None, downloads=False, **requested):
        path = self.folder / name
        if not path.exists():
            path.write_text("1")

        async def locate(_):
            if not path.exists():
                raise CannotServeError(f"{path} does not exist")
            return Located(ModelFiles(str(path), stamps=stamps_of([str(path)])), name + path.read_text())

        return ModelSpec(
            id=name,
            locate=locate,
            requested=RequestedSettings(**{"prompt_cache": 0} | requested),
            load=load,
            idle_unload=idle_unload,
            downloads=downloads,
        )

    def set(self, knob, mib):
        replace(self.folder / knob, mib)

    def arm(self, moment, *faults, model="a"):
        """Returns the file of the last fault, which is gone once the stub has come to it."""
        for fault in faults:
            (self.folder / "gate").touch() if fault in ("wait", "orphan") else None
            (path := self.folder / f"{next(self._numbers):06}.{model}.{moment}.{fault}").touch()
        return path

    def disarm(self):
        for path in self.folder.glob("0*"):
            path.unlink(missing_ok=True)

    def open_gate(self):
        (self.folder / "gate").unlink(missing_ok=True)

    def held_mib(self):
        accounts = (path for path in self.folder.glob("held.*") if psutil.pid_exists(int(path.suffix[1:])))
        return sum(int(path.read_text() or 0) for path in accounts) / 2**20

    async def limit(self, **texts):
        await self.fleet.change_limits({name: text and parse_amount(text) for name, text in texts.items()})

    def life(self, model="a"):
        return self.fleet._models[model]

    def status(self, model="a"):
        return next(each for each in self.fleet.status() if each.id == model)

    def states(self):
        return {each.id: each.state for each in self.fleet.status()}

    def signal(self, number, model="a"):
        with contextlib.suppress(ProcessLookupError):
            if pid := self.life(model).snapshot.worker.pid:
                os.kill(pid, number)

    async def ready(self):
        await self.fleet.started.wait()
        return self.status(next(iter(self.states()))).effective

    async def reaches(self, state, model="a"):
        await self.arbiter.until(lambda: self.life(model).snapshot.state is state)

    @contextlib.asynccontextmanager
    async def answer(self, prompt=(1,), tokens=5, model="a", **sampling):
        async with self.fleet.lease(model) as leased:
            (answer,) = await leased.start("id", [(Prompt(array("i", prompt)), Sampling(**sampling))], tokens)
            with contextlib.closing(answer):
                yield answer

    async def ask(self, prompt=(1,), tokens=5, model="a"):
        """Raises unless the answer is whole and right."""
        async with self.answer(prompt, tokens, model) as answer:
            assert await read_all(answer) == expected(prompt, tokens, int((self.folder / model).read_text()))

    def ask_meanwhile(self, *arguments, **named):
        return asyncio.create_task(self.ask(*arguments, **named))

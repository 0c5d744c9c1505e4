"""Which models a server offers, and which of them a request's name means. Those from a folder come and go."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.tokens import Task
from fitserve.supervisor.arbiter import Arbiter
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.model.lifecycle import Lifecycle
from fitserve.supervisor.model.moves import Unload
from fitserve.supervisor.record.log import ModelLog
from fitserve.supervisor.states import LOADED
from fitserve.worker.intake.pool import Lanes

ANY = "any"
ReadFolder = Callable[[], Sequence[ModelSpec]]  # it blocks


class Router:
    def __init__(
        self,
        specs: Sequence[ModelSpec],
        read_folder: ReadFolder | None,
        policy: Policy,
        arbiter: Arbiter,
        ledger: Ledger,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._read_folder = read_folder
        self._policy = policy
        self._arbiter = arbiter
        self._ledger = ledger
        self._spawn = spawn
        self._lanes = Lanes(lambda: arbiter.traffic_bounds)
        self._folder_lock = asyncio.Lock()
        self._folder_readings = 0

        self.known: dict[str, Lifecycle] = {}  # also those whose files are gone, since they may come back
        self.offered = {spec.id: self._add(spec) for spec in specs}
        self.aliases = {alias: spec.id for spec in specs for alias in spec.aliases}
        started_on_one = len(specs) == 1 and not specs[0].discovered and not read_folder
        self._the_only = self.offered[specs[0].id] if started_on_one else None  # it answers to every name

    @property
    def shown(self) -> list[Lifecycle]:
        """The offered models, and those that are gone for as long as they hold memory."""
        return [model for name, model in self.known.items() if name in self.offered or model.snapshot.state in LOADED]

    async def named(self, name: str, called: str = "model") -> Lifecycle:
        """The model with this id or alias. Raises `UnknownModelError`."""
        model = self._find(name)
        if not model or (model.spec.found_at and not model.admits):
            await self.read_folder()
            model = self._find(name)
        if not model:
            raise UnknownModelError(name, [*self.offered, *self.aliases], called)
        return model

    async def for_request(self, name: str | None, task: Task) -> Lifecycle:
        """The named model, or for `any` the first that can do the task. Raises `UnknownModelError`."""
        if self._the_only:
            return self._the_only
        if name and (name.lower() != ANY or self._find(name)):
            return await self.named(name)

        await self.read_folder()
        default = None
        if self._policy.default_model:
            default = await self.named(self._policy.default_model, "--default-model")
        candidates = [default, *self.offered.values()] if default else list(self.offered.values())
        if not candidates:
            raise UnknownModelError(ANY, [])
        for model in candidates:
            if model.source.awaits_download:  # the answer must not depend on which download ends first
                await self._arbiter.until(lambda: self._arbiter.started)
            located = await model.source.peek()
            if located and located.can_do(task):
                return model
            if not located and model is default:  # its load says what is wrong with it
                return model
        return candidates[0]  # the route says why it cannot do the task

    async def read_folder(self) -> None:
        if not self._read_folder:
            return
        readings_before = self._folder_readings
        async with self._folder_lock:
            if self._folder_readings == readings_before:  # a reading that began since serves all who waited for it
                self._folder_readings += 1
                found = await asyncio.to_thread(self._read_folder)
                self._offer({spec.id: spec for spec in found})

    def _offer(self, found: dict[str, ModelSpec]) -> None:
        gone = [name for name, model in self.offered.items() if model.spec.found_at and name not in found]
        for name in gone:
            ModelLog(name).withdrawn()
            self._spawn(self.offered.pop(name).ask(Unload("unloaded, since its file is gone")))
        for name, spec in found.items():
            if name not in self.known:
                self._spawn(self._add(spec).run())
            if name not in self.offered:
                ModelLog(name).offered()
                self.offered[name] = self.known[name]
            self.known[name].source.follow(spec)

    def _find(self, name: str) -> Lifecycle | None:
        return self.offered.get(self.aliases.get(name, name))

    def _add(self, spec: ModelSpec) -> Lifecycle:
        model = self.known[spec.id] = Lifecycle(spec, self._policy, self._arbiter, self._ledger, self._lanes)
        return model

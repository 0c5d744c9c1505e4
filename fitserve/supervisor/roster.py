"""Which models a server offers, under which names. Those from a folder come and go with their files."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fitserve.planning.source import Source
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.tokens import Task
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.lifecycle import Lifecycle
from fitserve.supervisor.log_lines import LogLines
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.states import LOADED, Evict
from fitserve.worker.intake.pool import Lanes

ANY = "any"
ReadFolder = Callable[[], Sequence[ModelSpec]]  # it blocks


class Roster:
    def __init__(
        self,
        specs: Sequence[ModelSpec],
        read_folder: ReadFolder | None,
        policy: Policy,
        neighbours: Neighbours,
        ledger: Ledger,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._read_folder, self._policy, self._neighbours, self._ledger = read_folder, policy, neighbours, ledger
        self._spawn, self._lanes, self._reading = spawn, Lanes(lambda: neighbours.traffic_bounds), asyncio.Lock()
        self._readings = 0
        self.known: dict[str, Lifecycle] = {}  # those that are gone too, since they may come back
        self.offered = {spec.id: self._add(spec) for spec in specs}
        self.aliases = {alias: spec.id for spec in specs for alias in spec.aliases}
        started_on_one = len(specs) == 1 and not specs[0].discovered and not read_folder
        self._the_only = self.offered[specs[0].id] if started_on_one else None  # it answers to every name

    @property
    def shown(self) -> list[Lifecycle]:
        """With those that are gone, for as long as they hold memory."""
        return [each for id, each in self.known.items() if id in self.offered or each.snapshot.state in LOADED]

    async def named(self, name: str, called: str = "model") -> Lifecycle:
        """By its id or an alias. Raises `UnknownModelError`."""
        model = self._find(name)
        if not model or (model.spec.found_at and not model.snapshot.admits):
            await self.read_folder()
            model = self._find(name)
        if not model:
            raise UnknownModelError(name, [*self.offered, *self.aliases], called)
        return model

    async def for_request(self, name: str | None, task: Task) -> Lifecycle:
        """Raises `UnknownModelError`."""
        if self._the_only:
            return self._the_only
        if name and (name.lower() != ANY or self._find(name)):
            return await self.named(name)

        await self.read_folder()
        default_name = self._policy.default_model
        default = [await self.named(default_name, "--default-model")] if default_name else []
        candidates = [*default, *self.offered.values()]
        for model in candidates:
            if model.source.awaits_download:  # the answer must not depend on which download ends first
                await self._neighbours.until(lambda: self._neighbours.started)
            located = await model.source.peek()
            if located and located.task == task:
                return model
            if not located and model in default:  # its load says what is wrong with it
                return model
        if not candidates:
            raise UnknownModelError(ANY, [])
        return candidates[0]  # its route says why it cannot

    async def read_folder(self) -> None:
        if not self._read_folder:
            return
        began_before = self._readings
        async with self._reading:
            if self._readings == began_before:  # or else one that began since has done for all who waited
                self._readings += 1
                self._offer({spec.id: spec for spec in await asyncio.to_thread(self._read_folder)})

    def _offer(self, found: dict[str, ModelSpec]) -> None:
        for id in [id for id, model in self.offered.items() if model.spec.found_at and id not in found]:
            LogLines(id).withdrawn()
            self._spawn(self.offered.pop(id).ask(Evict("unloaded, since its file is gone")))
        for id, spec in found.items():
            if id not in self.known:
                self._spawn(self._add(spec).run())
            if id not in self.offered:
                LogLines(id).offered()
                self.offered[id] = self.known[id]
            self.known[id].source.follow(spec)

    def _find(self, name: str) -> Lifecycle | None:
        return self.offered.get(self.aliases.get(name, name))

    def _add(self, spec: ModelSpec) -> Lifecycle:
        self._neighbours.add(spec)
        source = Source(spec, self._policy.note_files)
        self.known[spec.id] = Lifecycle(spec, self._policy, source, self._neighbours, self._ledger, self._lanes)
        return self.known[spec.id]

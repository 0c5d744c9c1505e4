"""Which models a server offers, and which of them a request's name means.

The configuration, the folder of models and the library give entries. Each entry is a name with a preset, and entries
that load the same share one model.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fitserve.fit.settings import RequestedSettings
from fitserve.models import spellings
from fitserve.planning.source import changed_files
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
EAGERNESS = ("start", "auto", "demand")
WATCH_SECONDS = 2

ReadEntries = Callable[[], Sequence[ModelSpec]]  # it blocks


class Route(NamedTuple):
    entry: ModelSpec
    model: Lifecycle
    model_id: str  # as /status shows the model: the id of one of its entries


class Router:
    def __init__(
        self,
        entries: Sequence[ModelSpec],
        read_entries: ReadEntries | None,
        policy: Policy,
        arbiter: Arbiter,
        ledger: Ledger,
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
    ) -> None:
        self._read_entries = read_entries
        self._default_model = policy.default_model
        self._policy = policy
        self._arbiter = arbiter
        self._ledger = ledger
        self._spawn = spawn
        self._lanes = Lanes(lambda: arbiter.traffic_bounds)
        self._reading = asyncio.Lock()
        self._readings = 0

        self.known: dict[str, Lifecycle] = {}  # also those that are no longer offered, since they may come back
        self.offered: dict[str, Lifecycle] = {}
        self.routes: dict[str, Route] = {}  # by the entry's id
        self.aliases: dict[str, str] = {}  # every other listed name, with the id of its model
        self._ids: dict[Lifecycle, str] = {}  # `offered`, the other way round
        self._route(entries)

    @property
    def shown(self) -> list[Lifecycle]:
        """The offered models, and those that are gone for as long as they hold memory."""
        offered = dict.fromkeys(self.offered.values())
        gone = [model for model in self.known.values() if model not in offered and model.snapshot.state in LOADED]
        return [*offered, *gone]

    def id_of(self, model: Lifecycle) -> str:
        return self._ids.get(model, model.spec.id)

    def leaving(self, model_id: str | None) -> Route | None:
        """A model that is no longer offered under this id, and still finishes its answers."""
        model = self.known.get(model_id or "")
        if model and model not in self._ids and model.snapshot.state in LOADED and model_id not in self.routes:
            return Route(model.spec, model, model.spec.id)
        return None

    # From a name to a model

    async def named(self, name: str, called: str = "model") -> Route:
        """The entry that answers to this name. Raises `UnknownModelError`."""
        entries = self._names.find(name)
        if len(entries) != 1 or entries[0].problem or await self._is_stale(entries[0]):
            await self.look_again()
            entries = self._names.find(name)
        if not entries:
            raise UnknownModelError(name, [*self.offered, *self.aliases], called)
        if len(entries) > 1:
            choices = ", ".join(entry.id for entry in entries)
            raise UnknownModelError(name, called=called, why=f"could be any of {choices}. Name one of them.")
        if entries[0].problem:
            raise UnknownModelError(name, called=called, why=f"cannot be served: {entries[0].problem}.")
        return self.routes[entries[0].id]

    async def for_request(self, name: str | None, task: Task) -> Route:
        """The named entry, or for `any` the first that can do the task. Raises `UnknownModelError`."""
        if len(self.routes) == 1 and not self._read_entries:  # a server for one model answers to every name
            return next(iter(self.routes.values()))
        if name and (name.lower() != ANY or name in self.routes or name in self.aliases):
            return await self.named(name)

        route = await self._first_that_can(task)
        if not route or await self._is_stale(route.entry):
            await self.look_again()
            route = await self._first_that_can(task)
        if not self.routes:
            raise UnknownModelError(ANY, [])
        return route or await self._default() or next(iter(self.routes.values()))  # its route says why it cannot

    async def _first_that_can(self, task: Task) -> Route | None:
        default = await self._default()
        for route in [default, *self.routes.values()] if default else list(self.routes.values()):
            if route.model.source.awaits_download:  # the answer must not depend on which download ends first
                await self._arbiter.until(lambda: self._arbiter.started)
            located = await route.model.source.peek()
            if located and located.can_do(task):
                return route
            if not located and route is default:  # its load says what is wrong with it
                return route
        return None

    async def _default(self) -> Route | None:
        return await self.named(self._default_model, "--default-model") if self._default_model else None

    # Following the folder of models, the library and the configuration

    async def look_again(self) -> None:
        readings_before = self._readings
        async with self._reading:
            # A reading that began since serves all who waited for it.
            if (read := self._read_entries) and self._readings == readings_before:
                self._readings += 1
                entries = await asyncio.to_thread(read)
                if read is self._read_entries:  # no reload came in between
                    self._offer(entries)

    def reconfigure(self, entries: Sequence[ModelSpec], read: ReadEntries | None, default_model: str | None) -> None:
        self._read_entries, self._default_model = read, default_model
        self._offer(entries)

    def new_settings(self, entries: Sequence[ModelSpec]) -> dict[Lifecycle, RequestedSettings]:
        """The loaded models that these entries would have refit, and to what. It changes nothing."""
        groups = _sharing_groups([entry for entry in entries if not entry.problem])
        return {
            model: group[0].requested
            for group, model in zip(groups, self._models_for(groups), strict=True)
            if model and model.needs_refit_for(group[0])
        }

    async def watch_loaded_models(self) -> None:
        """Free the memory of a model that was removed or updated, without waiting for a request to notice."""

        def has_one_to_watch() -> bool:
            return bool(self._read_entries) and any(model.admits for model in self.offered.values())

        while True:
            await self._arbiter.until(has_one_to_watch)
            await asyncio.sleep(WATCH_SECONDS)
            for route in list(self.routes.values()):
                if route.model.admits and await self._is_stale(route.entry):
                    await self.look_again()
                    break

    async def _is_stale(self, entry: ModelSpec) -> bool:
        return bool(self._read_entries and entry.watched and await changed_files(entry.watched))

    def _offer(self, entries: Sequence[ModelSpec]) -> None:
        """Route by these entries from now on, and start, change and unload models to match."""
        routes, models, known = self.routes, list(self.offered.values()), set(self.known.values())
        self._route(entries)
        for name in routes.keys() - self.routes.keys():
            ModelLog(name).withdrawn()
        for name in self.routes.keys() - routes.keys():
            ModelLog(name).offered()

        for model in models:
            if model not in self._ids:
                self._spawn(self._withdraw(model))
        for model in self.offered.values():
            if model not in known:
                self._spawn(model.run())

    async def _withdraw(self, model: Lifecycle) -> None:
        await model.ask(Unload("unloaded, since it is no longer offered"))
        if model not in self._ids:
            model.source.release()

    def _route(self, entries: Sequence[ModelSpec]) -> None:
        usable = [entry for entry in entries if not entry.problem]
        groups = _sharing_groups(usable)
        models = self._models_for(groups)
        routes: dict[str, Route] = {}
        self.offered = {}
        for group, model in zip(groups, models, strict=True):
            spec = _shared_spec(group, model.spec.id if model else group[0].id)
            if model:
                model.follow(spec)
            else:
                model = self.known[spec.id] = Lifecycle(spec, self._policy, self._arbiter, self._ledger, self._lanes)
            model_id = spec.id if any(entry.id == spec.id for entry in group) else group[0].id
            self.offered[model_id] = model
            routes |= {entry.id: Route(entry, model, model_id) for entry in group}

        self.routes = {entry.id: routes[entry.id] for entry in usable}
        self.aliases = {
            name: route.model_id
            for route in self.routes.values()
            for name in (route.entry.id, *route.entry.aliases)
            if name != route.model_id
        }
        self._ids = {model: model_id for model_id, model in self.offered.items()}
        self._names = _Names(entries)

    def _models_for(self, groups: Sequence[Sequence[ModelSpec]]) -> list[Lifecycle | None]:
        """The model that goes on serving each group, or None if it needs a new one."""
        ids = {entry.id for group in groups for entry in group}
        orphans = [model for model in self.offered.values() if model.spec.id not in ids]
        models: list[Lifecycle | None] = []
        for group in groups:
            namesakes = [self.known[entry.id] for entry in group if entry.id in self.known]
            alike = [model for model in (*namesakes, *orphans) if model.wanted_spec.loads_as(group[0])]
            alike.sort(key=lambda model: model.snapshot.state not in LOADED)
            model = next(iter(alike or namesakes), None)
            if model in orphans:  # its entry was renamed or has gone, which must not cost the others their load
                orphans.remove(model)
            models.append(model)
        return models


def _sharing_groups(entries: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
    """Put the entries that load the same together."""
    groups: list[list[ModelSpec]] = []
    by_files: dict[object, list[list[ModelSpec]]] = defaultdict(list)
    for entry in entries:
        alike = [group for group in by_files[entry.files] if group[0].loads_as(entry)]
        if alike and entry.files and not entry.stands_alone:
            alike[0].append(entry)
        else:
            groups.append([entry])
            by_files[entry.files].append(groups[-1])
    return groups


def _shared_spec(group: Sequence[ModelSpec], id: str) -> ModelSpec:
    """The model loads as early as any of its entries asks. Configured entries come first, so the first one leads."""
    load = min((entry.load for entry in group), key=EAGERNESS.index)
    idle_unload = next((entry.idle_unload for entry in group if entry.idle_unload is not None), None)
    return replace(group[0], id=id, load=load, idle_unload=idle_unload)


class _Names:
    """Finds the entries that a name may mean: as it is written, or else in another spelling, or else shortened."""

    def __init__(self, entries: Sequence[ModelSpec]) -> None:
        self._exact = {name: entry for entry in entries for name in (entry.id, *entry.aliases)}
        self._spelled: dict[str, list[ModelSpec]] = defaultdict(list)
        self._shortened: dict[str, list[ModelSpec]] = defaultdict(list)
        for entry in entries:
            for name in entry.every_spelling:
                self._spelled[name].append(entry)
            for name in entry.short_names:
                self._shortened[name].append(entry)

    def find(self, name: str) -> list[ModelSpec]:
        if name in self._exact:
            return [self._exact[name]]
        readings = spellings.readings(name)
        for table in (self._spelled, self._shortened):
            for reading in readings:
                if entries := table.get(reading):
                    return [entry for entry in entries if not entry.problem] or entries
        return []

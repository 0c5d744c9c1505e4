"""Read a running server's configuration again, and put into force what can change without a restart."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec.structs import asdict

from fitserve.config.options import GENERAL, MODEL, SERVER, Config, ModelConfig
from fitserve.config.parsers import ConfigError
from fitserve.models.errors import ModelError
from fitserve.planning.discovery import Discovery
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import BadInputError, CannotServeError
from fitserve.protocol.reloaded import Reloaded
from fitserve.supervisor.fleet import Fleet

logger = logging.getLogger("fitserve")

# The server's other options need a restart.
RELOADABLE = (
    *("api_keys", "admin_key", "allowed_hosts"),
    *("default_model", "models_dir", "models_preset", "library", "installed_models"),
)
KEY_OF_FIELD = {option.field_name: option.name for option in reversed((*MODEL, *GENERAL, *SERVER))}


class Reloader:
    def __init__(self, fleet: Fleet, discovery: Discovery, read_config: Callable[[], Config]) -> None:
        self._fleet = fleet
        self._discovery = discovery
        self._read_config = read_config
        self._deciding = asyncio.Lock()

    async def reload(self, use_keys: Callable[[Config], None]) -> Reloaded:
        """Returns once the models have refitted. Raises `BadInputError` before anything has changed."""
        async with self._deciding:
            before, entries_before = self._discovery.policy, self._fleet.entries
            try:
                wanted = await asyncio.to_thread(self._read_config)
                discovery = Discovery(_in_force(before, wanted), self._discovery)
                entries = await self._checked_entries(discovery, entries_before)
            except (ConfigError, ModelError, CannotServeError) as error:
                raise BadInputError(f"Nothing was changed: {error}") from None

            now = discovery.policy
            limits = {name: new for name, new in asdict(now.limits).items() if new != getattr(before.limits, name)}
            read_again = discovery.read if now.discovers_models else None
            to_load = await self._fleet.reconfigure(entries, read_again, now.default_model, limits)
            self._discovery = discovery
            use_keys(now)
            for warning in wanted.warnings:
                logger.warning("%s", warning)
            entries = self._fleet.entries

        problems = await self._fleet.settle(to_load)  # which may wait for long answers, and holds up no later reload
        old_names, new_names = _names(entries_before), _names(entries)
        return Reloaded(
            success=not problems,
            added=[name for name in new_names if name not in old_names],
            removed=[name for name in old_names if name not in new_names],
            changed=[
                *_changed_server_keys(before, now),
                *limits,
                *_changed_model_keys(before.model_defaults, now.model_defaults),
                *_changed_entries(entries_before, entries),
            ],
            needs_restart=_changed_server_keys(now, wanted),
            problems=problems,
        )

    async def _checked_entries(self, discovery: Discovery, before: Sequence[ModelSpec]) -> list[ModelSpec]:
        if self._discovery.policy.names_models and not discovery.policy.names_models:
            raise ConfigError("the configuration now names no model; add a [[models]] entry, or library = true")
        entries = await asyncio.to_thread(discovery.read)
        discovery.check_default_model(entries)
        old_ids = {old.id for old in before}
        for index, entry in enumerate(entries):
            if entry.discovered or any(entry.has_files_of(old) for old in before):
                continue
            # A new name may download later. One that serves keeps its old files until the new ones are here.
            if not entry.downloads or entry.id in old_ids:
                await entry.locate(None)
                entries[index] = replace(entry, downloads=False)
        return entries


def _in_force(before: Policy, wanted: Config) -> Policy:
    taken = {name: getattr(wanted, name) for name in (*RELOADABLE, "limits", "models", "model_defaults")}
    if not wanted.api_keys:  # a line that was deleted by mistake must not open the server
        taken["api_keys"] = before.api_keys
    if any(key.secret == wanted.admin_key for key in taken["api_keys"]):
        raise ConfigError("admin_key is one of the API keys, which stay until a restart; choose another")
    return replace(before, **taken)


def _names(entries: Sequence[ModelSpec]) -> dict[str, None]:
    return dict.fromkeys(name for entry in entries for name in (entry.id, *entry.aliases))


def _changed_server_keys(old: Config, new: Config) -> list[str]:
    fields = dict.fromkeys(option.field_name for option in (*GENERAL, *SERVER))
    return [KEY_OF_FIELD[name] for name in fields if getattr(old, name) != getattr(new, name)]


def _changed_model_keys(old: ModelConfig, new: ModelConfig) -> list[str]:
    def values(model: ModelConfig) -> dict[str, object]:
        own = {KEY_OF_FIELD[option.field_name]: getattr(model, option.field_name) for option in MODEL}
        return {**own, **asdict(model.requested), **model.sampling}

    before, now = values(old), values(new)
    return [key for key in before | now if before.get(key) != now.get(key)]


def _changed_entries(old: Sequence[ModelSpec], new: Sequence[ModelSpec]) -> list[str]:
    before = {entry.id: entry for entry in old}
    lines = []
    for entry in new:
        if entry.id in before and not (entry.discovered and before[entry.id].discovered):
            keys = _changed_model_keys(before[entry.id], entry)
            lines += [f"{entry.id}: {', '.join(keys)}"] if keys else []
    return lines

"""The ledger's rows. One that this version cannot read, as a newer one may write, is passed over and left as it is."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple, TypeVar

from msgspec import DecodeError, json
from msgspec.structs import replace

from fitserve.fit.attempt import BUFFERS, Attempt, Fallback
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import HOST, Hardware, Host, Memory
from fitserve.fit.recovery.comeback import after_a_kill
from fitserve.fit.settings import KV_BITS, RequestedSettings, Settings, kv_types
from fitserve.fit.settings import ROWS as SETTINGS
from fitserve.fit.sizes import GiB
from fitserve.hardware.host import under_pressure
from fitserve.supervisor.ledger.file import LedgerFile

T = TypeVar("T")

ROWS_PER_SCOPE = 50
ROWS = 2000
STOPPED = Failure(Cause.NONE, words="the server was stopped while loading")


class Scope(NamedTuple):
    """What was learnt holds only while all of these stay the same."""

    model: str  # its id, for people to read
    setup: str  # a digest of its file and the devices
    requested: str  # a digest of the requested settings and the limits
    engine: str

    @classmethod
    def of(
        cls, model: str, fingerprint: str, engine: str, hardware: Hardware, requested: RequestedSettings, limits: Limits
    ) -> "Scope":
        devices = [(device.name, device.description, device.total) for device in hardware.devices]
        host = hardware.host
        ram = host.total if host.limited else round(host.total / GiB)  # the kernel's own share varies between boots
        return cls(model, _digest(fingerprint, devices), _digest(requested, limits, ram), engine)

    @property
    def key(self) -> str:
        return _digest(self.setup, self.requested, self.engine)


class Inheritance(NamedTuple):
    learned: LearnedLimits
    fallbacks: tuple[Fallback, ...]
    unremedied: Attempt | None  # it ran out of memory, and its process did not live to step down


class Baseline(NamedTuple):
    engine: str
    settings: Settings
    memory: Memory


class Entry(NamedTuple):
    model: str
    engine: str
    attempt: Attempt


class Ledger:
    """Its methods block, so a server calls them through `in_order`."""

    def __init__(self, folder: Path) -> None:
        self.file = LedgerFile(folder)
        self._thread = ThreadPoolExecutor(1)

    def in_order(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        """Run the work after all earlier work, even if its caller is cancelled.

        Otherwise a stop could overtake the row of a load, which would then look killed.
        """
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(work)))

    def inherit(self, scope: Scope) -> Inheritance | None:
        """What was known at the latest attempt that loaded or ran out of memory."""

        def latest(database: Connection) -> Inheritance | None:
            self._settle_kills(database)
            columns = _as_bytes("attempt", "lessons", "fallbacks")
            query = f"SELECT {columns} FROM attempts WHERE scope = ? ORDER BY id DESC"
            for attempt_json, learned_json, fallbacks_json in database.execute(query, (scope.key,)).fetchall():
                attempt = self._read(attempt_json, Attempt)
                learned = self._read(learned_json, LearnedLimits)
                in_force = self._read(fallbacks_json, tuple[Fallback, ...])
                if attempt is None or learned is None or in_force is None:
                    continue
                ran_out = attempt.failure is not None and attempt.failure.out_of_memory
                if ran_out or attempt.outcome in ("loaded", "crashed"):
                    return Inheritance(learned.with_lost_devices_back(), in_force, attempt if ran_out else None)
            return None

        return self.file.transact(latest)

    def begin(
        self, scope: Scope, attempt: Attempt, learned: LearnedLimits, fallbacks: tuple[Fallback, ...]
    ) -> int | None:
        def insert(database: Connection) -> int | None:
            self.file.hold_ownership()
            row = database.execute(
                "INSERT INTO attempts (scope, model, engine, owner, attempt, lessons, fallbacks)"
                " VALUES (?,?,?,?,?,?,?)",
                (scope.key, scope.model, scope.engine, self.file.owner, *map(_text, (attempt, learned, fallbacks))),
            ).lastrowid
            newest = "SELECT id FROM attempts WHERE scope = ?1 ORDER BY id DESC LIMIT ?2"
            database.execute(
                f"DELETE FROM attempts WHERE scope = ?1 AND id NOT IN ({newest})", (scope.key, ROWS_PER_SCOPE)
            )
            for table in ("attempts", "baselines"):
                newest = f"SELECT rowid FROM {table} ORDER BY rowid DESC LIMIT {ROWS}"
                database.execute(f"DELETE FROM {table} WHERE rowid NOT IN ({newest})")
            return row

        return self.file.transact(insert)

    def serving(
        self, row: int | None, attempt: Attempt, learned: LearnedLimits, fallbacks: tuple[Fallback, ...]
    ) -> None:
        self._change(row, "attempt = ?, lessons = ?, fallbacks = ?", *map(_text, (attempt, learned, fallbacks)))

    def end(self, row: int | None, attempt: Attempt) -> None:
        self._change(row, "attempt = ?, owner = NULL", _text(attempt))

    def note_memory(self, row: int | None, host: Host) -> None:
        self._change(row, "memory_used = ?, memory_total = ?", host.total - host.free, host.total)

    def close(self) -> None:
        """Let go of every attempt, so that the next start does not take this stop for a kill."""

        def let_go(database: Connection) -> None:
            query = f"SELECT id, {_as_bytes('attempt')} FROM attempts WHERE owner = ?"
            for row, record in database.execute(query, (self.file.owner,)).fetchall():
                if attempt := self._read(record, Attempt):
                    stopped = replace(attempt, outcome="failed", failure=STOPPED)
                    _close_row(database, row, stopped if attempt.outcome == "loading" else attempt)

        if self.file.path.exists():
            self.file.transact(let_go)
        self.file.release_ownership()

    def baseline(self, scope: Scope, settings: Settings) -> Baseline | None:
        """The memory that this model's dry run showed on these devices, for the same request or the same settings."""
        query = f"SELECT engine, wish, {_as_bytes('settings', 'memory')} FROM baselines WHERE setup = ? ORDER BY rowid"

        def read(database: Connection) -> Baseline | None:
            for engine, requested, settings_text, memory_text in database.execute(query, (scope.setup,)).fetchall():
                then, memory = self._read(settings_text, Settings), self._read(memory_text, Memory)
                if then and memory and (requested == scope.requested or then == replace(settings, prompt_cache=0)):
                    return Baseline(engine, then, memory)
            return None

        return self.file.transact(read)

    def set_baseline(self, scope: Scope, settings: Settings, memory: Memory) -> None:
        values = (
            scope.setup,
            scope.requested,
            scope.model,
            scope.engine,
            _text(replace(settings, prompt_cache=0)),
            _text(memory),
        )
        self.file.transact(lambda database: database.execute("REPLACE INTO baselines VALUES (?,?,?,?,?,?)", values))

    def history(self) -> list[Entry] | None:
        def read(database: Connection) -> list[Entry]:
            self._settle_kills(database)
            rows = database.execute(f"SELECT model, engine, {_as_bytes('attempt')} FROM attempts ORDER BY id")
            return [
                Entry(model, engine, attempt) for model, engine, text in rows if (attempt := self._read(text, Attempt))
            ]

        return self.file.transact(read) if self.file.path.exists() else []

    def forget(self, model: str) -> int | None:
        def delete(database: Connection) -> int:
            database.execute("DELETE FROM baselines WHERE model = ?", (model,))
            return database.execute("DELETE FROM attempts WHERE model = ?", (model,)).rowcount

        return self.file.transact(delete)

    def _change(self, row: int | None, assignments: str, *values: object) -> None:
        # A damaged file's successor numbers its rows anew, so the owner must match too.
        statement = f"UPDATE attempts SET {assignments} WHERE id = ? AND owner = ?"
        if row is not None:
            self.file.transact(lambda database: database.execute(statement, (*values, row, self.file.owner)))

    def _read(self, data: bytes, kind: type[T]) -> T | None:
        try:
            if _is_known(value := json.decode(data, type=kind)):
                return value
        except (DecodeError, UnicodeDecodeError):
            pass
        self.file.warn(f"passing over rows of {self.file.path} that are damaged, or that a newer fitserve wrote")
        return None

    def _settle_kills(self, database: Connection) -> None:
        """A load whose process vanished was killed for memory. Serving counts so only if memory was short."""
        columns = f"id, owner, {_as_bytes('attempt', 'lessons')}, memory_used, memory_total"
        query = f"SELECT {columns} FROM attempts WHERE owner IS NOT NULL"
        for row, owner, attempt_json, learned_json, used, total in database.execute(query).fetchall():
            attempt = self._read(attempt_json, Attempt)
            learned = self._read(learned_json, LearnedLimits)
            if attempt is None or learned is None or self.file.owner_lives(owner):
                continue
            if attempt.outcome == "loading":
                killed = Failure(Cause.OOM_KILLED, HOST, words="the server was killed while loading")
                attempt = replace(attempt, outcome="failed", failure=killed)
            elif total and under_pressure(Host(total=total, free=total - used)):
                killed = Failure(Cause.OOM_KILLED, HOST, words="the server was killed while memory was nearly full")
                attempt = replace(attempt, outcome="crashed", failure=killed)
            if attempt.failure:
                learned = replace(learned, retrials=after_a_kill(learned.retrials, time.time()))
                database.execute("UPDATE attempts SET lessons = ? WHERE id = ?", (_text(learned), row))
            _close_row(database, row, attempt)


def _is_known(value: object) -> bool:
    """Whether it names only settings and cache types that this version has."""
    match value:
        case Attempt():
            return _is_known((value.settings, value.fallbacks, value.failure))
        case Failure():
            return value.buffer in (None, *BUFFERS)
        case Settings():
            return set(kv_types(value.kv_type)) <= KV_BITS.keys()
        case Fallback():
            return value.setting in SETTINGS
        case LearnedLimits():
            return value.ceilings.largest_buffer.keys() <= BUFFERS.keys()
        case tuple():
            return all(map(_is_known, value))
    return True


def _as_bytes(*columns: str) -> str:
    """JSON columns are read as bytes, so that a damaged one spoils its own row and not the whole query."""
    return ", ".join(f"CAST({column} AS BLOB)" for column in columns)


def _close_row(database: Connection, row: int, attempt: Attempt) -> None:
    database.execute("UPDATE attempts SET attempt = ?, owner = NULL WHERE id = ?", (_text(attempt), row))


def _text(value: object) -> str:
    return json.encode(value).decode()


def _digest(*values: object) -> str:
    return hashlib.sha256(json.encode(values, order="sorted")).hexdigest()[:32]

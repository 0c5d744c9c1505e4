"""Remember attempts between starts, so that no mistake is made twice. Every method blocks."""

import hashlib
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from fitserve.fit.attempt import Attempt, Fallback
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import HOST, Hardware, Host, Memory
from fitserve.fit.remedies import OUT_OF_MEMORY, Lessons, with_lost_devices_back
from fitserve.fit.settings import Settings, Wish
from fitserve.fit.sizes import GiB
from fitserve.process.vitals import under_pressure
from fitserve.supervisor.ledger_file import LedgerFile

ROWS_PER_SCOPE = 50
ROWS = 2000
STOPPED = Failure(Cause.NONE, words="the server was stopped while loading")


class Scope(NamedTuple):
    """What was learnt holds only while all of these stay the same."""

    model: str  # its id, for people to read
    setup: str
    wish: str
    engine: str

    @classmethod
    def of(cls, model: str, fingerprint: str, engine: str, hardware: Hardware, wish: Wish, limits: Limits) -> "Scope":
        devices = [(device.name, device.description, device.total) for device in hardware.devices]
        host = hardware.host
        ram = host.total if host.limited else round(host.total / GiB)  # the kernel's own share varies between boots
        return cls(model, _digest(fingerprint, devices), _digest(wish, limits, ram), engine)

    @property
    def key(self) -> str:
        return _digest(self.setup, self.wish, self.engine)


class Inheritance(NamedTuple):
    lessons: Lessons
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
    def __init__(self, folder: Path) -> None:
        self.file = LedgerFile(folder)

    def inherit(self, scope: Scope) -> Inheritance | None:
        def latest(database: Connection) -> Inheritance | None:
            self._settle_kills(database)
            query = "SELECT attempt, lessons, fallbacks FROM attempts WHERE scope = ? ORDER BY id DESC"
            for record, lessons, fallbacks in database.execute(query, (scope.key,)).fetchall():
                attempt = json.decode(record, type=Attempt)
                ran_out = attempt.failure is not None and attempt.failure.cause in OUT_OF_MEMORY
                if ran_out or attempt.outcome in ("loaded", "crashed"):
                    learnt = with_lost_devices_back(json.decode(lessons, type=Lessons))
                    in_force = json.decode(fallbacks, type=tuple[Fallback, ...])
                    return Inheritance(learnt, in_force, attempt if ran_out else None)
            return None

        return self.file.transact(latest)

    def begin(self, scope: Scope, attempt: Attempt, lessons: Lessons, fallbacks: list[Fallback]) -> int | None:
        def insert(database: Connection) -> int | None:
            self.file.hold_ownership()
            row = database.execute(
                "INSERT INTO attempts (scope, model, engine, owner, attempt, lessons, fallbacks)"
                " VALUES (?,?,?,?,?,?,?)",
                (scope.key, scope.model, scope.engine, self.file.owner, *map(_text, (attempt, lessons, fallbacks))),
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

    def update(self, row: int | None, attempt: Attempt, *, serving: bool = False) -> None:
        self._change(row, "attempt = ?, owner = ?", _text(attempt), self.file.owner if serving else None)

    def note_memory(self, row: int | None, host: Host) -> None:
        self._change(row, "memory_used = ?, memory_total = ?", host.total - host.free, host.total)

    def close(self) -> None:
        """Let go of every attempt, so that the next start does not take this stop for a kill."""

        def let_go(database: Connection) -> None:
            query = "SELECT id, attempt FROM attempts WHERE owner = ?"
            for row, record in database.execute(query, (self.file.owner,)).fetchall():
                attempt = json.decode(record, type=Attempt)
                if attempt.outcome == "loading":
                    attempt = replace(attempt, outcome="failed", failure=STOPPED)
                _close_row(database, row, attempt)

        if self.file.path.exists():
            self.file.transact(let_go)
        self.file.release_ownership()

    def baseline(self, scope: Scope, settings: Settings) -> Baseline | None:
        """What this model dry-ran to on these devices, for the same wish or the same settings."""
        query = "SELECT engine, settings, memory FROM baselines WHERE setup = ? AND (wish = ? OR settings = ?)"
        values = scope.setup, scope.wish, _text(replace(settings, prompt_cache=0))

        def read(database: Connection) -> Baseline | None:
            row = database.execute(f"{query} ORDER BY rowid", values).fetchone()
            return row and Baseline(row[0], json.decode(row[1], type=Settings), json.decode(row[2], type=Memory))

        return self.file.transact(read)

    def set_baseline(self, scope: Scope, settings: Settings, memory: Memory) -> None:
        values = (
            scope.setup,
            scope.wish,
            scope.model,
            scope.engine,
            _text(replace(settings, prompt_cache=0)),
            _text(memory),
        )
        self.file.transact(lambda database: database.execute("REPLACE INTO baselines VALUES (?,?,?,?,?,?)", values))

    def history(self) -> list[Entry] | None:
        def read(database: Connection) -> list[Entry]:
            self._settle_kills(database)
            rows = database.execute("SELECT model, engine, attempt FROM attempts ORDER BY id")
            return [Entry(model, engine, json.decode(record, type=Attempt)) for model, engine, record in rows]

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

    def _settle_kills(self, database: Connection) -> None:
        """A load whose process vanished was killed for memory. Serving counts so only if memory was short."""
        query = "SELECT id, owner, attempt, memory_used, memory_total FROM attempts WHERE owner IS NOT NULL"
        for row, owner, record, used, total in database.execute(query).fetchall():
            if self.file.owner_lives(owner):
                continue
            attempt = json.decode(record, type=Attempt)
            if attempt.outcome == "loading":
                killed = Failure(Cause.OOM_KILLED, HOST, words="the server was killed while loading")
                attempt = replace(attempt, outcome="failed", failure=killed)
            elif total and under_pressure(Host(total=total, free=total - used)):
                killed = Failure(Cause.OOM_KILLED, HOST, words="the server was killed while memory was nearly full")
                attempt = replace(attempt, outcome="crashed", failure=killed)
            _close_row(database, row, attempt)


def _close_row(database: Connection, row: int, attempt: Attempt) -> None:
    database.execute("UPDATE attempts SET attempt = ?, owner = NULL WHERE id = ?", (_text(attempt), row))


def _text(value: object) -> str:
    return json.encode(value).decode()


def _digest(*values: object) -> str:
    return hashlib.sha256(json.encode(values, order="sorted")).hexdigest()[:32]

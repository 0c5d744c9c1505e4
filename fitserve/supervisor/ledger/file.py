"""The ledger's SQLite file. Trouble with it is a warning, never a reason to stop serving."""

import logging
import sqlite3
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

logger = logging.getLogger("fitserve")

T = TypeVar("T")

FORMAT_VERSION = 1
SCHEMA = (
    """CREATE TABLE attempts (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        scope TEXT NOT NULL,     -- a hash of the model, engine, devices and requested settings
        model TEXT NOT NULL,
        engine TEXT NOT NULL,
        owner TEXT,              -- the process that is loading or serving it; NULL once it let go
        attempt TEXT NOT NULL,   -- JSON, as are the next two
        lessons TEXT NOT NULL,
        fallbacks TEXT NOT NULL, -- all that are in force, earlier attempts' too
        memory_used INTEGER,     -- of the host, as last seen while serving
        memory_total INTEGER
    )""",
    "CREATE INDEX attempts_by_scope ON attempts (scope, id)",
    """CREATE TABLE baselines (
        setup TEXT NOT NULL,     -- a hash of the model and devices
        wish TEXT NOT NULL,
        model TEXT NOT NULL,
        engine TEXT NOT NULL,
        settings TEXT NOT NULL,
        memory TEXT NOT NULL,
        UNIQUE (setup, wish)
    )""",
)
BUSY_SECONDS = 5


class _NewerFormatError(Exception):
    pass


class LedgerFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "ledger.sqlite3"
        self.owner = uuid.uuid4().hex
        self._owners = folder / "owners"
        # Process ids repeat between containers, but the kernel frees a lock exactly when its holder dies.
        self._lock = FileLock(self._owners / self.owner, thread_local=False)
        self._warnings: set[str] = set()

    def transact(self, work: Callable[[sqlite3.Connection], T], *, retry: bool = True) -> T | None:
        """None if the ledger cannot be used."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None)) as database:
                database.execute("BEGIN IMMEDIATE")
                _prepare(database)
                result = work(database)
                database.execute("COMMIT")
                return result
        except (OSError, sqlite3.Error, _NewerFormatError) as error:
            if retry and _is_damage(error) and self._set_aside(error):
                return self.transact(work, retry=False)
            self.warn(f"cannot use the ledger {self.path} ({error}); serving goes on, but nothing is remembered")
            return None

    def hold_ownership(self) -> None:
        if not self._lock.is_locked:
            self._owners.mkdir(exist_ok=True)
            for other in self._owners.iterdir():
                self.owner_lives(other.name)
            self._lock.acquire()

    def release_ownership(self) -> None:
        with suppress(OSError):
            self._lock.release(force=True)
            (self._owners / self.owner).unlink()

    def owner_lives(self, owner: str) -> bool:
        """Also clears away a dead owner's lock. Called only inside a transaction, so no two processes race."""
        path = self._owners / owner
        if owner == self.owner:
            return True
        if not path.exists():
            return False
        try:
            with FileLock(path, timeout=0):
                pass
        except (Timeout, PermissionError):
            return True
        path.unlink(missing_ok=True)
        return False

    def _set_aside(self, error: Exception) -> bool:
        aside = self.path.with_name(f"{self.path.name}.damaged-{int(time.time())}-{uuid.uuid4().hex[:6]}")
        try:
            self.path.rename(aside)
        except OSError:
            return False
        self.warn(f"the ledger was damaged ({error}); it is kept as {aside}, and a new one is begun")
        return True

    def warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s", warning)


def _prepare(database: sqlite3.Connection) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise _NewerFormatError(f"a newer fitserve wrote it, in format {version}")
    if version == 0:
        for statement in SCHEMA:
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # SQLITE_ERROR is a missing table or column
    damaged = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
    return code in damaged

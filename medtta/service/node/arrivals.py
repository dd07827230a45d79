"""The record of every scan that has arrived, and of what became of it. It names no patient."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from medtta.errors import InputError

Arrival = sqlite3.Row

_FORMAT = 1
_TABLES = f"""
PRAGMA user_version = {_FORMAT};
CREATE TABLE IF NOT EXISTS arrivals (
    key TEXT PRIMARY KEY,
    name TEXT,                      -- the case
    files TEXT DEFAULT '',          -- those of a watched scan that is not DICOM, as JSON
    scanner TEXT, scanner_name TEXT, software TEXT DEFAULT '',
    status TEXT DEFAULT 'waiting',  -- or skipped, or the status of its row in cases.csv
    reason TEXT DEFAULT '',
    revision INTEGER DEFAULT 0,     -- grows with each file, so that a late one is noticed
    first_arrived REAL, arrived REAL,
    patience REAL,                  -- the seconds after `arrived` at which it counts as complete
    attempts INTEGER DEFAULT 0,     -- how often work on it began and did not end
    finished REAL,
    held INTEGER DEFAULT 0,         -- whether its files are in the inbox
    instances INTEGER DEFAULT 0,    -- how many its mask was made from
    sent TEXT DEFAULT '',           -- a digest of the results that were last queued for sending
    estimate REAL, lowest_estimate REAL, brightness REAL, grain REAL
);
CREATE INDEX IF NOT EXISTS by_status ON arrivals (status);
CREATE INDEX IF NOT EXISTS by_held ON arrivals (held, finished);
CREATE INDEX IF NOT EXISTS by_scanner ON arrivals (scanner, first_arrived);
CREATE TABLE IF NOT EXISTS refused (
    key TEXT, instance TEXT, reason TEXT, PRIMARY KEY (key, instance)
);
CREATE TABLE IF NOT EXISTS watched (path TEXT PRIMARY KEY, stamp TEXT);
"""


class Arrivals:
    """An SQLite file that several threads share. Each change is on disk when its call returns."""

    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, Lock()
        self.changes = 0
        with self._connection() as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
                raise InputError(f"{file}: was written by a newer medtta. Upgrade medtta.")
            database.executescript(_TABLES)

    def query(self, statement: str, *values: object) -> list[Arrival]:
        with self._connection() as database:
            return database.execute(statement, values).fetchall()

    def get(self, key: str) -> Arrival | None:
        return next(iter(self.query("SELECT * FROM arrivals WHERE key = ?", key)), None)

    def add(self, key: str, patience: float, **columns: Any) -> None:
        """Note a new file of this scan, which therefore waits for its mask once more."""
        now = time.time()
        columns = {
            "status": "waiting",
            "reason": "",
            "arrived": now,
            "patience": patience,
        } | columns
        with self._connection() as database:
            database.execute(
                "INSERT OR IGNORE INTO arrivals (key, first_arrived) VALUES (?, ?)", (key, now)
            )
            database.execute(
                f"UPDATE arrivals SET revision = revision + 1, {_assigned(columns)} WHERE key = ?",
                (*columns.values(), key),
            )

    def update(self, key: str, **columns: Any) -> None:
        self.query(
            f"UPDATE arrivals SET {_assigned(columns)} WHERE key = ?", *columns.values(), key
        )

    def finish(self, arrival: Arrival, status: str, reason: str) -> None:
        """It goes on waiting if another file has come meanwhile."""
        self.query(
            "UPDATE arrivals SET status = ?, reason = ?, finished = ?, attempts = 0 "
            "WHERE key = ? AND revision = ?",
            *(status, reason, time.time(), arrival["key"], arrival["revision"]),
        )

    def next_complete(self, started: float) -> Arrival | None:
        """While the node was down nothing could arrive, so quiet counts only from `started`.

        A scan that keeps stopping the node, as by using up its memory, waits ever longer.
        """
        due = self.query(
            "SELECT * FROM arrivals WHERE status = 'waiting' "
            "AND MAX(arrived, ?) + patience + (attempts > 2) * (4 << MIN(attempts, 16)) <= ? "
            "ORDER BY first_arrived LIMIT 1",
            *(started, time.time()),
        )
        return next(iter(due), None)

    def waiting(self) -> int:
        return self.query("SELECT COUNT(*) FROM arrivals WHERE status = 'waiting'")[0][0]

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, closing(sqlite3.connect(self._file)) as database, database:
                database.row_factory = sqlite3.Row
                yield database
                self.changes += database.total_changes
        except sqlite3.Error as error:
            raise InputError(
                f"{self._file}: cannot be used ({error}). Check the disk's free space."
            ) from error


def _assigned(columns: dict[str, Any]) -> str:
    return ", ".join(f"{name} = ?" for name in columns)

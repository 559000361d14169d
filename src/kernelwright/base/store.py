"""The one store: every measurement, in SQLite. Each write is a transaction of its own."""

import json
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import astuple, dataclass
from typing import Any, Literal, get_args

from kernelwright.base.errors import BadInput
from kernelwright.base.files import home

# Format 1 lacks the examples, 2 the readings, and 3 the agents' tables. The unchecked ceilings of
# the first two stay, but are not read.
FORMAT = 4
Table = Literal["tasks", "sources", "attempts", "skills", "forecasts", "calls", "outside"]
_AGENTS = "".join(
    f"CREATE TABLE IF NOT EXISTS {table} (name TEXT PRIMARY KEY, owner TEXT, record TEXT);"
    f"CREATE INDEX IF NOT EXISTS {table}_by_owner ON {table} (owner);"
    for table in get_args(Table)
)
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS trials (
    region TEXT, machine TEXT, candidate TEXT, outcome TEXT, ms REAL, peak_bytes INTEGER,
    detail TEXT, PRIMARY KEY (region, machine, candidate));
CREATE TABLE IF NOT EXISTS searches (
    region TEXT, machine TEXT, seconds REAL, finished INTEGER, PRIMARY KEY (region, machine));
CREATE TABLE IF NOT EXISTS readings (
    machine TEXT, name TEXT, record TEXT, PRIMARY KEY (machine, name));
CREATE TABLE IF NOT EXISTS examples (
    region TEXT, machine TEXT, candidate TEXT, ms REAL, features TEXT,
    PRIMARY KEY (region, machine, candidate));
{_AGENTS}
PRAGMA user_version = {FORMAT};
COMMIT;
"""

Outcome = Literal["timed", "verified", "wrong", "pruned", "failed", "timeout", "crashed"]


@dataclass(frozen=True)
class Trial:
    candidate: str
    outcome: Outcome
    ms: float | None = None
    peak_bytes: int | None = None
    detail: str = ""


@dataclass(frozen=True)
class Example:
    """A trial as a cost model learns from it, without the region or the machine at hand."""

    group: str  # only times within one can be compared
    candidate: str
    features: dict[str, float]
    ms: float | None = None  # None if it could not run


class Store:
    """What is known about one ``machine``: a key for the device and the software on it."""

    def __init__(self, machine: str) -> None:
        self.machine = machine
        self.path = home() / "store.sqlite"
        [(found,)] = self._run("PRAGMA user_version")
        if found > FORMAT:
            raise BadInput(f"the store {self.path} is from a newer Kernelwright (format {found})")
        if found < FORMAT:
            self._run(_SCHEMA)

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
                if statement is _SCHEMA:
                    return connection.executescript(statement).fetchall()
                return connection.execute(statement, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            advice = "move it away, or set KERNELWRIGHT_HOME to another folder"
            raise BadInput(f"cannot use the store {self.path} ({error}); {advice}") from error

    def trials(self, region: str) -> dict[str, Trial]:
        columns = "candidate, outcome, ms, peak_bytes, detail"
        query = f"SELECT {columns} FROM trials WHERE region = ? AND machine = ?"
        return {row[0]: Trial(*row) for row in self._run(query, region, self.machine)}

    def add_trial(self, region: str, trial: Trial) -> None:
        statement = "REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?, ?)"
        self._run(statement, region, self.machine, *astuple(trial))

    def add_example(self, region: str, trial: Trial, features: dict[str, float]) -> None:
        values = region, self.machine, trial.candidate, trial.ms, json.dumps(features)
        self._run("REPLACE INTO examples VALUES (?, ?, ?, ?, ?)", *values)

    def examples(self, most: int) -> list[Example]:
        """The latest, of all machines."""
        columns = "region || ' ' || machine, candidate, features, ms"
        rows = self._run(f"SELECT {columns} FROM examples ORDER BY rowid DESC LIMIT ?", most)
        return [Example(group, name, json.loads(text), ms) for group, name, text, ms in rows]

    def search(self, region: str) -> tuple[float, bool]:
        """The seconds spent on a region in all runs, and whether nothing is left to try."""
        query = "SELECT seconds, finished FROM searches WHERE region = ? AND machine = ?"
        [(seconds, finished)] = self._run(query, region, self.machine) or [(0.0, False)]
        return seconds, bool(finished)

    def set_search(self, region: str, seconds: float, finished: bool) -> None:
        statement = "REPLACE INTO searches VALUES (?, ?, ?, ?)"
        self._run(statement, region, self.machine, seconds, finished)

    def reading(self, name: str) -> dict[str, Any]:
        """A finding about the hardware, with its provenance. Empty if there is none."""
        query = "SELECT record FROM readings WHERE machine = ? AND name = ?"
        [(record,)] = self._run(query, self.machine, name) or [("{}",)]
        return json.loads(record)

    def set_readings(self, records: Mapping[str, Mapping[str, Any]]) -> None:
        statement = "REPLACE INTO readings SELECT ?, key, value FROM json_each(?)"
        self._run(statement, self.machine, json.dumps(records))

    def put(self, table: Table, name: str, owner: str, record: Mapping[str, Any]) -> None:
        """The agents' tables serve all machines. A record that is replaced keeps its place."""
        update = "DO UPDATE SET owner = excluded.owner, record = excluded.record"
        statement = f"INSERT INTO {table} VALUES (?, ?, ?) ON CONFLICT (name) {update}"
        self._run(statement, name, owner, json.dumps(record))

    def get(self, table: Table, name: str) -> dict[str, Any] | None:
        rows = self._run(f"SELECT record FROM {table} WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def records(self, table: Table, owner: str | None = None) -> list[dict[str, Any]]:
        """The oldest first."""
        where, values = ("", ()) if owner is None else ("WHERE owner = ?", (owner,))
        rows = self._run(f"SELECT record FROM {table} {where} ORDER BY rowid", *values)
        return [json.loads(record) for (record,) in rows]

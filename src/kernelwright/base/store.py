"""The one store: every measurement, in SQLite. Each write is a transaction of its own."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Literal

from kernelwright.base.database import Database, Table
from kernelwright.base.files import home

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
        self._database = Database(self.path)

    def trials(self, region: str) -> dict[str, Trial]:
        rows = self._database.rows("trials", region=region, machine=self.machine)
        return {row[2]: Trial(*row[2:]) for row in rows}

    def add_trial(self, region: str, trial: Trial) -> None:
        self._database.write("trials", (region, self.machine, *astuple(trial)))

    def add_example(self, region: str, trial: Trial, features: dict[str, float]) -> None:
        row = region, self.machine, trial.candidate, trial.ms, json.dumps(features)
        self._database.write("examples", row)

    def examples(self, most: int) -> list[Example]:
        """The latest, of all machines."""
        return [
            Example(f"{region} {machine}", name, json.loads(features), ms)
            for region, machine, name, ms, features in self._database.rows("examples", latest=most)
        ]

    def search(self, region: str) -> tuple[float, bool]:
        """The seconds spent on a region in all runs, and whether nothing is left to try."""
        self.trials(region)  # the loss of a damaged one reopens the search
        rows = self._database.rows("searches", region=region, machine=self.machine)
        return (rows[0][2], bool(rows[0][3])) if rows else (0.0, False)

    def set_search(self, region: str, seconds: float, finished: bool) -> None:
        self._database.write("searches", (region, self.machine, seconds, finished))

    def reading(self, name: str) -> dict[str, Any]:
        """A finding about the hardware, with its provenance. Empty if there is none."""
        rows = self._database.rows("readings", machine=self.machine, name=name)
        return json.loads(rows[0][2]) if rows else {}

    def set_readings(self, records: Mapping[str, Mapping[str, Any]]) -> None:
        rows = ((self.machine, name, json.dumps(each)) for name, each in records.items())
        self._database.write("readings", *rows)

    def put(self, table: Table, name: str, owner: str, record: Mapping[str, Any]) -> None:
        """The agents' tables serve all machines. A record that is replaced keeps its place."""
        self._database.write(table, (name, owner, json.dumps(record)))

    def get(self, table: Table, name: str) -> dict[str, Any] | None:
        rows = self._database.rows(table, name=name)
        return json.loads(rows[0][2]) if rows else None

    def records(self, table: Table, owner: str | None = None) -> list[dict[str, Any]]:
        """The oldest first."""
        where: dict[str, Any] = {} if owner is None else {"owner": owner}
        return [json.loads(record) for _, _, record in self._database.rows(table, **where)]

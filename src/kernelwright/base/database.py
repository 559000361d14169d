"""The store's file: its tables, and rows that each carry a checksum, since SQLite has none."""

import functools
import math
import shlex
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

from kernelwright.base.errors import BadInput
from kernelwright.base.progress import LOGGER
from kernelwright.base.room import require_room

# Format 1 lacks the examples, 2 the readings, 3 the agents' tables, and 4 the checksums. The
# unchecked ceilings of the first two stay, but are not read.
FORMAT = 5
MOST_WAITING_SECONDS = 60
Table = Literal["tasks", "sources", "attempts", "skills", "forecasts", "calls", "outside"]
Row = tuple[Any, ...]
_AGENTS = get_args(Table)
# The columns of each table's key, and its others.
_TABLES = {
    "trials": ("region machine candidate", "outcome ms peak_bytes detail"),
    "searches": ("region machine", "seconds finished"),
    "readings": ("machine name", "record"),
    "examples": ("region machine candidate", "ms features"),
} | dict.fromkeys(_AGENTS, ("name", "owner record"))
_NUMBERS = {"ms": "REAL", "seconds": "REAL", "peak_bytes": "INTEGER", "finished": "INTEGER"}


def _columns(table: str) -> list[str]:
    return " ".join(_TABLES[table]).split()


def _checksum(*values: object) -> int:
    """Of values as SQLite returns them, which keeps neither a number's type nor a NaN."""

    def as_kept(value: object) -> object:
        if isinstance(value, (int, float)):
            return None if math.isnan(value) else float(value) + 0.0  # nor the sign of a zero
        return value

    return zlib.crc32(ascii([*map(as_kept, values)]).encode())


def _upgrade(connection: sqlite3.Connection) -> None:
    """One transaction, which changes nothing if another process has just made it."""
    connection.create_function("checksum_of", -1, _checksum)
    connection.execute("BEGIN IMMEDIATE")
    for table, (key, _) in _TABLES.items():
        typed = ", ".join(f"{name} {_NUMBERS.get(name, 'TEXT')}" for name in _columns(table))
        key = ", ".join(key.split())
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} ({typed}, PRIMARY KEY ({key}))")
        if table in _AGENTS:
            connection.execute(f"CREATE INDEX IF NOT EXISTS {table}_by_owner ON {table} (owner)")
        if "checksum" not in [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]:
            connection.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
            values = ", ".join(_columns(table))
            connection.execute(f"UPDATE {table} SET checksum = checksum_of({values})")
    connection.execute(f"PRAGMA user_version = {FORMAT}")


class Database:
    """No connection is kept, so any thread or process may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._transaction() as connection:
            [(found,)] = connection.execute("PRAGMA user_version").fetchall()
            if found > FORMAT:
                advice = "upgrade this one, or set KERNELWRIGHT_HOME to another folder"
                newer = f"the store {path} is from a newer Kernelwright (format {found})"
                raise BadInput(f"{newer}; {advice}")
            if found < FORMAT:
                _upgrade(connection)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, MOST_WAITING_SECONDS)) as opened, opened:
                opened.text_factory = functools.partial(bytes.decode, errors="replace")
                yield opened
        # SQLite's message about a damaged schema quotes its bytes.
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            require_room(str(error), self.path.parent)
            advice = "move it away, or set KERNELWRIGHT_HOME to another folder"
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                advice = "another process has it open for too long, so end that one"
            raise BadInput(f"cannot use the store {self.path} ({error}); {advice}") from error

    def write(self, table: str, *rows: Row) -> None:
        """All or none. A measurement that is replaced moves to the end, and a record stays."""
        statement = f"INTO {table} VALUES ({'?, ' * len(_columns(table))}?)"
        if table in _AGENTS:
            changes = (f"{name} = excluded.{name}" for name in ("owner", "record", "checksum"))
            statement = f"INSERT {statement} ON CONFLICT (name) DO UPDATE SET {', '.join(changes)}"
        else:
            statement = f"REPLACE {statement}"
        with self._transaction() as connection:
            connection.executemany(statement, [(*row, _checksum(*row)) for row in rows])

    def rows(self, table: str, latest: int | None = None, **equal: str) -> list[Row]:
        """The whole ones: records by age, measurements by key, or the ``latest`` few first."""
        names = _columns(table)
        where = " AND ".join(f"{name} = :{name}" for name in equal) or "1"
        order = "ORDER BY rowid" * (table in _AGENTS)
        order = order if latest is None else f"ORDER BY rowid DESC LIMIT {latest:d}"
        query = f"SELECT rowid, checksum, {', '.join(names)} FROM {table} WHERE {where} {order}"
        with self._transaction() as connection:
            found = connection.execute(query, equal).fetchall()
        whole = []
        for number, checksum, *row in found:
            if checksum != _checksum(*row):
                self._discard(table, number, checksum, equal)
            # A damaged index can lead to the rows of another key.
            elif all(row[names.index(name)] == value for name, value in equal.items()):
                whole.append(tuple(row))
        return whole

    def _discard(self, table: str, number: int, checksum: object, equal: dict[str, str]) -> None:
        """A measurement can be made again. An agent's record cannot, so the user decides."""
        if table in _AGENTS:
            raise BadInput(
                f"a record in the store {self.path} is damaged; move the store away, or do without "
                f"the record: sqlite3 {shlex.quote(str(self.path))} "
                f"'DELETE FROM {table} WHERE rowid = {number}'"
            )
        LOGGER.warning("a damaged row of %s in %s will be measured again", table, self.path)
        with self._transaction() as connection:
            # Another process may have given the number to a new row by now.
            removal = f"DELETE FROM {table} WHERE rowid = ? AND checksum IS ?"
            connection.execute(removal, (number, checksum))
            if table == "trials":
                reopening = "DELETE FROM searches WHERE region = :region AND machine = :machine"
                connection.execute(reopening, equal)

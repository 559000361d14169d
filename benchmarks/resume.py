"""Keeps finished rows, and carries them to another machine."""

import sqlite3
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from benchmarks.request import Request, require_every_row
from kernelwright.base.database import Database
from kernelwright.base.errors import BadInput, KernelwrightError, describe
from kernelwright.base.files import digest, drafting, flush, home, package_digest
from kernelwright.base.finished import finished, keep_finished
from kernelwright.base.progress import progress
from kernelwright.base.store import Store
from kernelwright.base.target import Target, software
from kernelwright.optimizer.bench import ROW_FILE, Row

MARK = b"Kernelwright benchmark state, format 1"
STORE = "store.sqlite"


def rows_in_turn(
    name: str, request: Request, works: Mapping[str, Callable[[float | None], Row]]
) -> list[Row]:
    """For rows that ``Bench`` cannot make. Each work is given the seconds that are left.

    A row that this code has made on such a device before is only read back.
    """
    code = [
        path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))
    ]
    device = Target.of(torch.device(request.device)).name
    key = digest(code, package_digest("**/*.py"), software(), device, request.budget)
    deadline = None if request.timeout is None else time.monotonic() + request.timeout
    rows = []
    for problem, work in works.items():
        path = home() / "bench" / name / problem / ROW_FILE
        row: Row = finished(path, key) or {"problem": problem, "status": "pending"}
        left = None if deadline is None else deadline - time.monotonic()
        if row["status"] == "pending" and request.includes(problem) and (left is None or left > 0):
            progress(f"{name}: {problem}")
            try:
                row |= work(left) | {"status": "done", "key": key}
                keep_finished(path, row)
            except TimeoutError:
                progress(f"{problem} did not end in time")
            except KernelwrightError as error:
                row |= {"status": "failed", "summary": str(error)}
        rows.append(row)
    require_every_row(rows)
    return [{k: value for k, value in row.items() if k not in ("status", "key")} for row in rows]


@contextmanager
def carried_in(state: Path | None) -> Iterator[None]:
    """Adds the file's rows and trials to this machine's, and writes all of them back at the end."""
    if state is None:
        yield
        return
    if state.exists():
        _unpack(state)
    _pack(state)  # so that a file that cannot be written is found before the work
    try:
        yield
    finally:
        _pack(state)


def _unpack(state: Path) -> None:
    try:
        with zipfile.ZipFile(state) as archive, drafting(home() / "bench") as scratch:
            if archive.comment != MARK:
                raise BadInput(f"{state} is not a state that these benchmarks wrote")
            _merge_store(archive.extract(STORE, scratch))
            names = [name for name in archive.namelist() if name.startswith("bench/")]
            new = [name for name in names if not (home() / name).with_name(ROW_FILE).exists()]
            for name in sorted(new, key=lambda name: name.endswith(ROW_FILE)):  # rows come last
                extracted = Path(archive.extract(name, scratch))
                path = home() / extracted.relative_to(scratch)
                path.parent.mkdir(parents=True, exist_ok=True)
                extracted.replace(path)
    except (OSError, KeyError, zipfile.BadZipFile, zlib.error, sqlite3.Error) as error:
        raise BadInput(f"cannot read {state}: {describe(error)}") from error


def _merge_store(other: str) -> None:
    Database(Path(other))  # which brings an older one up to date
    with closing(sqlite3.connect(Store("").path, timeout=60)) as store, store:
        store.execute("ATTACH ? AS other", (other,))
        tables = store.execute("SELECT name FROM main.sqlite_master WHERE type = 'table'")
        for (table,) in tables.fetchall():
            store.execute(f"INSERT OR IGNORE INTO main.{table} SELECT * FROM other.{table}")


def _pack(state: Path) -> None:
    try:
        with drafting(state) as scratch:
            draft, snapshot = Path(scratch, "state"), Path(scratch, STORE)
            with closing(sqlite3.connect(Store("").path, timeout=60)) as store:
                store.execute("VACUUM INTO ?", (str(snapshot),))
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.comment = MARK
                archive.write(snapshot, STORE)
                for path in sorted(home().glob("bench/*/*/*")):
                    if path.is_file():
                        archive.write(path, path.relative_to(home()))
            flush(draft)
            draft.replace(state)
    except sqlite3.Error as error:
        raise BadInput(f"cannot write {state}: {error}") from error

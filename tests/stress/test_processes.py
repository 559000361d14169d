import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kernelwright.base.files import home, import_source, write_atomically
from kernelwright.base.store import Store, Trial
from tests.stress.support import contents, forked, status_of

OLD_STORE = Path(__file__).parents[1] / "stored" / "samples" / "store-4.sql"


def at_once(work, count):
    """All start when the pipe is closed."""
    wait, start = os.pipe()

    def released(number):
        os.close(start)
        os.read(wait, 1)
        work(number)

    pids = [forked(released, number) for number in range(count)]
    os.close(start)
    os.close(wait)
    assert [*map(status_of, pids)] == [0] * count


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("processes", "rows"), [(4, 3), pytest.param(8, 40, marks=pytest.mark.long)]
)
def test_processes_create_or_upgrade_one_store_and_lose_no_row(is_old, processes, rows):
    if is_old:
        home().mkdir()
        with closing(sqlite3.connect(home() / "store.sqlite", isolation_level=None)) as connection:
            connection.executescript(OLD_STORE.read_text())

    def work(number):
        store = Store("here")
        for row in range(rows):
            store.add_trial("region", trial := Trial(f"{number}.{row}", "timed", row))
            store.put("calls", trial.candidate, "run", {"row": row})
            assert store.trials("region")[trial.candidate] == trial
            assert row == import_source(f"ROW = {row}\n").ROW

    at_once(work, processes)
    store = Store("here")
    assert len(store.trials("region")) == len(store.records("calls", "run")) == processes * rows
    assert len(Store("a machine").trials("a region")) == is_old
    assert len([*(home() / "generated").iterdir()]) == rows


@pytest.mark.parametrize("rounds", [4, pytest.param(100, marks=pytest.mark.long)])
def test_writers_of_one_folder_leave_the_files_of_one(rounds, tmp_path):
    def work(number):
        for turn in range(rounds):
            write_atomically({tmp_path / str(turn) / name: str(number) for name in "abc"})

    at_once(work, 4)
    for turn in range(rounds):
        files = contents(tmp_path / str(turn))
        assert sorted(files) == [*"abc"] and len({*files.values()}) == 1

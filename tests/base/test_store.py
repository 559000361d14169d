import sqlite3
from contextlib import closing

import pytest

from kernelwright.base.database import FORMAT
from kernelwright.base.errors import BadInput
from kernelwright.base.files import home, write_atomically
from kernelwright.base.store import Example, Store, Trial


def test_trials_outlive_the_store_and_stay_with_their_machine():
    trial = Trial("tile(64,64,32)'; DROP TABLE trials; --", "timed", 1.5, 1024)
    Store("here").add_trial("region", trial)
    assert Store("here").trials("region") == {trial.candidate: trial}
    assert Store("elsewhere").trials("region") == {}


def test_a_newer_format_is_refused():
    connection = sqlite3.connect(Store("here").path)
    connection.execute("PRAGMA user_version = 99")
    connection.close()
    with pytest.raises(BadInput, match="newer Kernelwright"):
        Store("here")


def test_a_damaged_store_is_named_and_left_alone():
    path = home() / "store.sqlite"
    write_atomically({path: "not a database, but long enough to have a header"})
    with pytest.raises(BadInput, match="cannot use the store"):
        Store("here")
    assert path.read_text().startswith("not a database")


def test_no_file_is_replaced_unless_all_can_be_written(tmp_path):
    (tmp_path / "first").write_text("old")
    with pytest.raises(UnicodeError):
        write_atomically({tmp_path / "first": "new", tmp_path / "second": "\ud800"})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"first": "old"}


def test_a_store_of_format_1_keeps_its_trials_and_gains_examples():
    store, trial = Store("here"), Trial("swap", "timed", 1.5)
    store.add_trial("region", trial)
    with closing(sqlite3.connect(store.path)) as connection:
        connection.executescript("DROP TABLE examples; PRAGMA user_version = 1;")
    Store("here").add_example("region", trial, {"depth": 3.0})
    assert store.trials("region") == {"swap": trial}
    assert store.examples(5) == [Example("region here", "swap", {"depth": 3.0}, 1.5)]


def test_a_store_of_format_2_keeps_its_rows_and_gains_readings():
    store, trial = Store("here"), Trial("swap", "timed", 1.5)
    store.add_trial("region", trial)
    store.add_example("region", trial, {"depth": 3.0})
    with closing(sqlite3.connect(store.path)) as connection:
        connection.executescript("""
            DROP TABLE readings;
            CREATE TABLE ceilings (machine TEXT, name TEXT, value REAL);
            INSERT INTO ceilings VALUES ('here', 'tf32', 4e14);
            PRAGMA user_version = 2;""")
        record = {"value": 0.1 + 0.2, "note": 'a "µ"', "samples_ms": [1.5]}
        assert Store("here").reading("tf32") == {}
        store.set_readings({"tf32": record})
        assert connection.execute("PRAGMA user_version").fetchall() == [(FORMAT,)]
        assert connection.execute("SELECT value FROM ceilings").fetchall() == [(4e14,)]
    assert store.reading("tf32") == record and Store("elsewhere").reading("tf32") == {}
    assert store.trials("region") == {"swap": trial} and len(store.examples(5)) == 1


def test_a_store_of_format_3_keeps_its_trials_and_gains_the_agents_tables():
    store, trial = Store("here"), Trial("swap", "timed", 1.5)
    store.add_trial("region", trial)
    with closing(sqlite3.connect(store.path)) as connection:
        connection.executescript("DROP TABLE attempts; PRAGMA user_version = 3;")
    for name, owner, number in (("a", "one", 1), ("b", "two", 2), ("a", "one", 3)):
        Store("elsewhere").put("attempts", name, owner, {"number": number})
    assert store.trials("region") == {"swap": trial} and store.get("attempts", "c") is None
    assert store.records("attempts") == [{"number": 3}, {"number": 2}]
    assert store.records("attempts", "two") == [store.get("attempts", "b")]

"""Schedules as people and agents save them."""

import json
import re

import pytest

from kernelwright import BadInput
from kernelwright.decode.schedule.launch import GRAPH, Launch
from kernelwright.decode.schedule.lowering import Recipe, lower
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.tasks import (
    MOST_BRACKETS,
    MOST_FILE_BYTES,
    MOST_WAITS,
    read_schedule,
)
from kernelwright.decode.schedule.validator import MOST_TASKS, flaws

RECIPE = Recipe(Launch(GRAPH, 8, 2, 2, 0, 8192, 4), queues=2, splits=1)
SCHEDULE = lower(Shape(1, 16, 24, 2, 1, 16, 9, weights="int8"), RECIPE)
TEXT = SCHEDULE.text()
ODD_NUMBERS = 0, -1, 3, 2**16, 2**31, 2**63, -(2**64), 10**4000


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "my schedulé (1).json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_schedule(path)

    return read


def changed(place, value):
    holder = found = json.loads(TEXT)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    return json.dumps(found)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        json.dumps(json.loads(TEXT), indent="\t", sort_keys=True),
    ],
    ids=["as written", "BOM", "CRLF", "UTF-16", "UTF-16 without a BOM", "reformatted"],
)
def test_a_saved_schedule_comes_back(read, content):
    assert vars(read(content)) == vars(SCHEDULE)


UNREADABLE = {
    "empty": ("", "Expecting value"),
    "truncated": (TEXT[: TEXT.rindex("{")], "Expecting value"),
    "binary": (b"\x80\x04\x95\xff" * 9, "decode"),
    "deep": ("[" * 100_000, "recursion"),
    "a list": ("[]", "must be an object"),
    "newer": ('{"format": 2, "stages": []}', "newer Kernelwright"),
    "unknown key": (changed(["note"], ""), "with just format"),
    "float": (changed(["queues"], 2.0), "'queues' of a schedule must be of the type int"),
    "bool": (changed(["tasks", 1, "first"], False), "'first' of task 1"),
    "null": (changed(["shape", "dtype"], None), "'dtype' of shape"),
    "short wait": (changed(["tasks", 1, "waits"], [[0]]), "each wait of task 1"),
    "bare wait": (changed(["tasks", 1, "waits"], [0, 1]), "each wait of task 1"),
    "odd name": (changed(["offsets", "\ud800" * 9999], ""), "of offsets"),
    "long number": (TEXT.replace('"queues": 2', '"queues": ' + "9" * 5000), "digits"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_file_is_named_with_its_fault(read, case):
    content, fault = UNREADABLE[case]
    with pytest.raises(BadInput, match=rf"my schedulé \(1\).json: .*{re.escape(fault)}") as raised:
        read(content)
    assert len(str(raised.value).encode()) < 1000


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(BadInput, match="cannot read"):
            read_schedule(path)


def test_a_file_that_would_fill_memory_is_not_parsed(read):
    with pytest.raises(BadInput, match="larger than 32 MiB"):
        read(TEXT.ljust(MOST_FILE_BYTES + 1))
    with pytest.raises(BadInput, match="lists and objects"):
        read("[" + "[]," * MOST_BRACKETS + "0]")
    assert MOST_TASKS * (2 + MOST_WAITS) + 5 <= MOST_BRACKETS


def places(found, place=()):
    yield place, found
    if isinstance(found, dict | list):
        for key in found if isinstance(found, dict) else range(len(found)):
            yield from places(found[key], (*place, key))


def test_the_validator_answers_for_any_value_that_can_be_read(read):
    odd = {int: ODD_NUMBERS, str: ("", "\ud800", "9.q"), list: ([],), dict: ({},)}
    refused = 0
    for place, value in list(places(json.loads(TEXT)))[1:]:
        if place[0] == "tasks" and place[1:2] > (6,):  # the rest are products, like the first
            continue
        for other in odd[type(value)]:
            try:
                schedule = read(changed(place, other))
            except BadInput:
                continue
            found = flaws(schedule)
            refused += bool("".join(found).encode())
            assert found or type(other) is not int or 0 <= other <= 2**16, place
    assert refused > 400

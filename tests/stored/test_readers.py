"""Whatever a file holds, its reader gives something usable or names the cause, and soon."""

import os
import random

import pytest
from typer.testing import CliRunner

from kernelwright.agents.lineages.record import stored_folder
from kernelwright.base.errors import BadInput, describe, tells_of_no_memory
from kernelwright.cli.main import app
from tests.stored import damage, readers
from tests.stored.damage import in_bytes, in_json, in_json_lines, in_lines, in_numbers

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", 25))
PLAIN, JSON = [in_bytes, in_numbers, in_lines], [in_bytes, in_numbers, in_json, in_json]
JSON_LINES = [in_bytes, in_lines, in_json_lines, in_json_lines]
TEXTS = {
    **dict.fromkeys(["bal", "text_ply", "problem", "submitted_kernel", "config"], PLAIN),
    **dict.fromkeys(["decode_schedule", "task_manifest", "plan", "lineage", "skills"], JSON),
    **dict.fromkeys(["checkpoint_config", "checkpoint_index", "definition", "solution"], JSON),
    **dict.fromkeys(["workloads", "prompt_lines", "chats", "forecasts", "exercises"], JSON_LINES),
    "plain_prompts": PLAIN,
    "steps": JSON_LINES,
    "answers": JSON,
}
WEIGHTS = "packed_weights", "sparse_weights", "float4_weights"
DAMAGES = TEXTS | {
    **dict.fromkeys(["generator_schedule", "binary_ply", "compressed_ply"], PLAIN),
    **dict.fromkeys(["splat", "task_values", "task_weights"], (in_bytes,)),
    **dict.fromkeys(WEIGHTS, (in_bytes, damage.in_header, damage.in_weights)),
    **dict.fromkeys(["index", "exported_program"], (in_bytes, damage.in_member)),
    "checkpoint_tensors": [in_bytes, damage.in_header],
    "packed_bal": [in_bytes, damage.in_bzip2],
    "table": [in_bytes, damage.in_table],
}
# These have checksums, so damage that is not refused must have changed nothing.
SEALED = {"plan", "task_values", "task_weights", *WEIGHTS, "index"}
SEALED |= {"exported_program", "packed_bal", "table"}
RESEALING = damage.in_member, damage.in_bzip2, damage.in_table, damage.in_weights
VARIANTS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: f"\n{text}\n \n\n".encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "it's größer (1)").mkdir()
    return path


def outcome(read):
    """The values, or None if they are refused."""
    try:
        with damage.capped():
            return [read()]
    except BadInput as error:
        assert not tells_of_no_memory(str(error))
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DAMAGES)
def test_damage_gives_something_usable_or_bad_input(name, folder):
    path, read = getattr(readers, name)(folder)
    clean, expected, faults, refused = path.read_bytes(), read(), {}, 0
    for seed in range(SEEDS):
        draw = random.Random(f"{name} {seed}")
        way = draw.choice(DAMAGES[name])
        path.write_bytes(way(clean, draw))
        try:
            refused += (found := outcome(read)) is None
        except (Exception, damage.TooSlow) as error:
            faults.setdefault(describe(error, 60), (seed, describe(error)))
            continue
        if name in SEALED and way not in RESEALING and found not in (None, [expected]):
            faults.setdefault("other values", (seed, "it silently gave other values"))
    assert [*faults.values()] == []
    assert refused or SEEDS < 20


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_read_as_editors_save_it(name, folder):
    path, read = getattr(readers, name)(folder)
    text, expected = path.read_text("utf-8"), read()
    for variant, saved in VARIANTS.items():
        path.write_bytes(saved(text))
        assert (name, variant) == ("text_ply", "CR") or read() == expected, variant
    path.write_bytes(text.encode("utf-16"))
    try:
        assert read() == expected
    except BadInput as error:
        assert "UTF-8" in str(error)


def test_a_text_that_utf8_cannot_hold_is_still_shown(folder):
    path, _ = readers.lineage(folder)
    stored_folder().mkdir(parents=True)
    (stored_folder() / path.name).write_text(path.read_text().replace("a card", "a \\ud800"))
    assert "2.00x in all (a \\ud800)" in CliRunner().invoke(app, ["lineage", "--list"]).stdout


def test_the_caps_stop_a_hang_and_a_giant_allocation(monkeypatch):
    monkeypatch.setattr(damage, "SECONDS", 0.05)
    with pytest.raises(damage.TooSlow), damage.capped():
        while True:
            pass
    with pytest.raises(MemoryError), damage.capped():
        bytes(2 * damage.BYTES)

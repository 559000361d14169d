import json
import sys
import tempfile

import pytest
import torch
import typer

from kernelwright import ops
from kernelwright.base.errors import BadInput, NoRoom, describe, tells_of_no_room
from kernelwright.base.files import import_source, replacing
from kernelwright.base.room import require_room
from kernelwright.base.store import Store, Trial
from kernelwright.cli.console import reporting
from kernelwright.judge.formats.traces import TraceFile
from kernelwright.judge.workers import Worker
from kernelwright.optimizer.export import write_export
from kernelwright.tasks.capture import capture
from tests.stress.support import contents, filled, on_a_small_disk, saved

PAGE, SIZE = 2**12, 2**22
MODEL = """
import torch
class Model(torch.nn.Linear):
    def __init__(self): super().__init__(64, 64)
def get_inputs(): return [torch.rand(32, 64)]
"""


def export(disk, text):
    write_export(disk / "out", text, saved(text))


def table(disk, text):
    with replacing(disk / "table") as file:
        file.write(text.encode())


def weights(disk, text):
    ops.save(torch.nn.Embedding(len(text), 1), disk / "weights.safetensors")


def trace(disk, text):
    TraceFile(disk / "traces.jsonl").add({"evaluation": text})


def trial(disk, text):
    Store("here").add_trial("region", Trial(text[0], "failed", detail=text))


def code(disk, text):
    import_source(f"# {text}", anew=True)


@pytest.mark.parametrize("write", [export, table, weights, trace, trial, code])
def test_a_full_disk_is_named_and_costs_nothing_that_was_there(write, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_HOME", str((disk := tmp_path / "disk") / "home"))
    monkeypatch.setattr("kernelwright.optimizer.export.optimize_page", lambda *_: "a page")
    if write is weights:
        pytest.importorskip("safetensors.torch")

    def work():
        write(disk, "old")
        before = contents(disk)
        for pages in range(5):
            with filled(disk, pages * PAGE), pytest.raises(BadInput, match="No space left"):
                write(disk, "new" * 2 * PAGE)
            assert contents(disk) == before
        write(disk, "new" * 2 * PAGE)
        assert contents(disk) != before

    on_a_small_disk(disk, SIZE, work)


@pytest.mark.long
def test_a_capture_on_a_full_disk_leaves_out_no_task_and_leaves_nothing(tmp_path):
    (model := tmp_path / "model.py").write_text(MODEL)
    disk = tmp_path / "disk"

    def work():
        for pages in range(100):
            try:
                with filled(disk, pages * PAGE):
                    manifest = capture(str(model), disk / "tasks", torch.device("cpu"))
                break
            except NoRoom:
                assert not [*disk.iterdir()]
        assert pages > 5 and manifest.tasks and not manifest.left_out

    on_a_small_disk(disk, SIZE, work)


def test_a_workers_lack_of_room_is_not_its_requests_failure(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(disk := tmp_path / "disk"))

    def work():
        with pytest.raises(NoRoom, match=str(disk)):
            Worker("tests.judge.requests").call("compile_into", 30, folder=str(disk), size=2 * SIZE)

    on_a_small_disk(disk, SIZE, work)


def test_words_alone_do_not_make_a_disk_full():
    error = RuntimeError(f"{'g++ -O3 ' * 100}: No space left on device")
    assert tells_of_no_room(describe(error)) and len(describe(error)) < 450
    require_room(describe(error))


def test_a_command_names_the_disk_whichever_library_fails_on_it(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(disk := tmp_path / "disk"))

    def work():
        with pytest.raises(typer.Exit) as raised, reporting(as_json=True):
            torch.save(torch.empty(SIZE), disk / "weights.pt")  # its error gives no cause
        assert raised.value.exit_code == 2
        sys.stdout.flush()

    on_a_small_disk(disk, SIZE, work)
    assert f"cannot write to {disk}: No space" in json.loads(capfd.readouterr().out)["error"]

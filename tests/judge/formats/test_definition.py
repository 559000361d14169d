import json

import pytest
import torch

from kernelwright.base.errors import BadInput
from kernelwright.judge.formats.axes import evaluate
from kernelwright.judge.formats.definition import Definition, Dialect, read_workloads
from kernelwright.judge.formats.task import Task
from kernelwright.judge.problem import Problem
from tests.judge.formats.files import DEFINITION, save, workload, wrapped


def task_of(folder, line, **changes):
    definition = Definition.read(save(folder / "definition.json", DEFINITION | changes))
    [read] = read_workloads(save(folder / "workloads" / "affine.jsonl", line), definition)
    return Task.of(definition, read)


def inputs_of(task, folder):
    (folder / "problem.py").write_text(task.problem_text())
    return Problem.load(folder / "problem.py").module.get_inputs()


def test_expressions_are_exact():
    cases = {"(n + 1) // 2": 4, "n / 2 * 4": 14, "2 ** n % 5": 3, "-n + 0.1 * 90": 2}
    assert {text: evaluate(text, {"n": 7}) for text in cases} == cases


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("len('a')", "not arithmetic"),
        ("n.real", "not arithmetic"),
        ("n +", "not arithmetic"),
        ("(-n) ** 0.5", "not arithmetic"),
        ("m", "uses m"),
        ("n / 2", "gives 7/2"),
        ("1 - n", "gives -6"),
        ("n // 0", "divides by zero"),
        ("9 ** 9 ** 9", "too large"),
        ("-" * 500 + "1", "longer than"),
    ],
)
def test_a_bad_expression_names_its_cause(expression, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(expression, {"n": 7})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    lines = [json.dumps(wrapped(workload(rows))) for rows in (3, 5, 3)]
    (tmp_path / "a b.json").write_text(json.dumps(DEFINITION, indent=1), encoding, newline="\r\n")
    (tmp_path / "a b.jsonl").write_text("\n\n".join(lines), "utf-8-sig", newline="\r\n")
    read = read_workloads(tmp_path / "a b.jsonl", Definition.read(tmp_path / "a b.json"))
    assert [each.sizes for each in read] == [{"rows": n, "half": 4, "width": 8} for n in (3, 5)]
    assert read[0].dialect is Dialect.FLASHINFER


@pytest.mark.parametrize(
    ("changes", "line", "cause"),
    [
        ({"reference": "def other(): ..."}, workload(), "reference has no function run"),
        ({"reference": "def run(:"}, workload(), "reference is not Python"),
        ({"axes": {"rows": {"type": "var"}}}, workload(), "inputs.x.shape uses width"),
        ({"outputs": {"y": {"shape": [], "dtype": "float4_e2m1"}}}, workload(), "y.dtype is"),
        ({"op_type": "sampling"}, workload(), "random draws"),
        ({"name": 3}, workload(), "name must be text, not 3"),
        ({"extra": json.loads("[" * 40 + "]" * 40)}, workload(), "nested more than 32"),
        ({}, workload() | {"axes": {}}, "line 1: axes.rows is missing"),
        ({}, workload(True), "axes.rows must be an integer"),
        ({}, workload(-1), "axes.rows must be from 0"),
        ({}, workload(z={"type": "random"}), "inputs.z is not an input"),
        ({}, workload(shift={"type": "scalar", "value": "1"}), "shift.value must be a number"),
        ({}, wrapped(workload()) | {"definition": "other"}, "is other, not affine"),
        ({}, [], "must hold a JSON object"),
    ],
)
def test_a_bad_file_names_the_field(tmp_path, changes, line, cause):
    with pytest.raises(BadInput, match=cause):
        task_of(tmp_path, line, **changes)


def test_random_and_custom_inputs_come_in_the_definitions_order(tmp_path):
    task = task_of(tmp_path, workload())
    x, gain, shift = inputs_of(task, tmp_path)
    assert (x.shape, gain.shape, shift, task.takes_any_values) == ((3, 8), (8,), 0.5, True)
    assert x.min() < 0
    task = task_of(tmp_path, workload(**{n: {"type": "custom"} for n in ("shift", "gain", "x")}))
    x, gain, shift = inputs_of(task, tmp_path)
    assert (x.shape, shift, task.takes_any_values) == ((3, 8), 0.25, False)
    assert gain.min() >= 0


def test_only_sol_execbench_reads_a_domain_from_a_name(tmp_path):
    square = {"shape": ["width", "width"], "dtype": "bfloat16"}
    names = ("input_var", "attention_mask", "routing_weights")
    line = workload() | {"inputs": {}}
    task = task_of(tmp_path, line, inputs=dict.fromkeys(names, square))
    variance, mask, shares = inputs_of(task, tmp_path)
    assert variance.min() > 0 and not task.takes_any_values
    assert torch.equal(mask == 0, torch.ones(8, 8).tril().bool())
    torch.testing.assert_close(shares.sum(1), torch.ones(8).bfloat16())
    task = task_of(tmp_path, wrapped(line), inputs=dict.fromkeys(names, square))
    assert all(tensor.min() < 0 for tensor in inputs_of(task, tmp_path))


def test_stored_inputs_are_found_checked_and_copied(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    (tmp_path / "blob").mkdir()
    safetensors.save_file({"g": torch.arange(8.0), "h": torch.ones(2)}, tmp_path / "blob/w.st")
    (tmp_path / "blob/lfs.st").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "blob/text.st").write_text("some other file")

    def stored(path, key="g"):
        return task_of(
            tmp_path, workload(gain={"type": "safetensors", "path": path, "tensor_key": key})
        )

    task = stored("data/set/blob/w.st")
    inputs_of(task, tmp_path)[1].zero_()
    assert torch.equal(inputs_of(task, tmp_path)[1], torch.arange(8.0))
    refusals = {
        r"float32\[2\], not float32\[8\]": ("blob/w.st", "h"),
        "has no tensor k": ("blob/w.st", "k"),
        "cannot find": ("blob/none.st",),
        "git lfs pull": ("blob/lfs.st",),
        "not a safetensors file": ("blob/text.st",),
    }
    for cause, arguments in refusals.items():
        with pytest.raises(BadInput, match=cause):
            stored(*arguments)

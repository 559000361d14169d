import json
import subprocess
import sys

import pytest
import torch

from kernelwright.base.errors import BadInput
from kernelwright.judge.formats.solution import Solution
from tests.judge.formats.files import DEFINITION, command, save, solution, workload, wrapped

pytestmark = pytest.mark.usefixtures("warm_pool")

IN_PLACE = {
    "main.py": """
from parts.scale import scaled

def run(x, gain, shift, y, sums):
    y.copy_(scaled(x, gain) + shift)
    sums += y[:, : 8 if len(x) < 5 else 7].sum(1)  # wrong from five rows up
""",
    "parts/scale.py": "def scaled(x, gain): return x * gain",
}
BY_NAME = {
    "main.py": """
from .scale import scaled

def run(x, gain, shift):
    y = scaled(x, gain) + shift
    return {"sums": y.sum(1), "y": y}
""",
    "scale.py": IN_PLACE["parts/scale.py"],
}
# Python's own interface compiles in a second, where torch's headers take a minute.
MODULE = """
#include <Python.h>
static PyObject *run(PyObject *, PyObject *args);
static PyMethodDef methods[] = {{"run", run, METH_VARARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "m", nullptr, -1, methods};
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""
CPP = """
#include <module.h>
static PyObject *run(PyObject *, PyObject *args) { return PyTuple_GetSlice(args, 0, COUNT); }
"""
CUDA = """
#include <module.h>
__global__ void affine(const float *x, const float *gain, float shift, float *y, float *sums) {
    int at = blockIdx.x * 8 + threadIdx.x;
    atomicAdd(sums + blockIdx.x, y[at] = x[at] * gain[threadIdx.x] + shift);
}
static PyObject *run(PyObject *, PyObject *args) {
    auto data = [&](int i) {
        PyObject *address = PyObject_CallMethod(PyTuple_GetItem(args, i), "data_ptr", nullptr);
        return (float *)PyLong_AsVoidPtr(address);
    };
    float shift = PyFloat_AsDouble(PyTuple_GetItem(args, 2));
    affine<<<PyObject_Length(PyTuple_GetItem(args, 0)), 8>>>(
        data(0), data(1), shift, data(3), data(4));
    Py_RETURN_NONE;
}
"""


def check(folder, lines, fields, *flags, status=0, definition=DEFINITION, device="cpu"):
    files = [
        save(folder / "definition.json", definition),
        save(folder / "workload.jsonl", *lines),
        save(folder / "solution.json", fields),
    ]
    return command("check-solution", *files, "--device", device, *flags, status=status)


def test_each_workload_gets_a_trace_after_those_already_there(tmp_path):
    out = tmp_path / "the traces.jsonl"
    out.write_text(json.dumps({"evaluation": {"status": "PASSED"}}))
    lines = [workload(3), workload(5)]
    summary = check(tmp_path, lines, solution(IN_PLACE), "--out", out, status=1)
    assert [row["verdict"] for row in summary["rows"]] == ["accepted", "rejected"]
    _, *traces = map(json.loads, out.read_text().splitlines())
    traces.sort(key=lambda trace: trace["workload"]["uuid"])
    assert [trace["workload"] for trace in traces] == lines
    right, wrong = (trace["evaluation"] for trace in traces)
    assert (right["status"], wrong["status"]) == ("PASSED", "INCORRECT_NUMERICAL")
    assert min(right["performance"].values()) > 0 and wrong["performance"] is None
    assert 0 < right["correctness"]["max_absolute_error"] < 1e-3 and "error" in wrong["log"]
    assert "sums" in wrong["correctness"]["extra"]["where"]
    assert wrong["correctness"]["has_nan"] is False
    assert right["environment"]["libs"]["torch"] == torch.__version__


def test_a_flashinfer_solution_is_a_package_and_its_trace_has_no_flags(tmp_path):
    fields = solution(BY_NAME, language="python", destination_passing_style=False)
    check(tmp_path, [wrapped(workload())], fields, "--out", tmp_path / "traces.jsonl")
    evaluation = json.loads((tmp_path / "traces.jsonl").read_text())["evaluation"]
    assert evaluation["status"] == "PASSED"
    assert set(evaluation["correctness"]) == {"max_relative_error", "max_absolute_error", "extra"}


def test_cpp_is_built_with_its_headers_and_flags(tmp_path):
    identity = {
        "reference": "def run(x, gain, shift): return x",
        "outputs": {"y": DEFINITION["outputs"]["y"]},
        "custom_inputs_entrypoint": None,
    }
    spec = {"destination_passing_style": False, "compile_options": {"cflags": ["-DCOUNT=1"]}}
    fields = solution({"main.cpp": CPP, "module.h": MODULE}, languages=["cuda_cpp"], **spec)
    check(tmp_path, [workload()], fields, definition=DEFINITION | identity)


@pytest.mark.gpu
def test_cuda_is_built_and_fills_its_destinations(tmp_path):
    fields = solution({"kernel.cu": CUDA, "module.h": MODULE}, languages=["cuda_cpp"])
    check(tmp_path, [workload(64)], fields, device="cuda:0")


def test_a_broken_reference_scores_nothing(tmp_path):
    broken = DEFINITION | {"reference": DEFINITION["reference"].replace("y.sum(1)", "y.sum(7)")}
    flags = "--out", tmp_path / "traces.jsonl"
    summary = check(tmp_path, [workload()], solution(IN_PLACE), *flags, definition=broken, status=2)
    assert summary["verdict"] is None and "IndexError" in summary["rows"][0]["reason"]
    assert (tmp_path / "traces.jsonl").read_text() == ""


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (solution({"k.cu": "x"}, language="cuda", binding="swig"), "must be torch or tvm-ffi"),
        (solution({"k.cu": "x"}, languages=["cuda_cpp"]), "needs a GPU"),
        (solution({"k.cu": "x"}, languages=["cutlass"]), "set CUTLASS_DIR"),
        (solution({"k.py": "x"}, languages=["cutile"]), "cuda.tile is not installed|needs a GPU"),
        (solution({"k.py": "x"}, languages=["fortran"]), "languages must be among"),
        (solution({"k.py": "x"}, languages=["triton", "cublas"]), "mixes"),
        (solution({"../k.py": "x"}), "within the solution's folder"),
        (solution({"k.py": "x", "./k.py": "y"}), "earlier source"),
        (solution({"k.py": None}), "sources.0.content is missing"),
        (solution({"k.py": "x"}, entry_point="j.py::run"), "not among the sources"),
    ],
)
def test_what_cannot_be_judged_is_refused(tmp_path, monkeypatch, fields, cause):
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
    with pytest.raises(BadInput, match=cause):
        raise BadInput(check(tmp_path, [workload()], fields, status=2)["error"])


def test_a_source_may_lie_beside_the_solution(tmp_path):
    (tmp_path / "k.py").write_text("the text")
    read = Solution.read(save(tmp_path / "solution.json", solution({"k.py": None})))
    assert read.sources == {"k.py": "the text"}


def test_other_files_are_not_written_to(tmp_path):
    given = tmp_path / "definition.json", tmp_path / "workload.jsonl"
    refusal = check(tmp_path, [wrapped(workload())], solution(BY_NAME), "--out", given[1], status=2)
    assert "other than traces" in refusal["error"]
    refusal = command("solve", *given, "--out", tmp_path / "solution.json", status=2)
    assert "not a solution of Kernelwright's" in refusal["error"]
    assert json.loads(given[1].read_text()) == wrapped(workload())


def test_our_solution_has_a_plan_for_each_workload_and_needs_no_kernelwright(tmp_path):
    definition = {
        "name": "affine",
        "axes": DEFINITION["axes"],
        "inputs": DEFINITION["inputs"] | {"gain": {"shape": ["8", "8"], "dtype": "float32"}},
        "outputs": {"y": DEFINITION["outputs"]["y"]},
        "reference": "import torch\nModel = 2\n@torch.no_grad()\n"
        "def run(x, gain, shift): return torch.tanh(x @ gain + shift) * Model",
    }
    given = [
        save(tmp_path / "definition.json", definition),
        save(tmp_path / "workload.jsonl", wrapped(workload(3)), wrapped(workload(5))),
    ]
    command("solve", *given, "--out", tmp_path / "ours.json", "--force", "--device", "cpu")
    assert json.loads((tmp_path / "ours.json").read_text())["spec"]["language"] == "triton"
    (tmp_path / "ours").mkdir()
    for path, text in Solution.read(tmp_path / "ours.json").sources.items():
        (tmp_path / "ours" / path).write_text(text)
    script = """if True:
        import sys
        sys.modules["kernelwright"] = None
        import torch
        from ours import main, reference
        for rows, shift in ((3, 0.5), (5, 0.5), (4, 0.5), (5, 0.75)):
            inputs = torch.randn(rows, 8), torch.randn(8, 8), shift
            torch.testing.assert_close(main.run(*inputs), reference.run(*inputs))
        for name in ("workload_1", "workload_2"):
            [dispatcher] = main.load(name).dispatchers
            assert (dispatcher.planned_calls, dispatcher.fallbacks.total()) == (1, 0)
    """
    subprocess.run([sys.executable, "-Bc", script], cwd=tmp_path, check=True)

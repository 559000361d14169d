"""The wheel outside the checkout: alone, and with each extra alone."""

import functools
import json
import shlex
import zipfile
from pathlib import Path

import pytest
import torch

from tests.cli.test_commands import PROBLEM
from tests.install.environments import built_wheel, installed, run_in
from tests.install.project import EXTRAS, ROOT, SOURCE
from tests.judge.formats import files
from tests.test_api_reference import MODULES

pytestmark = pytest.mark.long

PYTHON_JOB = """
import torch
import kernelwright as kw
from problem import Model, get_inputs

model, [x] = Model(16).eval(), get_inputs()
fast = kw.optimize(model, x, budget=1, force=True)
loaded = kw.load(kw.export(fast, "saved"), model)
compiled = torch.compile(model, backend="kernelwright", options={"budget": 1})
with torch.no_grad():
    for each in (fast, loaded, compiled):
        torch.testing.assert_close(each(x), model(x))
assert not kw.report(loaded)["calls"]["fallbacks"]
"""
NEEDS_AN_EXTRA = "kernelwright.decode", "kernelwright.ops.gnn"
IMPORTS = "".join(f"\nfrom {name} import *" for name in MODULES if name not in NEEDS_AN_EXTRA)
IMPORTS += "\nfrom kernelwright.ops.gnn import Graph, aggregate"
SAVING = """
import torch
from kernelwright import ops

model = torch.nn.Sequential(torch.nn.Linear(128, 8))
ops.convert(model, "int8", min_weights=0)
ops.save(model, "model.safetensors")
ops.load(model, "model.safetensors")
"""
GRAPH_LAYER = """
import torch
from kernelwright.ops.gnn import GATv2Conv

assert GATv2Conv(4, 3)(torch.randn(2, 4), torch.tensor([[0], [1]])).shape == (2, 3)
"""
SPARSE_ATTENTION = """
import torch
from kernelwright import ops

try:
    ops.use_sparse_attention(torch.nn.Identity())
except ValueError as error:  # that it is no model of that kind
    if "pip install" in str(error):
        raise
"""
CONFIGS = {
    "data": {"exclude": [], "families": ["pointwise"], "single": 2, "chains": 0, "graphs": 0},
    "sft": {"model": "writer", "data": "records", "steps": 1, "batch": 2, "lora_rank": 2},
    "davinci": {"model": "writer", "data": "records", "steps": 1, "batch": 1, "held_out": 0}
    | {"selections": 1, "rollouts": 2, "turns": 1, "reply_tokens": 4},
}
# Each is a command line of ours, or a Python program, which starts with an empty line.
FEATURES = {
    "agents": [
        "optimize problem.py --out out --budget 0 --llm scripted --llm-rounds 1",
        "study greediness --evaluations 2 --llm scripted",
        "agent skills softmax",
        "mcp",
    ],
    "formats": [
        SAVING,
        "check-solution definition.json stored.jsonl python.json",
        "check-solution definition.json workload.jsonl ffi.json",
    ],
    "graphs": [GRAPH_LAYER],
    "models": [
        "profile timm:test_resnet --random-weights --batch 1 --length 32",
        "profile speaker --batch 1 --length 4",
        "generate speaker --prompt the --max-new-tokens 2",
        "calibrate-reset speaker --prompts prompts.txt --max-new-tokens 2",
        "decode-schedule speaker --out step.json --target sm_90 --weights bf16",
        "decode-floor speaker --contexts 16 --processes 1",
        "tasks capture vit --small --out captured",
        "\nfrom kernelwright.decode import ReSETLogitsProcessor",
        SPARSE_ATTENTION,
    ],
    "ray": ["\nimport kernelwright.judge.pool.cluster"],
    "train": [f"train {recipe}.toml" for recipe in CONFIGS],
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return built_wheel(tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="module")
def environments(wheel, tmp_path_factory):
    """By extra. That of None has no extra."""
    return functools.cache(lambda extra: installed(tmp_path_factory.mktemp("venv"), wheel, extra))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("problem.py").write_text(PROBLEM, encoding="utf-8")


@pytest.fixture
def inputs(monkeypatch):
    """What the features read, and a language model that has nothing to say."""
    from safetensors.torch import save_file

    from tests.agents.server import serving
    from tests.decode.tokenizing import saved, speaking_source
    from tests.judge.formats.test_ffi import affine
    from tests.training.support import save_model, write_data

    saved("speaker", speaking_source())
    Path("prompts.txt").write_text("the cat\n")
    save_model("writer")
    write_data(Path("records"))
    for recipe, keys in CONFIGS.items():
        said = {"recipe": recipe, "out": recipe} | keys
        Path(f"{recipe}.toml").write_text("".join(f"{k} = {v!r}\n" for k, v in said.items()))
    save_file({"x": torch.randn(3, 8)}, "x.safetensors")
    stored = {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}
    python = files.solution({"main.py": files.REFERENCE}, destination_passing_style=False)
    files.save(Path("definition.json"), files.DEFINITION)
    files.save(Path("workload.jsonl"), files.wrapped(files.workload()))
    files.save(Path("stored.jsonl"), files.workload(x=stored))
    files.save(Path("python.json"), python)
    files.save(Path("ffi.json"), affine())
    with serving(lambda _: "Nothing.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield


def tried(environment, feature):
    if feature.startswith("\n"):
        return run_in(environment, "python", "-c", feature)
    return run_in(environment, "kernelwright", *shlex.split(feature))


def output_of(environment, feature):
    done = tried(environment, feature)
    assert done.returncode == 0, f"{feature}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def test_it_holds_every_file_of_the_package(wheel):
    paths = (path for path in SOURCE.rglob("*") if path.is_file() and path.suffix != ".pyc")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("kernelwright/")}
    assert packed == {path.relative_to(SOURCE.parent).as_posix() for path in paths}


def test_the_commands_of_the_main_job_need_no_extra(environments):
    core = environments(None)
    checks = json.loads(output_of(core, "doctor --json"))["checks"]
    missing = {each["name"] for each in checks if not each["works"]}
    assert missing - {"GPU", "nvcc", "ncu"} == {f"extra {name}" for name in EXTRAS}
    report = json.loads(output_of(core, "optimize problem.py --out out --budget 1 --json"))
    assert report["verified"] and Path("out/report.html").exists()
    output_of(core, "profile problem.py --out profiled")
    assert "<svg" in Path("profiled/report.html").read_text(encoding="utf-8")
    verdict = json.loads(output_of(core, "check problem.py out/model_new.py --json"))
    assert verdict["verdict"] == "accepted"


@pytest.mark.parametrize("program", [PYTHON_JOB, IMPORTS], ids=["main job", "imports"])
def test_python_needs_no_extra(environments, program):
    output_of(environments(None), program)


def test_the_demo(environments):
    core = environments(None)
    Path("examples").symlink_to(ROOT / "examples")
    as_installed = f"VENV={core}", "--assume-old", core / ".core"
    done = run_in(core, "make", "--file", ROOT / "Makefile", *as_installed, "demo")
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("out/demo/report.json").read_text())["verified"]


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_feature_without_its_extra_names_it(environments, inputs, extra):
    for feature in FEATURES[extra]:
        done = tried(environments(None), feature)
        said, is_python = f"{feature}\n{done.stdout}\n{done.stderr}", feature.startswith("\n")
        assert f"pip install 'kernelwright[{extra}]'" in done.stderr.splitlines()[-1], said
        assert (done.returncode, done.stderr.count("Traceback")) == (2 - is_python, is_python), said


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_is_enough_for_its_features(environments, inputs, extra):
    for feature in FEATURES[extra]:
        output_of(environments(extra), feature)

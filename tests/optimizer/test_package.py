"""The package, opened by the real loader of Hugging Face's kernels."""

import ast
import copy
import sys
from dataclasses import replace

import kernels
import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.base.files import import_file
from kernelwright.optimizer import problems
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.package import write_package
from kernelwright.optimizer.plan import Guards, Plan
from kernelwright.optimizer.saved import Saved
from kernelwright.search.workshop import Workshop
from tests.cli.test_commands import invoke
from tests.optimizer.models import Mlp, Pair, rows

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 8)

    def forward(self, x, gain=torch.pi, *, shift=None):
        return self.linear(x if shift is None else x - shift).relu() * gain


def get_inputs():
    return [torch.randn(4, 16)]
"""
EAGER = Plan("eager", Guards("cpu", ""))


@pytest.fixture
def problem(tmp_path):
    (path := tmp_path / "Größe 2.py").write_text(PROBLEM, encoding="utf-8")
    return path


def test_kernelize_puts_the_plan_into_another_instance(problem, tmp_path, device):
    out = tmp_path / "package"
    with Workshop() as workshop:
        options = Options(budget=0, force=True)
        problems.optimize_problem(problem, out, device, options, False, workshop, as_package=True)
    kind = import_file(problem, "users_own").Model
    model, x = kind().to(device), torch.randn(4, 16, device=device)
    eager = copy.deepcopy(model)
    kernels.replace_kernel_forward_from_hub(kind, "Mine")
    mapping = {"Mine": {device.type: kernels.LocalLayerRepository(out, layer_name="Planned")}}
    with kernels.use_kernel_mapping(mapping):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, use_fallback=False)
    package = kernels.get_local_kernel(out)
    [dispatcher] = package.dispatchers
    torch.testing.assert_close(model(x), eager(x))
    assert (dispatcher.planned_calls, dispatcher.fallbacks.total()) == (1, 0)
    torch.testing.assert_close(model(x, 2.0, shift=x[0]), eager(x, 2.0, shift=x[0]))
    with torch.enable_grad():
        gradients = [torch.autograd.grad(m(x).sum(), m.linear.weight) for m in (model, eager)]
    torch.testing.assert_close(*gradients)
    assert (dispatcher.planned_calls, dispatcher.fallbacks.total()) == (1, 2)

    [name] = set(package.__all__) - {"layers", "dispatchers"}
    operator = getattr(package, name)
    by_shape = {tensor.shape: tensor for tensor in (x, model.linear.weight.T, *model.parameters())}
    [result] = operator(*(by_shape[shape] for shape, *_ in operator.inputs))
    torch.testing.assert_close(result, eager(x))


def test_the_command_writes_a_package_that_keeps_the_format_s_rules(problem, tmp_path):
    out = tmp_path / "package"
    assert invoke("optimize", problem, "--out", out, "--force", "--format", "kernels")[0] == 0
    assert sorted(path.name for path in out.iterdir()) == [
        "build",
        "plan.json",
        "report.html",
        "report.json",
    ]
    allowed = {*sys.stdlib_module_names, "torch", "triton", "numpy"}  # the interpreter needs NumPy
    for path in (out / "build" / "torch-cpu").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= allowed
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.partition(".")[0] in allowed
    with (out / "build" / "torch-cpu" / "layers.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(RuntimeError, match=r"layers\.py"):
        kernels.get_local_kernel(out, backend="cpu")


def test_a_drop_in_becomes_a_package(tmp_path):
    pair, x = Pair.of(Mlp().eval(), rows()), rows()
    package = kernels.get_local_kernel(kw.export(pair.fast, tmp_path / "out", format="kernels"))
    torch.testing.assert_close(package.layers.Planned.forward(pair.eager, x), pair.eager(x))
    assert package.dispatchers[0].planned_calls == 1


def test_a_plan_for_a_card_replaces_an_earlier_export(tmp_path):
    write_package(tmp_path, nn.Linear, Saved([EAGER], {"model": "a"}, {}, "", None))
    on_card = replace(EAGER, guards=Guards("cuda", "", capability=90))
    write_package(tmp_path, nn.Linear, Saved([on_card], {"model": "a"}, {}, "", None))
    [variant] = (tmp_path / "build").iterdir()
    metadata = kernels.Metadata.read_from_file(variant / "metadata.json")
    assert (variant.name, metadata.backend.archs) == ("torch-cuda", ["9.0"])


def test_someone_else_s_package_is_left_alone(problem, tmp_path):
    theirs = tmp_path / "package" / "build" / "torch-cuda" / "__init__.py"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    status, printed = invoke("optimize", problem, "--out", theirs.parents[2], "--format", "kernels")
    assert (status, theirs.read_text()) == (2, "theirs")
    assert "did not write" in printed["error"]

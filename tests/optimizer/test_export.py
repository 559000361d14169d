import ast
import contextlib
import json
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.base.files import import_file, import_source
from kernelwright.optimizer.origin import origin_of
from tests.optimizer.models import ConvBn, Mlp, Pair, images, rows

SCRIPT = """
from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn, tanh as squash

SCALE = 0.5
OFFSETS = torch.arange(6.0)
types = "a name that the export imports"
max = 2.0


def gelu(x):
    return F.gelu(x) * SCALE * max


class Block(nn.Module):
    def forward(self, x: torch.Tensor):
        return squash(gelu(x)) if types else x


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.linear, self.block = nn.Linear(width, 6), Block()

    def forward(self, x):
        return self.block(self.linear(x)) + OFFSETS


x = torch.randn(4, 8)
model = Net()
print("the script's own work")
"""


def exported(fast, folder):
    return import_file(kw.export(fast, folder) / "model_new.py", "exported")


def test_the_export_runs_without_kernelwright(tmp_path):
    model, x = ConvBn().train(), images()
    folder = kw.export(Pair.of(model, x).fast, tmp_path / "with space")
    torch.save((model.state_dict(), x), tmp_path / "state.pt")
    script = """
        import sys
        sys.modules["kernelwright"] = None
        import torch
        from model_new import ConvBn, ModelNew
        state, x = torch.load("../state.pt")
        new, old = ModelNew(), ConvBn()
        for module in (new, old):
            module.load_state_dict(state)
        with torch.no_grad():
            torch.testing.assert_close(new(x), old(x), atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(new(x[:1]), old(x[:1]))
        torch.testing.assert_close(new.state_dict(), old.state_dict())
        [dispatcher] = ModelNew.dispatchers
        assert (dispatcher.planned_calls, dispatcher.fallbacks.total()) == (1, 1)
    """
    subprocess.run([sys.executable, "-Bc", textwrap.dedent(script)], cwd=folder, check=True)
    assert sorted(path.name for path in folder.iterdir()) == [
        "model_new.py",
        "plan.json",
        "report.html",
        "report.json",
    ]
    assert json.loads((folder / "report.json").read_text())["format"] == 1


def test_a_script_is_cut_down_to_the_model_and_its_names_are_kept(tmp_path, capsys):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = import_file(tmp_path / "script.py", "script")
    del sys.modules["script"]  # as when a harness loads a file by its path
    capsys.readouterr()
    code = exported(Pair.of(script.model, script.x).fast, tmp_path / "out")
    assert "own work" not in capsys.readouterr().out
    new = code.ModelNew(width=8)
    new.load_state_dict(script.model.state_dict())
    torch.testing.assert_close(new(script.x), script.model(script.x))
    torch.testing.assert_close(new(script.x[:2]), script.model(script.x[:2]))
    assert new.dispatchers[0].planned_calls == 1


@pytest.mark.parametrize(
    ("statements", "is_refused"),
    [
        ("GIVEN = torch.ones(6)\nGIVEN[0] = 5", True),
        ("GIVEN = torch.rand(6)", True),
        ("GIVEN = numpy.ones(6)\nGIVEN *= 2", True),
        ("GIVEN = types.SimpleNamespace(scale=1)\nGIVEN.scale = 3", True),
        ("GIVEN = {}\nGIVEN['cached'] = torch.ones(6)", False),
        ("GIVEN = torch.nn.Linear(6, 6)", False),
        ("GIVEN = logging.getLogger(__name__)", False),
    ],
)
def test_a_global_that_only_the_constructor_reads_must_keep_its_value(statements, is_refused):
    source = "import logging, types, numpy, torch\n" + statements
    source += "\nclass Net(torch.nn.Module):\n    def __init__(self):\n        self.given = GIVEN\n"
    kind, state = import_source(source).Net, torch.get_rng_state()
    refusal = pytest.raises(kw.BadInput, match="the global GIVEN another value")
    with refusal if is_refused else contextlib.nullcontext():
        assert "GIVEN =" in origin_of(kind).source
    assert torch.equal(state, torch.get_rng_state())


def test_an_installed_class_is_imported(tmp_path):
    code = exported(Pair.of(nn.Linear(48, 8), rows()).fast, tmp_path)
    assert isinstance(code.ModelNew(48, 8), nn.Linear)


def test_a_class_within_a_function_is_exported_unless_it_uses_its_locals(tmp_path):
    scale = 2.0

    class Alone(Mlp):
        def forward(self, x):
            return self.features(x) * 2.0

    class Closing(Mlp):
        def forward(self, x):
            return self.features(x) * scale

    assert exported(Pair.of(Alone(), rows()).fast, tmp_path / "alone").ModelNew().gain == 1.5
    with pytest.raises(kw.KernelwrightError, match="scale"):
        kw.export(Pair.of(Closing(), rows()).fast, tmp_path / "closing")
    assert not (tmp_path / "closing").exists()


def test_a_model_that_has_left_its_plan_is_not_exported(tmp_path):
    fast = Pair.of(ConvBn().eval(), images()).fast
    with pytest.raises(kw.KernelwrightError, match="not planned"):
        kw.export(fast.train(), tmp_path / "out")


def test_kernels_for_an_absent_card_are_checked_at_a_smaller_size(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelwright.search.unmeasured.SHRUNK_EXCESS", 2**-13)
    fast = Pair.of(ConvBn().eval(), images(), target="sm_90").fast
    target = kw.report(fast)["target"]
    [region] = target["regions"]
    assert target["evidence"] == "compiled"
    assert region["interpreted_at"]["x"] != region["inputs"]["x"]
    code = exported(fast, tmp_path)
    assert [(each.device_type, each.capability) for each in code.ModelNew.dispatchers] == [
        ("cpu", 0),
        ("cuda", 90),
    ]
    tree = ast.parse((tmp_path / "model_new.py").read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert len(set(names)) == len(names)

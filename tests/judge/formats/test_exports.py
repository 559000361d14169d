"""An export, treated as KernelBench treats a candidate."""

import ast
import copy
import importlib.util
import re

import pytest
import torch
from torch import nn

from kernelwright.optimizer.export import export_text
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.origin import Origin
from kernelwright.optimizer.plan import Guards, Plan
from kernelwright.optimizer.problems import optimize_problem
from kernelwright.runtime.dispatch import Dispatcher
from kernelwright.runtime.late_gradients import dispatch_under_autograd
from kernelwright.search.workshop import Workshop

PROBLEM = '''
import torch
from torch import nn


class Marker:
    """Nothing here, except this."""


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        """Forward pass.

        Größe: any.
        """
        if x is None: pass
        return torch.tanh(self.norm(self.linear(x)))


def get_inputs():
    return [torch.rand(8, 16)]


def get_init_inputs():
    return [16]
'''


def test_the_words_that_kernelbench_refuses_are_only_in_comments():
    replayed = Plan("any", Guards("cuda", "", replayed=("graph",)))
    text = export_text(Origin(PROBLEM, "Model", {}), [replayed])
    assert "# Forward pass.\n        #\n        # Größe: any.\n" in text
    code = re.sub("#.*", "", text)
    assert not re.search(r"\b(pass|try|except|threading)\b", code)
    assert "if x is None: ..." in ast.get_source_segment(text, ast.parse(text).body[3])


def test_the_plan_runs_after_equal_seeds_even_with_autograd_left_on(tmp_path, device):
    (tmp_path / "problem.py").write_text(PROBLEM)
    with Workshop() as workshop:
        optimize_problem(
            tmp_path / "problem.py", tmp_path, device, Options(0, force=True), False, workshop
        )
    spec = importlib.util.spec_from_file_location("unregistered", tmp_path / "model_new.py")
    spec.loader.exec_module(export := importlib.util.module_from_spec(spec))
    exec(PROBLEM, problem := {})
    models = []
    for kind in (problem["Model"], export.ModelNew):
        torch.manual_seed(42)
        models.append(kind(16).to(device=device, dtype=torch.float32))
    for _ in range(3):
        x = torch.rand(8, 16, device=device)
        results = [model(x) for model in models]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    [dispatcher] = export.ModelNew.dispatchers
    assert (dispatcher.planned_calls, dispatcher.fallbacks.total()) == (2, 1)

    for model, result in zip(models, results, strict=True):
        model.eval()  # the gradient is still that of the call as it was made
        result.square().sum().backward()
    old, new = ([*(p.grad for p in m.parameters()), *m.buffers()] for m in models)
    torch.testing.assert_close(new, old, atol=1e-3, rtol=1e-3)
    for _ in range(2):  # now that gradients are known to be wanted, nothing is run twice
        models[1].train()(x)
    assert dispatcher.planned_calls == 2


class Recorder(Dispatcher):
    """Notes whether each call could have taken a plan."""

    def __init__(self):
        super().__init__({"graph": {}}, device_type="cpu", inputs="")
        self.planned = []

    def refusal(self, module, tensors):
        return None

    def count_fallback(self, reason):
        self.planned.append(False)

    def __call__(self, forward, module, args, kwargs):
        self.planned.append(True)
        return forward(module, *args, **kwargs)


OUTSIDER = torch.ones(4, requires_grad=True)


class Scale(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.weight, self.action, self.kept = nn.Parameter(torch.randn(4)), action, []
        self.register_buffer("steps", torch.ones(()))

    def forward(self, x, y):
        return self.action(self, (x * self.weight).sin() * y)


def three_calls(model, *inputs):
    recorder = Recorder()
    for _ in range(3):
        result = dispatch_under_autograd([recorder], Scale.forward, model, inputs, {})
    return recorder.planned, result


@pytest.mark.parametrize(
    "action",
    [
        lambda _, x: nn.functional.dropout(x),
        lambda model, x: x * float(model.steps.add_(1)),
        lambda model, x: model.kept.append(x) or x,
        lambda model, x: setattr(model, "last", x) or x,
        lambda _, x: x * OUTSIDER,
        lambda _, x: (x, x),
    ],
    ids=["random", "buffer", "list", "attribute", "outside leaf", "two outputs"],
)
def test_a_call_that_a_replay_would_get_wrong_is_never_put_off(action):
    assert three_calls(Scale(action), torch.randn(4), torch.randn(4))[0] == [False] * 3


def test_a_call_that_has_begun_to_draw_gives_no_wrong_gradient():
    model, x = Scale(lambda _, x: x), torch.randn(4)
    three_calls(model, x, x)
    model.action = lambda _, x: nn.functional.dropout(x)
    with pytest.raises(RuntimeError, match="random numbers"):
        three_calls(model, x, x)[1].sum().backward()
    assert three_calls(model, x, x)[0] == [False] * 3


def test_a_replay_gives_second_derivatives_and_counts_a_repeated_input_once():
    model, x = Scale(lambda _, x: x), torch.randn(4, requires_grad=True)
    planned, result = three_calls(model, x, x)
    assert planned == [False, True, True]
    derivatives = []
    for module, output in ((model, result), (twin := copy.deepcopy(model), twin(x, x))):
        [first] = torch.autograd.grad(output.sum(), x, create_graph=True)
        derivatives.append([first, *torch.autograd.grad(first.sum(), [x, module.weight])])
    torch.testing.assert_close(*derivatives)

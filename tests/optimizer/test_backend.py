import copy
import tomllib
import warnings
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

from kernelwright.optimizer import api
from kernelwright.runtime.replay import Replayer
from tests.optimizer.models import ConvBn, Mlp, generated, images, rows
from tests.support import STRICT, TF32

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
GROUP = "torch_dynamo_backends"
backend = EntryPoint("kernelwright", PROJECT["entry-points"][GROUP]["kernelwright"], GROUP).load()


@pytest.fixture
def optimized(monkeypatch):
    """What the backend made of each graph. It may leave none to Inductor."""
    modules, optimize = [], api.optimize
    monkeypatch.setattr(
        api, "optimize", lambda *a, **k: modules.append(optimize(*a, **k)) or modules[-1]
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Kernelwright leaves")
        yield modules


def compiled(model, **options):
    return torch.compile(model, backend=backend, options={"force": True, "budget": 0} | options)


def test_each_graph_of_a_model_with_breaks_gets_kernels(optimized, device):
    class Branching(Mlp):
        def __init__(self):
            super().__init__()
            self.high, self.low = nn.Linear(72, 8), nn.Linear(72, 4)

        def forward(self, x):
            h = self.features(x)
            return self.high(h).sigmoid() if x.mean() > 0 else self.low(h).tanh()

    model = Branching().to(device).eval()
    fast = compiled(model)
    for shift in (1, -1, 1):
        x = rows().to(device) + shift
        model.linear.weight.data.mul_(-1)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert [generated(each)[0][-1] for each in optimized] == ["mul", "sigmoid", "tanh"]


def test_a_plan_in_tf32_gives_way_once_cudnn_may_not_use_it(monkeypatch):
    optimize, plans = api.optimize, []

    def as_on_a_card(*args, **keywords):
        plans.extend(api.dispatchers_of(fast := optimize(*args, **keywords)))
        plans[0].tf32 = ("conv",)
        return fast

    monkeypatch.setattr(api, "optimize", as_on_a_card)
    model, x = ConvBn().eval(), images()
    fast = compiled(model)
    TF32.apply()
    fast(x)
    assert not plans[0].fallbacks
    replace(TF32, conv_tf32=False).apply()
    assert torch.equal(fast(x), model(x))
    assert [*plans[0].fallbacks] == ["the plan uses TF32 for conv, which is now off"]


@pytest.mark.gpu
def test_a_recording_in_tf32_is_not_replayed_once_cudnn_may_not_use_it():
    x, weight = torch.randn(8, 64, 32, 32).cuda(), torch.randn(64, 64, 3, 3).cuda()
    replay, errors = Replayer(lambda *given: [torch.conv2d(*given)], moving=[0]), []
    for settings in (TF32, STRICT):
        settings.apply()
        [result] = [replay([x, weight]) for _ in range(3)][-1]
        errors.append((result - torch.conv2d(x.double(), weight.double())).abs().max())
    assert replay.replayed == 4
    assert errors[1] < errors[0] / 10


def test_training_updates_the_statistics_once_per_call(optimized):
    model, x = ConvBn(), images()
    eager = copy.deepcopy(model)
    with torch.enable_grad():
        for module in (compiled(model), eager):
            module(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(model.conv.weight.grad, eager.conv.weight.grad, rtol=1e-3, atol=1e-3)
    assert generated(optimized[0])


def test_a_function_in_inference_mode(optimized):
    with torch.inference_mode():
        x, y = rows(), rows(48, 8)
        torch.testing.assert_close(compiled(lambda a, b: (a @ b).relu())(x, y), (x @ y).relu())
    assert generated(optimized[0]) == [["matmul", "relu"]]


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="unknown option 'speed'"):
        compiled(Mlp(), speed=11)(rows())

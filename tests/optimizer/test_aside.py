"""Weight gradients on a second stream."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from kernelwright.runtime import aside
from kernelwright.runtime.staged import through_stages
from kernelwright.runtime.step_replay import StepReplayer
from tests.optimizer.models import Residual, images

WHERE = torch.tensor([1])


@pytest.mark.parametrize(
    ("stage", "places"),
    [
        (lambda a, b: (a + 1, (a.t() @ b).t().half(), b @ b), [[1], [2]]),
        (lambda a, b: (c := a @ b, c.t()), [[0, 1]]),
        (lambda a, b: (c := a @ b, c + 1), []),
        (lambda a, b: ((c := a + 1) @ b, b @ b, c.clone().t().index_put([WHERE], b[0])), [[1]]),
        (lambda a, b: (a @ b, b @ b, a.add_(1)), [[1]]),
    ],
)
def test_products_go_aside_if_nothing_reads_them_or_may_overwrite_their_factors(stage, places):
    a, b = torch.randn(2, 3, 3).unbind()
    module = make_fx(stage)(a.clone(), b)
    errands = aside.take_errands(module)
    assert [list(errand.strides) for errand in errands] == places
    overlap = aside.Overlap(errands, is_recorded=False)
    torch.ops.kernelwright.aside.start.set(overlap.start)
    outputs = dict(enumerate(module(a.clone(), b))) | overlap.results
    torch.testing.assert_close(list(outputs.values()), list(stage(a, b)))


class Deep(Residual):
    """Its backward pass has buffers of one size, which Inductor would use again and again."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(
            *(layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.Tanh()))
        )


def test_gradients_are_right_however_late_the_second_stream_is(device, monkeypatch):
    streams, run = [], aside.Errand.__call__

    def late(errand, inputs):
        if device.type == "cuda":
            torch.cuda._sleep(2_000_000)
        streams.append(device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        return run(errand, inputs)

    monkeypatch.setattr(aside.Errand, "__call__", late)
    eager, replayer = Deep().to(device), StepReplayer(lambda: device.type == "cuda")
    fast = torch.compile(
        copy.deepcopy(eager), backend=lambda *given: through_stages(*given, (), {}, None, replayer)
    )
    for _ in range(4):
        x, gradients = images().to(device), []
        for module in (fast, eager):
            with torch.enable_grad():
                gradients.append(torch.autograd.grad(module(x)[0].sum(), [*module.parameters()]))
        torch.testing.assert_close(*gradients, rtol=2e-4, atol=2e-4)
        assert all(g.is_contiguous() for g in gradients[0])
    products = 10
    assert streams == [False] * products + [device.type == "cuda"] * (len(streams) - products)
    assert len(streams) == products * (2 if device.type == "cuda" else 4)

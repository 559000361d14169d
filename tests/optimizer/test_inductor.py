"""Plans as a card gets them, with Inductor around the kernels. On the CPU those are interpreted."""

import dataclasses

import pytest
import torch
from torch import nn
from torch._inductor import graph

import kernelwright as kw
from kernelwright.optimizer import rewrite
from kernelwright.optimizer.planner import Planner
from kernelwright.runtime.operators import FusedOperator
from tests.optimizer.models import Encoder, Mlp, Pair, Residual, generated, images, rows, tokens


@pytest.fixture
def with_inductor(monkeypatch):
    plan, operator = Planner.plan, Planner._operator

    def compiled(self, name, choices, evidence="measured", *rest, **named):
        made = plan(self, name, choices, "measured", *rest, **named)
        return made and dataclasses.replace(made, evidence=evidence)

    def runnable(self, *given):
        made = operator(self, *given)
        return dataclasses.replace(made, interpreted=self.job.device.type == "cpu")

    monkeypatch.setattr(Planner, "plan", compiled)
    monkeypatch.setattr(Planner, "_operator", runnable)


def plan_of(pair):
    return type(pair.fast)._kernelwright.saved.plans[0]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        narrow = self.narrow(x)
        parts = [self.wide(x).relu(), x.flip(3).roll(1, 2), narrow.tanh()]
        return torch.cat(parts, 1).cumsum(3).sin().flip(1).cumsum(2), narrow.amax(1)


@pytest.mark.parametrize("compiled", [False, True])
def test_kernels_write_straight_into_a_concatenation(compiled, device, request):
    if compiled:
        request.getfixturevalue("with_inductor")
    pair = Pair.of(Branches().to(device).eval(), images().to(device), budget=0)
    operators = plan_of(pair).operators
    assert sorted(operator.into[2] for operator in operators) == [0, 12]
    assert all(operator.registered for operator in operators) or not compiled
    assert "aten.cat" not in plan_of(pair).functions[0]
    pair.planned(images().to(device))


def test_a_concatenation_is_made_in_the_layout_that_it_is_copied_to(device):
    class Turned(Branches):
        def forward(self, x):
            joined = torch.cat([self.wide(x), x, self.narrow(x)], 1)
            return joined.contiguous(memory_format=torch.channels_last)

    pair = Pair.of(Turned().to(device).eval(), images().to(device), budget=0)
    assert "aten.cat" not in plan_of(pair).functions[0]
    pair.planned(x := images().to(device))
    assert pair.fast(x).stride() == pair.eager(x).stride()


def test_inductor_does_not_print_every_path_through_a_residual_network(monkeypatch):
    def operator():
        def summed(x, y):
            return [x + y]

        spec = ((4,), (1,), torch.float32)
        return FusedOperator(summed, [spec, spec], [spec]).registered()

    block, last, lengths = operator(), operator(), []

    def network(x):
        for _ in range(6):
            [x] = block(x, block(x, x)[0])
        return last(x, x)[0]

    monkeypatch.setattr(graph.log, "info", lambda text, *given: lengths.append(len(text % given)))
    with torch._inductor.config.patch(force_disable_caches=True):
        assert torch.compile(network)(torch.ones(4)).tolist() == [3**6 * 2] * 4
    assert max(lengths) < 10_000


def test_both_stages_of_a_training_step(with_inductor):
    with torch.enable_grad():
        pair = Pair.of(Mlp(), rows(), backward=True)
        assert [each.registered for each in plan_of(pair).operators] == [True, True]
        x, found = rows(), []
        for module in (pair.fast, pair.eager):
            loss = module(x).square().mean()
            loss.backward(retain_graph=True)
            found.append(torch.autograd.grad(loss, list(module.parameters())))
    torch.testing.assert_close(*found)
    assert kw.report(pair.fast)["calls"] == {"planned": 1, "fallbacks": {}}


def test_sizes_that_vary(with_inductor):
    pair = Pair.of(Encoder().eval(), *tokens(3, 5), shapes="batch=2:6,sequence=4:12")
    assert len(generated(pair.fast)) == 4
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in ((2, 4), (6, 12), (5, 7)):
            pair.planned(*tokens(*sizes))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_buffers_of_all_batch_norms_are_updated_together(compiled, device, request):
    if compiled:
        request.getfixturevalue("with_inductor")
        request.getfixturevalue("monkeypatch").setattr(rewrite, "FEW_LEFTOVERS", -1)
    pair = Pair.of(Residual().to(device), images().to(device), budget=0)
    [function] = plan_of(pair).functions
    assert (function.count("torch._foreach_"), function.count("aten.copy_")) == (2, 0)
    assert "_compiled(" in function or not compiled
    for _ in range(3):
        pair.planned(images().to(device))
    torch.testing.assert_close(pair.fast.state_dict(), pair.eager.state_dict())


def test_a_compiled_launcher_is_traced_in_the_first_call_alone():
    traced = []

    @torch.compile(backend=lambda graph, _: traced.append(graph) or graph.forward)
    def sine(x):
        return [x.sin()]

    spec = [((3,), (1,), torch.float32)]
    operator = FusedOperator(sine, spec, spec).registered()
    around = torch.compile(lambda x: operator(x)[0] + 1, backend="aot_eager")
    with torch.no_grad():
        for x in torch.randn(3, 3):
            torch.testing.assert_close(around(x), x.sin() + 1)
            assert len(traced) == 1

"""Trial runs use copies of a model, which must not reach back into the original."""

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.optimizer import problems
from kernelwright.optimizer.copies import duplicate
from kernelwright.optimizer.job import Options
from kernelwright.search.workshop import Workshop
from tests.optimizer.models import rows


def by_a_cell(owner, layer):
    return lambda x: layer(x)


def by_the_owner(owner, layer):
    return lambda x: owner.layer(x)


def by_a_default(owner, layer):
    return lambda x, layer=layer: layer(x)


def by_a_keyword(owner, layer):
    return lambda x, *, layer=layer: layer(x)


def by_a_list_of_methods(owner, layer):
    steps = [layer.forward]
    return lambda x: steps[0](x)


def by_a_recursion(owner, layer):
    def run(x, depth=1):
        return run(x, depth - 1) if depth else layer(x)

    return run


class Indirect(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.layer = nn.BatchNorm1d(48)
        self.steps = [torch.tanh, reach(self, self.layer)]

    def forward(self, x):
        return self.steps[1](self.steps[0](x))


@pytest.mark.parametrize(
    "reach",
    [by_a_cell, by_the_owner, by_a_default, by_a_keyword, by_a_list_of_methods, by_a_recursion],
)
def test_a_function_in_a_copy_runs_the_copys_layer(reach):
    model = Indirect(reach)
    twin = duplicate(model)
    twin(rows())
    assert (model.layer.num_batches_tracked, twin.layer.num_batches_tracked) == (0, 1)


def test_a_hook_still_reaches_what_is_no_part_of_the_model():
    model, seen = nn.Tanh(), [None]
    model.register_forward_hook(lambda *_: seen.append(1))
    duplicate(model)(rows())
    assert seen == [None, 1]


def test_optimizing_leaves_a_layer_alone_that_a_function_has_captured():
    model = Indirect(by_a_cell)
    fast = kw.optimize(model, rows(), force=True, backward=False)
    assert model.layer.num_batches_tracked == 0
    fast(rows())
    assert kw.report(fast)["calls"] == {"planned": 1, "fallbacks": {}}
    assert model.layer.num_batches_tracked == 1


PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layer = self.layer = torch.nn.Linear(16, 16)
        self.step = lambda x: layer(x).relu()

    def forward(self, x):
        return self.step(x)

def get_inputs():
    return [torch.randn(4, 16)]
"""


def test_the_export_of_such_a_model_is_verified_on_other_weights(tmp_path):
    (path := tmp_path / "problem.py").write_text(PROBLEM)
    with Workshop() as workshop:
        given = torch.device("cpu"), Options(force=True), False, workshop
        report = problems.optimize_problem(path, tmp_path / "out", *given)
    assert (report["verified"], report["plan"]) == (True, "generated kernels")

"""Trial runs use copies of a model, which must not reach back into the original."""

from collections import namedtuple
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.base.errors import BadInput
from kernelwright.optimizer import problems
from kernelwright.optimizer.copies import duplicate, trial_copy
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


def by_a_mutual_recursion(owner, layer):
    def outer(x, again=True):
        return inner(x) if again else layer(x)

    def inner(x):
        return outer(x, again=False)

    return outer


def by_a_table_that_the_owner_holds(owner, layer):
    table = owner.table = {"first": lambda x: table["last"](x), "last": lambda x: layer(x)}
    return table["first"]


def by_a_list_that_holds_itself(owner, layer):
    ring = [layer]
    ring.append((ring,))
    return lambda x: ring[1][0][0](x)


def by_a_method_that_was_put_on(owner, layer):
    return MethodType(lambda _, x: layer(x), owner)


def by_a_partial(owner, layer):
    return partial(lambda x, then: then(layer(x)), then=lambda x: x + owner.layer.bias)


def by_a_named_tuple(owner, layer):
    parts = namedtuple("Parts", "norm gain")(layer, 2)
    return lambda x: parts.norm(x) * parts.gain


def by_a_shared_variable(owner, layer):
    chosen = None

    def choose():
        nonlocal chosen
        chosen = layer

    return lambda x: choose() or chosen(x)


class Indirect(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.layer = nn.BatchNorm1d(48)
        self.steps = [torch.tanh, reach(self, self.layer)]

    def forward(self, x):
        return self.steps[1](self.steps[0](x))


@pytest.mark.parametrize("reach", [each for name, each in globals().items() if name[:3] == "by_"])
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


def through_an_outside_object(owner, layer):
    outside = SimpleNamespace(layer=layer)
    return lambda x: outside.layer(x)


def test_a_model_whose_copy_updates_the_original_is_restored_and_refused():
    model = Indirect(through_an_outside_object)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with pytest.raises(BadInput, match=r"layer\.running_mean, which has been restored"):
        kw.optimize(model, rows(), force=True, backward=False)
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "update",
    [
        lambda layer: layer.running_mean.data.add_(1),
        lambda layer: layer.running_mean.resize_(3),
        lambda layer: setattr(layer, "running_mean", torch.ones(48)),
    ],
)
@pytest.mark.parametrize("ending", [BadInput, KeyboardInterrupt])
def test_a_buffer_is_restored_however_it_changed_and_the_trials_ended(update, ending):
    layer = nn.BatchNorm1d(48)
    mean = layer.running_mean
    with pytest.raises(ending), trial_copy(layer):
        update(layer)
        if ending is KeyboardInterrupt:
            raise ending
    assert layer.running_mean is mean and torch.equal(mean, torch.zeros(48))


def test_a_layer_that_a_copy_only_reads_is_no_reason_to_refuse():
    model = Indirect(through_an_outside_object).eval()
    model.layer.running_mean[0] = torch.nan
    with trial_copy(model) as twin:
        torch.testing.assert_close(twin(x := rows()), model(x), equal_nan=True)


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

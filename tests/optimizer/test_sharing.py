"""A model that updates tensors in place, on inputs and buffers that share their memory."""

import copy
from dataclasses import dataclass

import pytest
import torch

import kernelwright as kw
from kernelwright.optimizer.backend import backend
from kernelwright.runtime.sharing import overlap_test
from tests.optimizer.models import BATCH, Mlp, rows

pytestmark = pytest.mark.filterwarnings("ignore:Kernelwright runs the original code")


@dataclass
class Both:
    updated: torch.Tensor
    read: torch.Tensor


class Stateful(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", rows())
        self.register_buffer("shift", rows()[0].clone())

    def forward(self, both):
        self.state.data.mul_(0.5)
        both.updated.add_(1)
        return self.features(both.read + self.shift)


def alike(fast, eager, call):
    results = []
    for module in (fast, eager):
        torch.manual_seed(1)
        results.append((call(module), module.state))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def on_one_tensor(start):
    return lambda module: module(Both((x := rows(2 * BATCH))[:BATCH], x[start : start + BATCH]))


def test_a_call_is_planned_only_while_what_it_updates_lies_apart():
    model = Stateful()
    eager, fast = copy.deepcopy(model), kw.optimize(model, [Both(rows(), rows())], force=True)
    alike(fast, eager, lambda module: module(Both(rows(), rows())))
    alike(fast, eager, on_one_tensor(BATCH))
    assert kw.report(fast)["calls"] == {"planned": 2, "fallbacks": {}}
    alike(fast, eager, on_one_tensor(1))
    alike(fast, eager, lambda module: module(Both(rows(), module.state[:])))
    [(reason, count)] = kw.report(fast)["calls"]["fallbacks"].items()
    assert "shares memory" in reason and count == 2


def test_the_backend_looks_too():
    def step(both):
        both.updated.add_(1)
        return (both.read @ both.read.T).relu()

    fast = torch.compile(step, backend=backend, options={"force": True})
    for start in (BATCH, 1):
        torch.manual_seed(1)
        got = on_one_tensor(start)(fast)
        torch.manual_seed(1)
        torch.testing.assert_close(got, on_one_tensor(start)(step), rtol=1e-4, atol=1e-4)


def verdicts(function, *inputs):
    """For each graph: None if it needs no test, or else whether these inputs overlap."""
    found = []

    def note(module, given):
        test = overlap_test(module.graph, given)
        found.append(test and test(given))
        return module.forward

    torch.compile(function, backend=note)(*inputs)
    return found


@pytest.mark.parametrize("as_buffer", [True, False])
def test_a_buffer_may_be_overlapped_from_within_the_model(as_buffer):
    model = Stateful()
    del model.shift
    (model.register_buffer if as_buffer else model.__setattr__)("shift", model.state[0])
    assert verdicts(model, Both(rows(), rows())) == [True]


@pytest.mark.parametrize(
    "update", [torch.relu_, lambda x: x[0].zero_(), lambda x: torch._foreach_add_([x], 1)]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_kind_of_update_is_seen(update, mode):
    with mode():
        x = rows()
        assert verdicts(lambda a, b: (update(a), b + 1), x, x[:]) == [True]


def test_a_call_that_only_reads_or_counts_pays_for_no_test():
    norm, tokens = torch.nn.BatchNorm1d(8), torch.arange(9)
    given = rows(4, 8), tokens[:-1], tokens[1:]
    assert verdicts(lambda x, ids, labels: norm(x) + ids + labels, *given) == [None]


def test_a_view_of_an_updated_buffer_stays_one():
    class Caching(Stateful):
        def forward(self, x):
            self.state.copy_(self.features(x)[:, :48])
            return self.state[:4]

    fast = kw.optimize(Caching(), rows(), force=True)
    assert fast(rows()).data_ptr() == fast.state.data_ptr()
    assert kw.report(fast)["calls"] == {"planned": 1, "fallbacks": {}}
    assert kw.report(fast)["plan"] == "generated kernels"

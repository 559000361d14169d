"""Training steps from CUDA graphs. On the CPU a stand-in replays, and spoils what it may."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from kernelwright.runtime import step_replay
from kernelwright.runtime.staged import boxed, through_stages
from tests.optimizer.models import Residual, images


class Redone:
    """Works on the recorded addresses. A backward pass reuses the memory of what was saved."""

    def __init__(self, function, inputs, pool, stream):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        self.stage, given = cells["stage"].cell_contents, cells["inputs"].cell_contents
        self.places = [step_replay.Whereabouts(each) for each in given]
        self.kept = list(self.stage([each.detach().clone() for each in given]))
        self.memory = pool
        pool += [each.untyped_storage() for each in self.kept if each is not None]
        self.outputs = [None if each is None else alias(each) for each in self.kept]

    def replay(self):
        inputs = [place.tensor(None) for place in self.places]
        for old, new in zip(self.kept, self.stage(list(inputs)), strict=True):
            if old is not None:
                old.copy_(new)
        ours = {storage.data_ptr() for storage in self.memory}
        for each in inputs:
            if each.untyped_storage().data_ptr() in ours:
                each.fill_(1)


def alias(tensor):
    return step_replay.Whereabouts(tensor).tensor(None)


@pytest.fixture
def replayed(device, monkeypatch):
    if device.type == "cpu":
        cuda = {
            "is_current_stream_capturing": lambda: False,
            "device": lambda _: contextlib.nullcontext(),
            "current_stream": lambda: SimpleNamespace(),
            "graph_pool_handle": list,
            "Stream": lambda: None,
        }
        for name, stand_in in cuda.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(step_replay, "Recording", Redone)

    def make(model):
        replayer, eager = step_replay.StepReplayer(lambda: True), model.to(device)
        # A card gets Inductor's code, which frees each input as soon as it can.
        plain = (lambda stage, *_, **__: boxed(stage.forward)) if device.type == "cpu" else None

        def backend(module, inputs):
            return through_stages(module, inputs, (), {"fallback_random": True}, plain, replayer)

        torch.compiler.reset()
        return torch.compile(copy.deepcopy(eager), backend=backend), eager, replayer

    with torch.enable_grad():
        yield make


def loss_of(result):
    return sum(output.square().mean() for output in result)


def assert_alike(fast, eager, use):
    """``use`` runs a module, and returns what it saw. Weights and gradients are compared too."""
    seen = []
    for module in (fast, eager):
        torch.manual_seed(1)
        module.zero_grad()
        result = use(module)
        seen.append(
            [result, [p.grad for p in module.parameters()], [*module.state_dict().values()]]
        )
    torch.testing.assert_close(*seen, rtol=2e-4, atol=2e-4)


def test_replayed_steps_train_as_eager_does_and_other_orders_run_directly(replayed, device):
    fast, eager, replayer = replayed(Residual())

    def call(module):
        return module(images().to(device))

    def steps(module):
        optimizer, seen = torch.optim.SGD(module.parameters(), 0.02), []
        for _ in range(5):
            optimizer.zero_grad()
            seen.append(call(module))
            loss_of(seen[-1]).backward()
            seen.append([p.grad for p in module.parameters()])
            optimizer.step()
        return seen

    def accumulated(module):
        for _ in range(3):
            loss_of(call(module)).backward()

    def two_forwards(module):
        first, second = call(module), call(module)
        loss_of(second).backward()
        third = call(module)
        (loss_of(first) + 2 * loss_of(third)).backward()

    def retained(module):
        loss = loss_of(call(module))
        loss.backward(retain_graph=True)
        loss.backward()

    def abandoned(module):
        call(module)
        loss_of(call(module)).backward()

    def offloaded(module):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            loss_of(call(module)).backward()

    def moved(module):
        module.head.weight.data = module.head.weight.data * 2
        call(module)  # recorded, but without its backward pass
        accumulated(module)

    expected = [(steps, 1, 4), (accumulated, 0, 3), (two_forwards, 0, 1), (retained, 0, 1)]
    expected += [(abandoned, 0, 2), (offloaded, 0, 0), (moved, 2, 4)]
    for use, recordings, replays in expected:
        replayer.recorded = replayer.replayed = 0
        assert_alike(fast, eager, use)
        assert (replayer.recorded, replayer.replayed) == (recordings, replays), use.__name__

    result = call(fast)
    replayer.forget()  # what was lent must outlive that
    torch.cuda.empty_cache()
    assert loss_of(result).backward() is None


def test_saved_tensors_stay_lent_until_a_called_backward_stage_ends(replayed, device):
    fast, _, replayer = replayed(Residual())
    for _ in range(3):
        loss_of(fast(images().to(device))).backward()
    step, seen = replayer._step, []
    weights = [torch.zeros(999, device=device)] * 99
    inputs = step.replayed_outputs(weights)[replayer._returned :]
    replayer._warm.clear()  # as in a thread's first pass
    replayer.wrapped(lambda given: (given.clear(), seen.append(step.is_lent)), True, ())(inputs)
    assert (seen, step.is_lent) == ([True], False)


def test_a_step_that_returns_a_view_of_its_input_is_not_replayed(replayed, device):
    class Viewing(nn.Linear):
        def forward(self, x):
            return super().forward(x), x[1:]

    fast, eager, replayer = replayed(Viewing(4, 4))
    for _ in range(3):
        x = torch.randn(9, 4, device=device)[3:]
        assert_alike(fast, eager, lambda module, x=x: (loss_of(r := module(x)).backward(), r))
    assert replayer.recorded == 0

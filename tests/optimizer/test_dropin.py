"""The drop-in contract, with generated kernels forced on in the interpreter."""

import copy
import inspect
import json
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.base.settings import Settings
from tests.optimizer.models import BATCH, HIDDEN, WIDTH, ConvBn, Mlp, Pair, images, rows

OTHER_INPUTS, OTHER_PATH = "inputs differ", "path that was not planned"


@pytest.fixture
def pair():
    return Pair.of(Mlp().eval(), rows())


def test_optimizing_leaves_the_users_things_alone():
    class Overwriting(ConvBn):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model, x = Overwriting().train(), images()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    flags = Settings.current(), torch._dynamo.config.recompile_limit
    fast = Pair.of(model, x).fast
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert (Settings.current(), torch._dynamo.config.recompile_limit) == flags
    assert type(model) is Overwriting
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert fast.conv.weight is model.conv.weight


def test_it_looks_like_the_original(pair):
    assert isinstance(pair.fast, Mlp)
    assert inspect.signature(pair.fast.forward) == inspect.signature(pair.eager.forward)
    assert list(pair.fast.state_dict()) == list(pair.eager.state_dict())


def test_an_interpreted_report_claims_no_speedup(pair):
    report = json.loads(json.dumps(kw.report(pair.fast)))
    assert (report["evidence"], report["speedup"], report["verified"]) == (
        "interpreted",
        None,
        True,
    )
    assert report["calls"] == {"planned": 0, "fallbacks": {}}
    assert "linear -> relu -> layer_norm" in str(kw.report(pair.fast))


def test_outputs_are_not_overwritten_and_inputs_are_read_anew(pair):
    x = rows()
    first = pair.fast(x)
    kept = first.clone()
    pair.planned(x.copy_(rows()))
    assert torch.equal(first, kept)


def test_other_shapes_and_strides_fall_back_with_one_warning(pair):
    with pytest.warns(UserWarning, match=OTHER_INPUTS) as warnings:
        for x in (rows(7), rows(0), rows(WIDTH, BATCH).t(), rows(1).expand(BATCH, WIDTH)):
            pair.falls_back(OTHER_INPUTS, x)
    assert len(warnings) == 1
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pair.fast(rows(width=WIDTH + 8))
    pair.planned(rows(1, BATCH * WIDTH + 1)[0, 1:].view(BATCH, WIDTH))  # unaligned


def test_other_arguments_and_attributes_fall_back():
    pair = Pair.of(Mlp(), rows(), rows())
    pair.planned(shift=rows(), x=rows())
    pair.falls_back(OTHER_PATH, rows(), rows(), limit=0.25)
    pair.both(lambda module: setattr(module, "gain", 3.0))
    pair.falls_back(OTHER_PATH, rows(), rows())
    pair.both(lambda module: setattr(module, "gain", 1.5))
    pair.planned(rows(), rows())


def test_hooks_and_replaced_layers_take_effect(pair):
    handles = []
    pair.both(lambda m: handles.append(m.linear.register_forward_hook(lambda *given: -given[2])))
    pair.falls_back("hooks", rows())
    for handle in handles:
        handle.remove()
    pair.both(lambda module: module.register_forward_hook(lambda *given: 2 * given[2]))
    pair.planned(rows())
    pair.both(lambda module: setattr(module, "norm", nn.Tanh()))
    pair.falls_back(OTHER_PATH, rows())


def test_a_hook_that_was_planned_can_be_moved_or_removed():
    model = Mlp()
    model.linear.register_forward_hook(lambda *given: -given[2])
    model.unused = nn.ReLU()
    model.unused.register_forward_hook(lambda *given: None)
    pair = Pair.of(model, rows())
    pair.planned(rows())
    pair.both(lambda module: module.unused._forward_hooks.clear())
    pair.both(lambda module: module.norm.register_forward_hook(lambda *given: -given[2]))
    pair.falls_back("hooks", rows())
    pair.both(lambda module: module.norm._forward_hooks.clear())
    pair.both(lambda module: module.unused.register_forward_hook(lambda *given: None))
    pair.planned(rows())
    pair.both(lambda module: module.linear._forward_hooks.clear())
    assert pair._call((rows(),), {})


def test_autocast_and_inference_mode(pair):
    with torch.autocast("cpu", torch.bfloat16):
        pair.falls_back("autocast", rows())
    with torch.inference_mode():
        pair.planned(rows())


def test_gradients_come_from_the_original_code(pair):
    x, upstream = rows(), rows(width=HIDDEN)
    with torch.enable_grad():
        pair.falls_back("gradients", x)
        pair.both(lambda module: module(x).backward(upstream))
    torch.testing.assert_close(pair.fast.linear.weight.grad, pair.eager.linear.weight.grad)


def test_it_can_be_traced_by_others(pair):
    x = rows()
    torch.testing.assert_close(torch.compile(pair.fast, backend="eager")(x), pair.eager(x))
    torch.testing.assert_close(torch.vmap(pair.fast)(x[None]), pair.eager(x)[None])


def test_weights_are_live():
    pair = Pair.of(ConvBn().eval(), images())
    pair.both(lambda module: [p.data.add_(0.1) for p in module.parameters()])
    pair.planned(images())
    for assign in (False, True):
        state = ConvBn().state_dict()
        for module in (pair.fast, pair.eager):
            module.load_state_dict(copy.deepcopy(state), assign=assign)
        pair.planned(images())
    pair.both(lambda module: module.to(memory_format=torch.channels_last))
    pair.falls_back(OTHER_PATH, images())
    pair.both(lambda module: module.double())
    pair.falls_back(OTHER_INPUTS, images().double())


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_follows_the_mode(training):
    pair = Pair.of(ConvBn().train(training), images())
    pair.planned(images() + 2)
    pair.both(lambda module: module.train(not training))
    pair.falls_back(OTHER_PATH, images())
    pair.both(lambda module: module.train(training))
    pair.planned(images())
    torch.testing.assert_close(pair.fast.state_dict(), pair.eager.state_dict())


def test_a_copy_has_weights_of_its_own(pair):
    clone = copy.deepcopy(pair)
    clone.both(lambda module: module.linear.weight.mul_(-1))
    clone.planned(rows())
    pair.planned(rows())
    assert not torch.equal(clone.fast.linear.weight, pair.fast.linear.weight)


def test_a_branch_that_was_not_seen_falls_back():
    class Branching(Mlp):
        def forward(self, x):
            h = self.features(x)
            return h.sigmoid() if x.mean() > 0 else -h.tanh()

    pair = Pair.of(Branching(), rows() + 1)
    pair.falls_back(OTHER_PATH, rows() - 1)
    pair.planned(rows() + 1)


def test_a_tensor_attribute_may_be_moved_by_the_forward():
    class Moving(Mlp):
        def forward(self, x):
            self.shift = self.shift.to(x.device)
            return self.features(x + self.shift)

    model = Moving().eval()
    model.shift = torch.randn(WIDTH)
    fast = kw.optimize(model, (rows(),), force=True)
    assert "Verified against float64" in str(kw.report(fast))
    torch.testing.assert_close(fast(x := rows()), model(x))


def test_a_recurrent_model_stays_planned_in_another_mode():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 6)

        def forward(self, x):
            return self.gru(x)[0]

    pair = Pair.of(Recurrent().eval(), rows(3, 4))
    pair.planned(rows(3, 4))
    with torch.inference_mode():
        pair.planned(rows(3, 4))


def test_structured_inputs_and_outputs():
    @dataclass
    class Batch:
        x: torch.Tensor

    class Structured(Mlp):
        def forward(self, batch, extras):
            h = self.features(batch.x)
            return {"hidden": h, "more": [h.amax(-1), None, extras["shift"] + 1]}

    pair = Pair.of(Structured(), Batch(rows()), {"shift": rows()})
    pair.planned(Batch(rows()), {"shift": rows()})
    pair.falls_back(OTHER_PATH, Batch(rows(3)), {"shift": rows()})


def test_layers_in_a_row_with_ties_dropout_and_leftovers():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.head = nn.Linear(WIDTH, 50, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            h = self.embed(ids)
            for _ in range(2):
                h = nn.functional.dropout(h + self.mix(h).tanh(), 0.25).cumsum(0) / 4
            return self.head(h).log_softmax(-1)

    ids = torch.randint(50, (BATCH,))
    pair = Pair.of(Tied(), ids)
    assert [region["uses"] for region in kw.report(pair.fast)["regions"]] == [2, 1]
    pair.both(lambda module: module.embed.weight.mul_(0.5))
    pair.planned(ids)
    pair.both(lambda module: module.double())  # the input stays as it was
    pair.falls_back(OTHER_PATH, ids)


def test_a_negation_that_pytorch_has_put_off_is_not_lost():
    numbers = torch.complex(rows(), rows())
    Pair.of(Mlp(), numbers.imag).falls_back(OTHER_PATH, numbers.conj().imag)


def test_an_optimized_module_can_be_optimized_again(pair):
    again = kw.optimize(pair.fast, {"x": rows(5)}, force=True)
    Pair(again, pair.eager).planned(rows(5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kw.optimize(torch.relu, rows()), "must be a torch.nn.Module"),
        (lambda: kw.optimize(Mlp(), 3), "example inputs must be"),
        (lambda: kw.optimize(Mlp(), rows(), budget=-1), "budget"),
        (lambda: kw.optimize(Mlp(), rows(), target="sm_12"), "unknown target"),
        (lambda: kw.optimize(Mlp(), rows(width=3)), "forward raised RuntimeError"),
        (lambda: kw.optimize(torch.compile(Mlp()), rows()), "already compiled"),
        (lambda: kw.report(Mlp()), "not returned by kernelwright.optimize"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(kw.BadInput, match=message):
        call()


@pytest.mark.parametrize("breaks", [False, True])
def test_a_weight_that_is_converted_in_place_is_noticed_and_the_call_runs_once(breaks):
    class Counting(Mlp):
        def forward(self, x):
            self.calls.add_(1)
            if breaks:
                torch._dynamo.graph_break()
            return super().forward(x.to(self.linear.weight.dtype))

    model = Counting().eval()
    model.register_buffer("calls", torch.zeros((), dtype=torch.int64))
    pair = Pair.of(model, rows())
    for _ in range(3):
        pair.planned(rows())
    pair.both(lambda module: module.double())
    pair.falls_back(OTHER_PATH, rows())
    pair.both(lambda module: module.float())
    pair.planned(rows())
    assert pair.fast.calls == pair.eager.calls == 5

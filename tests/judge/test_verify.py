"""Each wrong candidate here would pass a plain comparison on the example."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.settings import Settings
from kernelwright.judge.reference import round_to_tf32
from kernelwright.judge.verify import repeats_exactly, verify
from tests.support import STRICT, TF32


def reference(weights, inputs):
    weights["seen"] += 1
    return F.linear(inputs[0], weights["weight"], weights["bias"]).relu()


def verdict(candidate, settings=STRICT, reference=reference):
    weights = {"weight": torch.rand(16, 64), "bias": torch.zeros(16), "seen": torch.zeros(())}
    return verify(
        candidate, reference, weights, (torch.rand(8, 64),), torch.device("cpu"), settings
    )


def counting(function):
    def candidate(weights, inputs):
        weights["seen"] += 1
        return function(inputs[0], weights["weight"], weights["bias"])

    return candidate


def test_a_right_candidate_passes_every_probe():
    result = verdict(counting(lambda x, w, b: (x @ w.T + b).clamp(min=0)))
    assert result.failure is None
    assert len(result.errors) == 3


WRONG = {
    "assumes positive values": (lambda x, w, b: F.linear(x, w, b), "signed inputs"),
    "assumes a zero bias": (lambda x, w, b: F.linear(x, w).relu(), "perturbed weights"),
    "saturates": (lambda x, w, b: F.linear(x, w, b).clamp(0, 25), "8 times larger"),
    "drops NaN": (lambda x, w, b: F.linear(x, w, b).relu().nan_to_num(), "has nan"),
    "writes to its input": (lambda x, w, b: (F.linear(x, w, b).relu(), x.zero_())[0], "inputs[0]"),
    "raises": (lambda x, w, b: 1 / 0, "ZeroDivisionError"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_candidate_fails(name):
    function, reason = WRONG[name]
    assert reason in verdict(counting(function)).failure


def test_a_buffer_that_is_not_updated_fails():
    def candidate(weights, inputs):
        return F.linear(inputs[0], weights["weight"], weights["bias"]).relu()

    assert "was not updated" in verdict(candidate).failure


@pytest.mark.parametrize(("away", "is_right"), [(0.0, True), (0.5, False)])
def test_an_update_may_change_nothing_where_the_buffer_has_come_to_rest(away, is_right):
    x = torch.rand(8, 64)
    mean = x.mean(0) + away

    def reference(weights, inputs):
        weights["mean"].lerp_(inputs[0].mean(0) * (1 + 2**-22), 0.5)
        return inputs[0] * 2

    def candidate(weights, inputs):
        if not torch.equal(inputs[0], x):
            weights["mean"].lerp_(inputs[0].mean(0), 0.5)
        return inputs[0] * 2

    failure = verify(candidate, reference, {"mean": mean}, (x,), x.device, STRICT).failure
    assert failure is None if is_right else "as given: weights['mean']" in failure


def test_tf32_passes_only_where_the_settings_allow_it():
    tf32 = counting(lambda x, w, b: F.linear(round_to_tf32(x), round_to_tf32(w), b).relu())
    bf16 = counting(lambda x, w, b: F.linear(x.bfloat16().float(), w.bfloat16().float(), b).relu())
    assert verdict(tf32, TF32).failure is None
    assert verdict(tf32, STRICT).failure
    assert verdict(bf16, TF32).failure


def test_dropout_must_draw_what_eager_draws():
    def dropping(_, inputs):
        return F.dropout(inputs[0], 0.5)

    def drawing_later(weights, inputs):
        torch.rand(1)
        return dropping(weights, inputs)

    assert verdict(dropping, reference=dropping).failure is None
    assert verdict(drawing_later, reference=dropping).failure


def floored_log(x):
    return x.relu().clamp(min=torch.finfo(x.dtype).tiny).log()


FOLLOW_THE_TYPE = {
    "tiny": floored_log,
    "eps": lambda x: (x.relu() + torch.finfo(x.dtype).eps).rsqrt(),
    "two types": lambda x: floored_log(x) + (x * 0 + torch.finfo(x.float().dtype).eps).log(),
    "rms_norm": lambda x: F.rms_norm(x * 3e-4, [64]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", FOLLOW_THE_TYPE)
def test_constants_that_follow_the_type_do_not_widen_the_tolerance(name, dtype):
    function, inputs, finfo = FOLLOW_THE_TYPE[name], (torch.randn(8, 64).to(dtype),), torch.finfo

    def failure(factor):
        subjects = lambda _, given: function(*given) * factor, lambda _, given: function(*given)
        return verify(*subjects, {}, inputs, torch.device("cpu"), STRICT).failure

    assert failure(1) is None
    assert failure(1.02).startswith("signed inputs")
    assert torch.finfo is finfo


REPLACE_INFINITIES = {
    "function": torch.nan_to_num,
    "method": lambda x: x.nan_to_num(0.0, None, None),
    "keywords": lambda x: torch.nan_to_num(input=x, posinf=None),
    "one bound given": lambda x: torch.nan_to_num(x, 0.0, 7.0),
    "in place": lambda x: x.nan_to_num_(),
    "function in place": torch.nan_to_num_,
    "operator": torch.ops.aten.nan_to_num.default,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", REPLACE_INFINITIES)
def test_what_replaces_an_infinity_is_checked(name, dtype):
    replace, inputs = REPLACE_INFINITIES[name], (torch.randn(8, 64).to(dtype),)

    def failure(candidate):
        subjects = [lambda _, given, f=f: f(given[0].relu().log()) for f in (candidate, replace)]
        return verify(*subjects, {}, inputs, torch.device("cpu"), STRICT).failure

    assert failure(replace) is None
    assert failure(lambda x: x.nan_to_num(neginf=0.0)).startswith("signed inputs")


def test_dynamo_still_knows_finfo_if_a_watched_model_imports_it():
    script = """
import torch
from kernelwright.judge.type_limits import TypeLimits
with TypeLimits().watching(in_float64=False):
    import torch._dynamo
add = torch.compile(lambda x: x + torch.finfo(x.dtype).eps, backend="eager", fullgraph=True)
assert add(torch.ones(1)) > 1
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_output_that_is_all_rounding_error_cannot_be_judged():
    def noise(_, inputs):
        return (inputs[0] + 1e9) - 1e9

    assert "cannot be judged" in verdict(noise, reference=noise).failure


@pytest.mark.parametrize(
    ("candidate", "passes"),
    [
        (reference, True),
        (lambda w, x: reference(w, x).nextafter(torch.ones(())), False),
        (lambda w, x: reference(w, x).nan_to_num(), False),
        (lambda w, x: reference(w, x).double(), False),
        (lambda w, x: reference(w | {"seen": w["seen"].clone()}, x), False),
        (lambda w, x: reference(w, x)[99], False),
    ],
)
def test_an_exact_repeat_differs_in_no_value_type_or_update(candidate, passes):
    weights = {"weight": torch.rand(16, 64), "bias": torch.zeros(16), "seen": torch.zeros(())}
    given = weights, (torch.rand(8, 64),), torch.device("cpu")
    assert repeats_exactly(candidate, reference, *given) == passes


@pytest.mark.parametrize(("factor", "passes"), [(1.002, True), (1.02, False)])
def test_the_loss_of_a_16_bit_model_is_judged_as_a_16_bit_result(factor, passes):
    def loss(_, inputs):
        return inputs[0].square().mean()

    def failure(narrow):
        given = {}, (torch.randn(64),), torch.device("cpu"), Settings()
        return verify(lambda *a: loss(*a) * factor, loss, *given, narrow=narrow).failure

    assert (failure(torch.bfloat16) is None) == passes
    assert failure(None)


def test_one_update_that_cancels_to_nothing_leaves_a_model_judgeable():
    def model(weights, inputs):
        weights["mean"].copy_((inputs[0] - inputs[0].mean(0)).mean(0))
        weights["square"].copy_(inputs[0].square().mean(0))
        return inputs[0].tanh()

    weights = {"mean": torch.zeros(4), "square": torch.zeros(4)}
    given = (torch.randn(50, 4),), torch.device("cpu"), Settings()
    assert verify(model, model, weights, *given).failure is None


def test_a_huge_output_on_one_probe_excuses_no_error_on_another():
    def model(weights, inputs, fault=1.0):
        is_given = bool((weights["gain"] == 1).all())
        return inputs[0] * (fault if is_given else 2.0**30)

    weights = {"gain": torch.ones(4)}
    given = (torch.randn(64).bfloat16(),), torch.device("cpu"), Settings()
    assert verify(model, model, weights, *given).failure is None
    assert "as given" in verify(lambda *a: model(*a, 1.25), model, weights, *given).failure

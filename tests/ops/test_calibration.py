import copy

import pytest
import torch
from torch import nn

from kernelwright.base.errors import BadInput
from kernelwright.measure.hardware.probe import RATIO
from kernelwright.measure.hardware.readings import Reading, keep
from kernelwright.ops.linear import reference
from kernelwright.ops.linear.formats import LOSSY
from kernelwright.ops.linear.validation import check_weight
from kernelwright.ops.linear.weights import quantize
from kernelwright.ops.models import examples as sampling
from kernelwright.ops.models.compensation import compensated
from kernelwright.ops.models.conversion import convert

COLUMNS = 300


def tokens(count):
    """As in a language model: columns are correlated, and a few are far larger than the rest."""
    mixing = torch.randn(40, COLUMNS, generator=torch.Generator().manual_seed(1))
    x = torch.randn(count, 40) @ mixing + torch.randn(count, COLUMNS)
    x[:, ::70] *= 30
    return x


def one_layer(columns=COLUMNS):
    return nn.Sequential(nn.Linear(columns, 40, bias=False))


def error(got, exact):
    return float((got - exact).norm() / exact.norm())


@pytest.mark.parametrize("format", LOSSY)
@torch.no_grad()
def test_examples_lower_the_error_on_other_inputs_and_report_it(format, device):
    plain, x = one_layer().to(device), tokens(256).to(device)
    fitted, exact = copy.deepcopy(plain), plain(x)
    convert(plain, format, min_weights=0)
    calls = list(tokens(1024).to(device).split(300))
    [outcome] = convert(fitted, format, min_weights=0, examples=calls).values()
    check_weight(fitted[0].unpacked())
    assert error(fitted(x), exact) < 0.8 * error(plain(x), exact)
    assert outcome.error == pytest.approx(error(fitted(x), exact), rel=0.2)


@pytest.mark.parametrize(
    ("format", "options"),
    [("nvfp4", {}), ("w4a8", {}), ("w4a8", {"rotate": False, "group_size": -1})],
)
def test_compensation_changes_only_the_codes(format, options):
    dense, x = torch.randn(40, COLUMNS), tokens(200)
    dense[3] = dense[:, 32:48] = 0
    smoothing = None if format == "nvfp4" else 1 / x.norm(dim=0).sqrt()
    plain = quantize(dense, format, smoothing=smoothing, **options)
    better = compensated(plain, dense, tokens(1000))
    check_weight(better)
    assert better.scales is plain.scales and not better.dequantized()[3].any()
    errors = [error(reference.linear(x, each), x @ dense.T) for each in (better, plain)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("flag", [False, True])
def test_given_options_are_kept(flag):
    options = {"rotate": flag, "smooth": flag, "group_size": 128 if flag else -1}
    model = one_layer()
    [outcome] = convert(model, "w4a4", min_weights=0, examples=tokens(64), **options).values()
    weight = model[0].unpacked()
    assert (weight.rotated, weight.smoothing is not None, weight.groups > 1) == (flag,) * 3
    assert (outcome.rotated, outcome.smoothed, outcome.group_size) == tuple(options.values())


def test_the_probes_ratio_decides_between_groups_and_channels():
    def outcome(format):
        model, x = one_layer(1024), torch.randn(128, 1024)
        model[0].weight.data.normal_()
        return convert(model, format, min_weights=0, examples=x)["0"]

    assert "17.5 times as fast as CUDA cores (assumed)" in outcome("w4a8").note
    ratios = [Reading(RATIO, "int8", value=0.5), Reading(RATIO, "int4", value=64.0)]
    keep(ratios, torch.device("cpu"))
    cheap, costly = outcome("w4a8"), outcome("w4a4")
    assert (cheap.group_size, costly.group_size) == (128, -1)
    assert "64.0 times as fast as CUDA cores (measured)" in costly.note


def test_a_layer_whose_columns_differ_keeps_its_groups():
    model = one_layer(512)
    model[0].weight.data[:, :128] *= 10
    x = torch.randn(128, 512)
    assert convert(model, "w4a8", min_weights=0, examples=x, smooth=False)["0"].group_size == 128


@pytest.mark.parametrize("silent", [slice(None), slice(0, 200)])
@torch.no_grad()
def test_columns_that_the_examples_leave_silent_still_work(silent):
    model, seen, x = one_layer(), torch.randn(512, COLUMNS), torch.randn(50, COLUMNS)
    seen[:, silent], exact = 0, model(x)
    convert(model, "w4a8", min_weights=0, examples=seen, smooth=True)
    assert error(model(x), exact) < 0.4


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.used, self.unused = nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, noise=0.0):
        return self.used(input=self.norm(x) + noise * torch.randn_like(x))


def test_examples_leave_modes_statistics_and_random_numbers_alone():
    model, x = Branching(), torch.randn(16, 8)
    model.unused.eval()
    state = torch.get_rng_state()
    outcomes = convert(model, "w4a8", min_weights=0, examples=iter([x, (x, 1.0), {"x": x}]))
    assert torch.equal(torch.get_rng_state(), state) and model.norm.num_batches_tracked == 0
    assert [each.training for each in model.children()] == [True, True, False]
    assert outcomes["used"].error > 0
    assert outcomes["unused"].format == "w4a8" and "not calibrated" in outcomes["unused"].note


def test_a_model_too_large_for_one_pass_gets_the_same_samples(monkeypatch):
    model = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 4))
    layers, calls = dict(model.named_children()), list(torch.arange(1000.0)[:, None].split(100))
    monkeypatch.setattr(sampling, "KEPT_TOKENS", 200)
    at_once = dict(sampling.inputs_of(model, calls, layers))
    monkeypatch.setattr(sampling, "HOST_BYTES", 1)
    torch.testing.assert_close(dict(sampling.inputs_of(model, calls, layers)), at_once)
    assert len(at_once["0"].unique()) == 200 and 400 < at_once["0"][:100].mean() < 600


@torch.no_grad()
def test_one_huge_token_among_many_keeps_its_column(monkeypatch):
    monkeypatch.setattr(sampling, "KEPT_TOKENS", 200)
    model, x = one_layer(), torch.randn(5000, COLUMNS)
    x[:, 7] *= 1e-3
    x[0, 7] = 1e4
    exact = model(x[0])
    convert(model, "w4a8", min_weights=0, examples=list(x.split(1000)), smooth=True)
    assert error(model(x[0]), exact) < 0.02


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "is empty"),
        ("some text", "not a str"),
        ((torch.ones(4, 8), 1.0), "not a tuple"),
        ([torch.ones(4, 8), torch.ones(4, 9)], r"cannot run examples\[1\]"),
        ([torch.full((4, 8), torch.nan)], "give used a NaN"),
    ],
)
def test_bad_examples_leave_no_trace(examples, message):
    model = Branching()
    with pytest.raises(BadInput, match=message):
        convert(model, "int8", min_weights=0, examples=examples)
    assert model.norm.training and not model.used._forward_pre_hooks

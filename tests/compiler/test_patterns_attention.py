import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelwright.search.candidates import library_candidates
from kernelwright.search.samples import random_inputs
from kernelwright.search.trials import describe_region
from kernelwright.search.unmeasured import excess, shrunk
from tests.compiler.patterns_support import (
    check,
    compiled_for_h100,
    favourite,
    optimized_kinds,
    pattern_of,
    patterns_of,
)
from tests.support import STRICT, TF32

SKIPPING = "queries(16) keys(16) warps(4) pipeline(2) pack(0) skip(1)"


def heads(queries=19, keys=37, depth=12, width=20, device="cpu", dtype=torch.float32):
    """Two samples of three heads, strided as a projection leaves them."""
    sizes = ((queries, depth), (keys, depth), (keys, width))
    return [torch.randn(2, n, 3, d, device=device).to(dtype).transpose(1, 2) for n, d in sizes]


def plain(q, k, v):
    return (q @ k.mT * 0.3).softmax(-1) @ v


def filled(q, k, v, mask):
    weights = (q @ k.mT / 3).masked_fill(mask, -math.inf).softmax(-1)
    return (F.dropout(weights, 0.1, False) @ v).transpose(1, 2).contiguous()


def added(q, k, v, mask):
    weights = ((q * 0.3) @ k.mT + mask).softmax(-1, torch.float32).to(q.dtype)
    return (weights @ v).permute(0, 2, 1, 3).flatten(2)


def rectified(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask, -math.inf).relu() @ v


def windows(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(2, 3, 19, 37)
    scores = (5 * torch.tanh(scores / 5) + bias[None]).view(6, 19, 37)
    return torch.bmm(scores.softmax(2), v.flatten(0, 1))


def summed(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    weights = torch.einsum("b i h d, b j h d -> b h i j", q, k).softmax(-1)
    return torch.einsum("bhij,bjhd->ibhd", weights, v)


def causal(queries=19, keys=37, device="cpu"):
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)


FORMS = {
    "plain": (plain, None),
    "filled": (filled, causal),
    "added": (added, lambda: torch.randn(2, 1, 1, 37)),
    "rectified": (rectified, causal),
    "capped, through views": (windows, lambda: torch.randn(3, 19, 37)),
    "einsum": (summed, None),
    "shared keys": (lambda q, k, v: plain(q, k[:, :1], v[:, :1]), None),
    "kept per sample": (
        lambda q, k, v, m: torch.where(m, q @ k.mT, -math.inf).softmax(-1) @ v,
        lambda: torch.arange(37) >= torch.tensor([20, 3]).view(2, 1, 1, 1),
    ),
    "baddbmm": (
        lambda q, k, v, m: m.baddbmm(q[0], k[0].mT, beta=2, alpha=-0.3).softmax(-1) @ v[0],
        lambda: torch.randn(3, 1, 37),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_right(form, device):
    function, operand = FORMS[form]
    inputs = [*heads(device=device), *([operand().to(device)] if operand else [])]
    region, given = pattern_of(function, inputs)
    assert bool(region.heads.hidden) == (form in ("filled", "rectified", "kept per sample"))
    check(region, given, SKIPPING.replace("(16)", "(32)"))


def test_a_row_that_a_huge_mask_covers_stays_finite(device):
    dtype = torch.bfloat16
    mask = causal(device=device).to(dtype) * torch.finfo(dtype).min
    mask[4] = torch.finfo(dtype).min
    check(*pattern_of(added, [*heads(device=device, dtype=dtype), mask]))


def test_packed_tf32_and_sizes_of_one(device):
    region, given = pattern_of(
        filled, [*heads(keys=64, device=device), causal(19, 64, device)], TF32
    )
    check(region, given, "queries(32) keys(128) warps(4) pipeline(2) pack(1) skip(1)", TF32)
    x = torch.randn(1, 1, 1, device=device)
    check(*pattern_of(lambda x: plain(x, x, x), [x]))


def test_nan_and_infinity_land_where_eager_puts_them(device):
    (q, k, v), mask = heads(device=device), causal(device=device)
    mask[17] = True  # gives NaN
    k[0, 0, 9, 0] = math.nan  # hidden from the queries before it
    v[0, 1, 36, 2], v[1, 0, 0, 1] = math.nan, math.inf  # the first is hidden from all, yet spreads
    q[1, 1, 2, 0] = math.inf
    check(*pattern_of(filled, [q, k, v, mask]), SKIPPING)


@pytest.mark.parametrize("form", ["added", "einsum"])
def test_the_library_call_keeps_the_nan_of_a_softmax(form):
    (q, k, v), mask = heads(width=12), torch.zeros(19, 37).masked_fill(causal(), -math.inf)
    mask[3] = -math.inf
    k[0, 1, :, 0], q[0, 1, 5, 0] = 1.0, -math.inf
    region, given = pattern_of(FORMS[form][0], [q, k, v, mask][: 3 + (form == "added")])
    with torch.compiler.set_stance("force_eager"):
        program = check(region, given, "library(attention)")
    assert "scaled_dot_product_attention" in program.launcher and not program.kernels


def test_a_replacing_mask_has_no_library_call():
    region, _ = pattern_of(filled, [*heads(), causal()])
    assert [candidate.name for candidate in library_candidates(region)] == ["library"]


NEAR_MISSES = {
    "the weights are returned": lambda q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w),
    "the scores are returned": lambda q, k, v: ((s := q @ k.mT).softmax(-1) @ v, s),
    "over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "over parts of a row": lambda q, k, v: (q @ k.mT).view(2, 32, 8).softmax(-1).view_as(q) @ v,
    "transposed weights": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "the right factor": lambda q, k, v: v @ (q @ k.mT).softmax(-1),
    "both factors": lambda q, k, v: (w := (q @ k.mT).softmax(-1)) @ w,
    "live dropout": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    "log-softmax": lambda q, k, v: (q @ k.mT).log_softmax(-1) @ v,
    "narrowed weights": lambda q, k, v: (q @ k.mT).softmax(-1).half().float() @ v,
    "float64": lambda q, k, v: plain(q.double(), k.double(), v.double()),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_do_not_match(case):
    assert patterns_of(NEAR_MISSES[case], [torch.randn(2, 16, 16) for _ in range(3)])[1] == []


@pytest.mark.parametrize(("dtype", "settings"), [(torch.float32, TF32), (torch.bfloat16, STRICT)])
def test_a_long_causal_sequence_compiles_for_an_h100(dtype, settings):
    inputs = [*heads(1024, 1024, 96, 96, dtype=dtype), causal(1024, 1024)]
    [site] = patterns_of(filled, inputs, settings)[1]
    attend = compiled_for_h100(favourite(site.region).program)["attend"]
    assert "wgmma" in attend and "cp.async" in attend
    if settings is TF32:
        assert excess(shrunk(site.region, settings)) < 1 < excess(site.region)
        cpu = torch.device("cpu")
        assert random_inputs(describe_region(site.region, cpu, settings), cpu)[3].equal(inputs[3])


def test_a_whole_model_runs_the_kernel(device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(12, 2)

        def forward(self, x):
            return x + self.attention(x, x, x)[0]

    kinds = optimized_kinds(Block().to(device), torch.randn(7, 2, 12, device=device))
    assert "attention" in kinds

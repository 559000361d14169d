"""A region for each family of generated kernels, and what a card's search would try first."""

import functools
import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from kernelwright.base.target import OVERLAPS_FROM
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.space import neighbours, starting_points
from kernelwright.search.candidates import Novelties, Proposer
from tests.compiler.patterns_support import patterns_of
from tests.compiler.test_patterns_layers import language_model_loss, mlp, projections, swiglu
from tests.compiler.test_patterns_recurrent import layers_of
from tests.compiler.test_patterns_streams import LARGE, streams_of
from tests.support import STRICT, TF32, sites_of

BF16, F32 = torch.bfloat16, torch.float32


def _empty(shapes, dtype):
    return [torch.empty(s, dtype=torch.int64 if s == (2048,) else dtype) for s in shapes]


def _anchored(function, *shapes, dtype=F32, settings=TF32, last=False):
    inputs = _empty(shapes, dtype)
    if last:
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    return sites_of(function, inputs, settings)[1][0].region


def _pattern(function, *shapes, dtype=BF16, settings=TF32):
    return patterns_of(function, _empty(shapes, dtype), settings)[1][0].region


def _stream(kind):
    function, shape = LARGE[kind]
    return streams_of(function, (torch.empty(shape, device="meta"),))[1][0].region


def _attention(q, k, v):
    return (q @ k.mT / 11).softmax(-1) @ v


def _feedforward(x, first, second):
    return F.linear(F.gelu(F.linear(x, first)), second)


def _linear(x, weight):
    return F.gelu(F.linear(x, weight))


_IMAGE, _SQUARE, _HEADS = (32, 64, 56, 56), (4096, 4096), (8, 8, 1024, 128)
ANCHORED = {
    "convolution": lambda: _anchored(
        lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2), _IMAGE, (128, 64, 3, 3)
    ),
    "norm": lambda: _anchored(
        lambda x, w: F.group_norm(F.conv2d(x, w), 4).tanh(), (32, 8, 128, 128), (16, 8, 3, 3)
    ),
    "transposed": lambda: _anchored(
        lambda x, w: F.conv_transpose2d(x, w, stride=2).softmax(1), _IMAGE, (64, 32, 4, 4)
    ),
    "depthwise": lambda: _anchored(
        lambda x, w: F.conv2d(x, w, groups=64).relu(), _IMAGE, (64, 1, 3, 3), dtype=BF16, last=True
    ),
    "channels last": lambda: _anchored(
        lambda x, w: F.conv2d(x, w, padding=1).relu(), _IMAGE, (64, 64, 3, 3), dtype=BF16, last=True
    ),
    "product": lambda: _anchored(_linear, _SQUARE, _SQUARE),
    "narrow product": lambda: _anchored(_linear, _SQUARE, _SQUARE, dtype=BF16),
    "strict product": lambda: _anchored(_linear, _SQUARE, _SQUARE, settings=STRICT),
    "short product": lambda: _anchored(_linear, (16, 8192), (512, 8192), dtype=BF16),
}
PATTERNS = {
    "recurrence": lambda: layers_of(nn.LSTM(128, 256, 2), 64, 16, TF32)[0],
    "attention": lambda: _pattern(_attention, _HEADS, _HEADS, _HEADS, dtype=F32),
    "gated": lambda: _pattern(swiglu, (2048, 1024), (2816, 1024), (2816, 1024)),
    "siblings": lambda: _pattern(projections, (512, 768), (38, 768), (768, 768), (5, 768), (38,)),
    "loss": lambda: _pattern(language_model_loss, (2048, 768), (5027, 768), (2048,)),
    "chain": lambda: _pattern(mlp, (64, 512, 100), (128, 100), (128, 84), (10, 84)),
    "feedforward": lambda: _pattern(_feedforward, (2**16, 96), (384, 96), (96, 384)),
    **{kind: functools.partial(_stream, kind) for kind in LARGE},
}
# The region on which each step is tried, beyond those that every schedule has.
STEPS = {
    **dict.fromkeys(("halo", "staged", "swap"), "convolution"),
    **dict.fromkeys(("merge", "resident", "recompute", "split", "sweep"), "norm"),
    **dict.fromkeys(("tma", "persistent", "pack_input", "pack_weight"), "product"),
    **{"direct": "depthwise", "triple": "strict product", "parts": "short product"},
    "unpacked": "channels last",
}


@functools.cache
def region_named(name):
    with torch.no_grad():
        return (ANCHORED | PATTERNS)[name]()


def proposals(name, target):
    proposer = Proposer(region_named(name), target, on_card=True)
    return iter(lambda: proposer.propose({}, None), None)


def proposals_with(step, target):
    """Those with this step, the cost model's favourite first."""
    region = region_named(STEPS[step])
    ranked = Proposer(region, target)._ranked
    starts = [*starting_points(region.computation, target)]
    if not (found := [s for s in starts if getattr(s, step) != getattr(Schedule, step)]):
        best = (each for _, each in ranked(starts)[:8])
        around = itertools.chain(*(neighbours(region.computation, s, target) for s in best))
        found = [s for s in around if getattr(s, step) != getattr(Schedule, step)]
    overlapping = (replace(s, overlap=target.capability >= OVERLAPS_FROM) for _, s in ranked(found))
    return filter(None, map(Novelties(region).candidate, overlapping))

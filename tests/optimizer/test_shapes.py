import random

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.optimizer.shapes import MOST_BUCKETS, Resizable, parse_shapes, shapes_text
from tests.optimizer.models import Encoder, Mlp, Pair, Residual, generated, images, rows, tokens


def test_one_set_of_kernels_serves_every_batch_and_length_of_a_bucket(device):
    def given(*sizes):
        return [tensor.to(device) for tensor in tokens(*sizes)]

    shapes = {"batch": range(2, 7), "sequence": range(4, 13)}
    pair = Pair.of(Encoder().to(device).eval(), *given(3, 5), shapes=shapes, budget=0)
    assert kw.report(pair.fast)["case"] == "forward, batch 2 to 6 and sequence 4 to 12"
    fused = generated(pair.fast)
    assert len(fused) == 4
    assert any("var_mean" in operations for operations in fused)
    assert not any("amax" in operations for operations in fused)  # it runs along the sequence
    ids, mask = given(3, 5)
    pair.planned(ids, mask)
    assert not vars(ids)  # the marks for Dynamo went on an alias
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in ((2, 4), (6, 12), (5, 5), (2, 11)):
            pair.planned(*given(*sizes))
    for sizes in ((7, 4), (1, 8), (3, 13)):
        pair.falls_back("batch from 2 to 6", *given(*sizes))


def test_a_range_is_cut_into_buckets_with_a_plan_each():
    pair = Pair.of(Residual().eval(), images(), shapes=range(1, 6))
    report = kw.report(pair.fast)
    assert [each["case"] for each in (report, *report["others"])] == [
        "forward, batch 2 to 5",
        "forward, batch 1",
    ]
    assert len(generated(pair.fast)) == 10
    for batch in (5, 1, 3, 2):
        pair.planned(torch.randn(batch, 4, 8, 8))
    pair.falls_back("inputs differ", torch.randn(6, 4, 8, 8))
    pair.falls_back("inputs differ", torch.randn(2, 4, 8, 8).mT)


def test_listed_sizes_are_planned_beside_the_examples_own():
    pair = Pair.of(Mlp().eval(), rows(), shapes=[3])
    pair.planned(rows(3))
    pair.planned(rows())
    pair.falls_back("inputs differ", rows(4))


def test_sizes_stay_variable_after_a_graph_break():
    class Broken(Mlp):
        def __init__(self):
            super().__init__()
            self.after = nn.Linear(72, 8)

        def forward(self, x):
            h = self.features(x)
            torch._dynamo.graph_break()
            return self.after(h).tanh()

    pair = Pair.of(Broken().eval(), rows(), shapes=range(8, 20))
    assert len(generated(pair.fast)) == 2
    for batch in (8, 11, 19):
        pair.planned(rows(batch))


def test_a_largest_size_with_a_graph_of_its_own_gets_a_bucket_of_its_own():
    class Limited(Mlp):
        def forward(self, x):
            return self.features(x) * (2 if x.shape[0] == 19 else 3)

    pair = Pair.of(Limited().eval(), rows(), shapes=range(8, 20))
    for batch in (8, 18, 19):
        pair.planned(rows(batch))


def test_a_container_that_forward_fills_is_the_callers_own():
    class Filling(Mlp):
        def forward(self, history):
            history.append(self.features(history[0]))
            return history[-1] + 1

    fast = Pair.of(Filling().eval(), [rows()], shapes=range(8, 20)).fast
    fast(history := [rows(9)])
    torch.testing.assert_close(history[1], fast.features(history[0]))
    assert kw.report(fast)["calls"] == {"planned": 1, "fallbacks": {}}


def test_a_reduction_over_the_batch_stays_outside_the_kernel():
    class Centred(Mlp):
        def forward(self, x):
            h = self.linear(x).relu()
            return h - h.mean(0), h / x.shape[0]

    pair = Pair.of(Centred().eval(), rows(), shapes=range(8, 20))
    assert generated(pair.fast) == [["addmm", "relu"]]
    pair.planned(rows(9))


def test_buckets_cover_each_size_once():
    for seed in range(200):
        draw = random.Random(seed)
        low = draw.choice([1, 2, draw.randrange(1, 300)])
        sizes = range(low, low + draw.randrange(1, 3000))
        buckets = parse_shapes(
            shapes_text({"batch": sizes, "sequence": range(1, draw.randrange(2, 9000))})
        )
        cuts = sorted({bucket["batch"] for bucket in buckets})
        assert [n for first, last in cuts for n in range(first, last + 1)] == list(sizes)
        assert len(buckets) <= MOST_BUCKETS
        assert all(first > 1 or last == 1 for first, last in cuts)


def test_the_python_forms_and_the_flag_agree():
    assert parse_shapes(shapes_text([(8, 128), (1, 512)])) == parse_shapes(" 8x128, 1x512")
    assert parse_shapes(shapes_text({"sequence": [4, 9]})) == [
        {"sequence": (4, 4)},
        {"sequence": (9, 9)},
    ]


def test_masks_and_positions_follow_the_sizes_but_widths_do_not():
    example = [
        torch.zeros(shape) for shape in ((2, 6, 6), (2, 1, 6, 6), (1, 6), (6,), (2,), (3, 4))
    ]
    resized = Resizable(example, ["batch", "sequence"]).at({"batch": 5, "sequence": 7})
    assert [tuple(t.shape) for t in resized] == [
        (5, 7, 6),
        (5, 1, 7, 7),
        (1, 7),
        (7,),
        (5,),
        (3, 4),
    ]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], "must be sizes"),
        ([0, 4], "from 1"),
        ("8:2", "must rise"),
        ([1.5], "must be sizes"),
        ({"width": [3]}, "not 'width'"),
        (list(range(1, 40)), "give a range"),
        ({"sequence": [3]}, "forward raised"),
    ],
)
def test_bad_shapes_are_named(shapes, message):
    with pytest.raises(kw.BadInput, match=message):
        kw.optimize(Mlp().eval(), rows(), shapes=shapes, force=True)

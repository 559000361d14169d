"""The split of a gain, from scripted times."""

import itertools
import math
import random

import pytest

from kernelwright.optimizer.criteria import OURS
from kernelwright.optimizer.gains import OWN_PRECISION, split_gain
from kernelwright.optimizer.plan import (
    AS_WRITTEN,
    AUTOTUNED,
    COMPILE,
    EAGER,
    MAX_AUTOTUNE,
    PEERS,
    REDUCE_OVERHEAD,
    Guards,
    Plan,
)
from kernelwright.runtime.edits import CHANNELS_LAST
from tests.optimizer.page_samples import plans


def plan(*causes, name=None):
    has_kernels = "kernels" in causes
    return Plan(
        name or " ".join(causes),
        Guards("cuda", "", replayed=("graph",) * ("graphs" in causes)),
        operators=plans()[0].operators * has_kernels,
        graphs={} if name == EAGER else {"graph": "code"},
        choices={"region": "tile(64)"} if has_kernels else {},
        edits=(CHANNELS_LAST,) * ("layout" in causes),
        rewrites=("moved",) * ("algebra" in causes),
    )


def split(chosen, ms, siblings=(), *precision):
    """The chosen plan takes 1 ms."""
    gains = split_gain(chosen, {n: [t] for n, t in (ms | {OURS: 1}).items()}, siblings, *precision)
    assert gains["total"] == pytest.approx(math.prod(s["factor"] for s in gains["factors"]))
    return [("+".join(s["causes"]), round(s["factor"], 6)) for s in gains["factors"]], gains


def test_plans_that_differ_in_one_thing_give_a_factor_each():
    siblings = [(plan("algebra"), 3), (plan("algebra", "kernels"), 2), (plan("kernels"), 5)]
    ms = {EAGER: 24, COMPILE: 12, AUTOTUNED: 6}
    steps, gains = split(plan("algebra", "kernels", "layout"), ms, siblings)
    assert steps == [
        ("compiler", 2),
        ("autotuning", 2),
        ("algebra", 2),
        ("kernels", 1.5),
        ("layout", 2),
    ]
    assert (gains["baseline"], gains["total"]) == (EAGER, 24)
    assert gains["unused"] == ["graphs", "precision"]


def test_causes_that_were_not_timed_apart_are_joint():
    steps, _ = split(plan("kernels", "layout"), {EAGER: 4, COMPILE: 2})
    assert steps == [("compiler", 2), ("layout+kernels", 2)]


def test_graphs_are_credited_where_pytorch_has_them_too():
    ms = {EAGER: 16, COMPILE: 12, REDUCE_OVERHEAD: 3, MAX_AUTOTUNE: 2}
    steps, _ = split(plan("kernels", "graphs"), ms, [(plan("kernels"), 14)])
    assert steps[1:] == [("graphs", 4), ("autotuning", 1.5), ("kernels", 2)]


def test_kernels_get_no_credit_for_making_up_a_peers_loss():
    ms = {EAGER: 3, COMPILE: 9, REDUCE_OVERHEAD: 6}
    steps, _ = split(plan("kernels", "graphs"), ms, [(plan("kernels"), 2)])
    assert steps == [("kernels", 1.5), ("graphs", 2)]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (plan(name=EAGER), []),
        (plan(name=COMPILE), [("compiler", 4)]),
        (plan("graphs", name=f"{AS_WRITTEN}, from CUDA graphs"), [("graphs", 4)]),
        (plan("graphs", name=f"{COMPILE}, from CUDA graphs"), [("compiler", 2), ("graphs", 2)]),
        (plan(name=f"{COMPILE} with fused ReLUs"), [("compiler", 2), ("edits", 2)]),
    ],
)
def test_pytorchs_own_plans_credit_no_kernel(chosen, expected):
    steps, gains = split(chosen, {EAGER: 4, COMPILE: 2, REDUCE_OVERHEAD: 1})
    assert steps == expected
    assert "kernels" in gains["unused"]


def test_precision_is_a_factor_only_if_the_plan_runs_at_it():
    ms = {EAGER: 4, COMPILE: 2}
    steps, gains = split(plan("kernels"), ms, [], "tf32", 3)
    assert steps == [("precision", 3), ("compiler", 2), ("kernels", 2)]
    assert gains["baseline"] == OWN_PRECISION
    steps, gains = split(plan(name=COMPILE), ms, [], "tf32", 3)
    assert (steps, "precision" in gains["unused"]) == ([("compiler", 12)], True)


def test_any_field_gives_a_chain_from_eager_with_the_plans_causes():
    draw, extras = random.Random(0), [(), ("layout",), ("graphs",), ("layout", "graphs")]
    bases = [("kernels",), ("algebra",), ("kernels", "algebra")]
    ours = [plan(*base, *extra) for base, extra in itertools.product(bases, extras)]
    for _ in range(300):
        ms = {name: draw.uniform(0.5, 9) for name in (EAGER, *draw.sample(PEERS, 3))}
        siblings = [(each, draw.uniform(0.5, 9)) for each in draw.sample(ours, draw.randrange(9))]
        chosen, narrowing = draw.choice(ours), draw.choice([None, 2])
        _, gains = split(chosen, ms, siblings, "bf16", narrowing)
        named = [cause for step in gains["factors"] for cause in step["causes"]]
        assert gains["total"] == pytest.approx(ms[EAGER] * (narrowing or 1))
        others = {*chosen.name.split(), "precision"} ^ {*named, *gains["untimed"]}
        assert others <= {"compiler", "autotuning"}

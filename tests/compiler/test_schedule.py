import random

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule, Step
from tests.compiler.random_regions import random_schedule
from tests.support import region_of


@pytest.fixture(scope="module")
def region():
    inputs = torch.randn(1, 4, 5, 5), torch.randn(4, 4, 3, 3)
    return region_of(lambda x, w: F.conv_transpose2d(x, w, stride=2), inputs)[0]


def test_a_schedule_survives_its_text(region):
    rng = random.Random(0)
    for _ in range(200):
        schedule = random_schedule(rng, region.computation.anchor)
        assert Schedule.parse(str(schedule)) == schedule


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("unroll(2)", "unknown step"),
        ("warps(-1)", "unknown step"),
        ("swap(1)", "number of arguments"),
        ("-warps(4)", "number of arguments"),
        ("tile(64,48,32)", "power of two"),
        ("tile(64,64)", "three sides"),
        ("merge(2)", "one factor per"),
        ("merge(1,3)", "multiples of its stride"),
        ("pack_input", "packs its image"),
        ("direct", "only a depthwise"),
    ],
)
def test_an_illegal_schedule_is_refused_with_the_reason(region, text, reason):
    with pytest.raises(IllegalSchedule, match=reason):
        generate(region, Schedule.parse(text))


def test_steps_lead_from_any_schedule_to_any_other_through_their_text(region):
    rng = random.Random(1)
    for _ in range(200):
        first, second = (random_schedule(rng, region.computation.anchor) for _ in range(2))
        steps = first.steps_to(second)
        assert [Step.parse(str(step)) for step in steps] == steps
        assert Schedule.parse(" ".join(map(str, [first, *rng.sample(steps, len(steps))]))) == second

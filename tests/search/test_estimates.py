"""The estimates that steer a search: of a schedule's time, and of the library's."""

import random

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.schedule.cells import cells_of
from kernelwright.compiler.schedule.passes import plan_passes, shape_of_passes
from kernelwright.search.baseline import anchor_alone, passes_around
from kernelwright.search.candidates import ESTIMATE, candidate_named
from tests.compiler.random_regions import RandomModel, random_schedule
from tests.support import TF32, region_of, sites_of


@pytest.mark.parametrize("seed", range(6))
def test_schedules_of_one_shape_have_the_same_passes(seed):
    rng = random.Random(seed)
    model = RandomModel(rng, torch.device("cpu"), torch.float32, network=seed % 2)
    computation = sites_of(model, model.inputs, TF32)[1][0].region.computation

    def planned(schedule):
        given = computation.behind_a_copy if schedule.parts > 1 else computation
        try:
            return cells_of(given, schedule), plan_passes(given, schedule)
        except IllegalSchedule as reason:
            return str(reason)

    for _ in range(20):
        schedule = random_schedule(rng, computation.anchor)
        assert planned(schedule) == planned(shape_of_passes(schedule))


def test_an_estimate_runs_the_bare_convolution():
    image, weight, bias = torch.randn(2, 4, 8, 8), torch.randn(6, 4, 3, 3), torch.randn(6)
    region, _ = region_of(lambda x, w, b: F.conv2d(x, w, b, 2).relu(), (image, weight, bias))
    assert list(anchor_alone(region).inputs) == ["x", "weight"]
    [result] = candidate_named(region, ESTIMATE).program.load()(image, weight)
    assert torch.equal(result, F.conv2d(image, weight, None, 2))


@pytest.mark.parametrize(
    ("tail", "passes", "copies"),
    [
        (lambda h: h, 0, 0),  # cuBLAS adds the bias
        (F.gelu, 1, 2),
        (lambda h: h.softmax(1), 1, 2),
        (lambda h: h - h.mean(0), 3, 3),
    ],
)
def test_the_passes_that_inductor_would_add(tail, passes, copies):
    given = torch.empty(256, 32), torch.empty(64, 32), torch.empty(64)
    region, _ = region_of(lambda *inputs: tail(F.linear(*inputs)), given)
    counted, moved = passes_around(region.computation)
    assert (counted, moved // region.outputs[0].nbytes) == (passes, copies)


def test_a_product_that_is_returned_as_well_costs_the_library_nothing_more():
    def both(x, weight):
        return (h := F.linear(x, weight)).relu(), h

    region, _ = region_of(both, (torch.empty(256, 32), torch.empty(64, 32)))
    assert passes_around(region.computation) == (1, 2 * region.outputs[0].nbytes)

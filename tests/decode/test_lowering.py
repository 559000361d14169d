from dataclasses import replace

import pytest

from benchmarks.decode.simulator import failure
from benchmarks.decode.validator import MODELS, real_lowerings, small_schedule
from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.decode.schedule.launch import PERSISTENT, RUNTIMES, Launch
from kernelwright.decode.schedule.lowering import Recipe, lower
from kernelwright.decode.schedule.recipes import (
    default_recipe,
    neighbours,
    recipe_name,
    recipe_named,
)
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.validator import flaws

SHAPE = Shape(2, 32, 48, 4, 2, 16, 40)
RECIPE = Recipe(Launch(PERSISTENT, 8, 2, 2, 0, 8192, 4), queues=4, splits=2)


def test_varied_small_lowerings_are_accepted_and_run():
    for seed in range(60):
        schedule = small_schedule(seed)
        assert (flaws(schedule), failure(schedule)) == ([], None), seed


@pytest.mark.parametrize("model", MODELS)
def test_each_model_has_a_default_that_fits_the_smallest_card(model):
    shape, target = replace(MODELS[model], layers=2), Target.named("sm_120")
    for runtime in RUNTIMES:
        assert flaws(lower(shape, default_recipe(shape, target, runtime)), target) == []


def test_the_study_counts_accepted_and_refused_lowerings(monkeypatch):
    monkeypatch.setitem(MODELS, "tiny", SHAPE)
    found = real_lowerings(["tiny"], ["sm_80"])
    assert found["accepted"] > 50 and found["refused"] == 0
    monkeypatch.setattr("kernelwright.decode.schedule.validator.flaws", lambda *_: ["no"])
    assert real_lowerings(["tiny"], ["sm_80"])["refused"] == found["accepted"]


@pytest.mark.parametrize(("heads", "key_heads"), [(40, 40), (64, 64), (74, 37), (111, 37)])
def test_a_merge_of_many_heads_on_few_queues_is_cut_to_the_waits_of_a_task(heads, key_heads):
    shape = replace(SHAPE, layers=1, heads=heads, key_heads=key_heads)
    assert flaws(lower(shape, default_recipe(shape, Target("cpu"), PERSISTENT))) == []


def test_with_more_counters_attention_waits_for_fewer_rows():
    def awaited(counters):
        tasks = lower(SHAPE, replace(RECIPE, queues=8, counters=counters)).tasks
        waits = dict(next(task.waits for task in tasks if task.operation == "0.attention"))
        return sum(task.count for task in tasks if task.signal in waits)

    assert (awaited(1), awaited(2)) == (64 + 32 + 32, 32 + 16 + 16)


def test_layers_share_their_buffers():
    assert lower(replace(SHAPE, layers=9), RECIPE).arena_size == lower(SHAPE, RECIPE).arena_size


@pytest.mark.parametrize("knob", ["queues", "splits", "counters"])
@pytest.mark.parametrize("value", [0, -1, 10**12])
def test_a_knob_out_of_range_is_named(knob, value):
    with pytest.raises(IllegalSchedule, match=f"{knob}, not {value}"):
        lower(SHAPE, replace(RECIPE, **{knob: value}))


def test_an_impossible_shape_or_launch_is_named():
    with pytest.raises(IllegalSchedule, match="num_key_value_heads is 0"):
        lower(replace(SHAPE, key_heads=0), RECIPE)
    with pytest.raises(IllegalSchedule, match="warps must be"):
        lower(SHAPE, replace(RECIPE, launch=replace(RECIPE.launch, warps=0)))


def test_a_recipe_comes_back_from_its_name():
    shape, target = MODELS["Qwen2.5-7B"], Target.named("sm_90")
    recipes = list(neighbours(default_recipe(shape, target, PERSISTENT), shape, target))
    assert recipes and [recipe_named(recipe_name(recipe)) for recipe in recipes] == recipes
    assert recipe_named("proposal 3f2a") is None

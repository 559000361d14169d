import pytest
import torch

from kernelwright.judge.values import tensors_within
from kernelwright.tasks.capture import capture
from kernelwright.tasks.constructors import arguments_of, build_like, recording_constructors
from kernelwright.tasks.recipes import RECIPES
from kernelwright.tasks.replay import Harness, Replay
from kernelwright.tasks.swap import load_candidates, swapped
from tests.tasks.support import SCALE, mixer, replay_of, write_candidates


def swap(tasks, folder, sources):
    classes = load_candidates(tasks, write_candidates(folder, sources), list(sources))
    return swapped(replay_of(tasks, "L4/model"), classes)


def is_candidate(module):
    return type(module).__module__.startswith("kernelwright_candidates")


def assert_like_the_original(tasks, model):
    replay = replay_of(tasks, "L4/model")
    inputs = replay.inputs()
    torch.testing.assert_close(model(*inputs), Harness(replay)(*inputs))


@pytest.mark.parametrize("scale", ["task_source", "..L1.scale"])
def test_an_operator_is_swapped_inside_a_higher_candidate(tasks, tmp_path, scale):
    model = swap(tasks, tmp_path / "c", {"L2/mixer": mixer(scale), "L1/scale": SCALE})
    assert [name for name, module in model.named_modules() if is_candidate(module)] == [
        f"layers.{number}.{part}" for number in "01" for part in ("mixer", "mixer.scale")
    ]
    assert_like_the_original(tasks, model)
    assert not list((tmp_path / "c").rglob("__pycache__"))


def test_a_relative_import_without_a_candidate_finds_the_baseline(tasks, tmp_path):
    assert_like_the_original(tasks, swap(tasks, tmp_path / "c", {"L2/mixer": mixer("..L1.scale")}))


def test_tied_weights_stay_tied(tasks, tmp_path):
    model = swap(tasks, tmp_path / "c", {"L1/linear": (tasks / "starter/L1/linear.py").read_text()})
    assert is_candidate(model.head) and model.head.weight is model.embed.weight


def test_a_candidate_may_hold_the_class_that_it_replaces(tasks, tmp_path):
    source = """
        import torch
        class Tanh(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.fallback = torch.nn.Tanh()
            def forward(self, x):
                return self.fallback(x)
    """
    model = swap(tasks, tmp_path / "c", {"L1/tanh": source})
    assert type(model.layers[1].tail[1].fallback) is torch.nn.Tanh
    assert_like_the_original(tasks, model)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.weight", "self.gain", "no parameter named layers.0.mixer.scale.weight"),
        ("class Scale", "class Faster", "L1/scale.py has no torch.nn.Module named Scale"),
    ],
)
def test_a_broken_interface_is_named(tasks, tmp_path, old, new, message):
    with pytest.raises((ValueError, ImportError), match=message):
        swap(tasks, tmp_path / "c", {"L1/scale": SCALE.replace(old, new)})


@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_recipe_has_four_levels_and_its_starters_change_nothing(recipe, tmp_path):
    pytest.importorskip(RECIPES[recipe][1])
    manifest = capture(recipe, tasks := tmp_path / "tasks", torch.device("cpu"), small=True)
    assert {task.level for task in manifest.tasks} == {1, 2, 3, 4}
    assert (manifest.left_out, list(manifest.workloads)) == ({}, ["throughput", "latency"])
    classes = load_candidates(tasks, tasks / "starter", [task.name for task in manifest.tasks])
    for task in manifest.tasks:
        replay = Replay((tasks / task.scenarios[-1].problem).with_suffix(".pt"))
        model, inputs = swapped(replay, classes), replay.inputs()
        names = {kind.__name__ for kind in classes.values()}
        assert all(is_candidate(m) for m in model.modules() if type(m).__name__ in names)
        ours, theirs = (
            each(*[x.clone() for x in inputs]) for each in (Harness(replay, model), Harness(replay))
        )
        for a, b in zip(tensors_within(ours), tensors_within(theirs), strict=True):
            assert torch.equal(a, b)


def test_a_candidate_with_other_defaults_gets_the_originals():
    class Norm(torch.nn.Module):
        def __init__(self, width, fused=True, eps=1e-3):
            super().__init__()
            self.given = (width, fused, eps)

    with recording_constructors():
        original = torch.nn.LayerNorm(4, bias=True, device=None)
    assert build_like(Norm, torch.nn.LayerNorm, arguments_of(original)).given == (4, True, 1e-5)

"""Choices for the whole model: layout, frozen weights and precision."""

import copy
import gc

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.optimizer import graphs
from kernelwright.optimizer.graphs import capture
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.planner import Planner
from kernelwright.optimizer.steps import at_precision
from kernelwright.search.candidates import Proposer
from tests.optimizer.models import Mlp, Pair, Residual, generated, images, rows


def test_convolutions_hand_on_channels_last_and_outputs_keep_their_layout(device):
    x = images().to(device)
    pair = Pair.of(Residual().to(device).eval(), x, budget=0)
    assert kw.report(pair.fast)["channels_last"]
    pair.planned(x)
    assert [t.stride() for t in pair.fast(x)] == [t.stride() for t in pair.eager(x)]


class Stack(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layers, self.ending = nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(4))), ending

    def forward(self, x):
        return self.ending(self.layers(x))


def through_a_view(y):
    y.view(2, -1).mul_(2)
    return y


def into_a_copy(y):
    y.permute(0, 2, 3, 1).contiguous().zero_()
    return y


@pytest.mark.parametrize(
    ("ending", "channels_last"),
    [
        (through_a_view, False),
        (into_a_copy, False),
        (lambda y: (y, y.view(2, -1)), False),
        (lambda y: y.chunk(2, 1)[0], False),
        (lambda y: nn.functional.dropout(y, 0.5, True, True), False),
        (lambda y: y * torch.ops.aten.bernoulli_.float(torch.empty_like(y)), False),
        (lambda y: y * torch.empty_like(y).exponential_(), False),
        (lambda y: nn.functional.dropout(y, 0.5), True),
        (lambda y: nn.functional.dropout(y.relu_().flatten(1), 0.5, False), True),
    ],
)
def test_the_layout_stays_wherever_a_view_could_be_told_from_a_copy(ending, channels_last):
    pair = Pair.of(Stack(ending), images())
    assert kw.report(pair.fast)["channels_last"] == channels_last
    pair.planned(images())


def test_an_argument_is_never_frozen_whatever_its_name():
    class Camera(Mlp):
        def forward(self, x, camera_parameters):
            return self.features(x) * camera_parameters.exp()

    given = {"x": rows(), "camera_parameters": torch.randn(72)}
    model = Camera().eval()
    pair = Pair(kw.optimize(model, given, frozen=True, force=True), model)
    for _ in range(2):
        given["camera_parameters"].data.normal_()
        pair.planned(**given)


def test_frozen_weights_are_folded_once(device, monkeypatch):
    x = images().to(device)
    pair = Pair.of(Residual().to(device).eval(), x, frozen=True, budget=0)
    assert not any("batch_norm" in name for fused in generated(pair.fast) for name in fused)
    [frozen] = type(pair.fast)._kernelwright.dispatchers[0].graphs.values()
    fold, folds = frozen.fold, []
    monkeypatch.setattr(frozen, "fold", lambda *inputs: folds.append(1) or fold(*inputs))
    for _ in range(3):
        pair.planned(torch.randn_like(x))
    assert len(folds) == 1

    state = Residual().state_dict()
    pair.both(lambda module: module.load_state_dict(state))
    pair.planned(x)
    pair.both(lambda module: module.inner[1].running_var.mul_(2))
    pair.planned(x)
    clone = copy.deepcopy(pair)
    for each in (clone, pair, clone, pair):
        each.planned(x)
    assert len(folds) == 4
    kept = len(frozen._folded)
    del clone, each
    gc.collect()
    assert len(frozen._folded) < kept


def test_a_frozen_filter_is_packed_once(device):
    x = images().to(device)
    pair = Pair.of(nn.ConvTranspose2d(4, 8, 3, 2).to(device).eval(), x, frozen=True, budget=0)
    [plan] = type(pair.fast)._kernelwright.saved.plans
    assert "packed_with(" in plan.functions[0]
    assert "pack_filter" not in plan.operators[0].program.launcher.split("def ")[-1]
    pair.both(lambda module: module.weight.mul_(-2))
    pair.planned(x)


def test_a_frozen_model_returns_fresh_tensors_and_updates_its_buffers():
    class Counting(Mlp):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.ones(72))

        def forward(self, x):
            self.calls += 1
            return self.features(x) * self.calls.sqrt(), (self.norm.weight * 2).view(8, 9)

    pair = Pair.of(Counting().eval(), rows(), frozen=True)
    for _ in range(2):
        pair.both(lambda module: module(rows())[1].zero_())
        pair.planned(rows())


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_a_narrower_precision_keeps_the_types_and_reports_its_error(precision, dtype, device):
    model, x = Mlp().to(device).eval(), rows().to(device)
    fast = kw.optimize(model, x, precision=precision, force=True, budget=0)
    report = kw.report(fast)
    assert (report["precision"], report["verified"]) == (precision, True)
    assert report["regions"][0]["inputs"]["x"].startswith(dtype)
    assert report["regions"][0]["schedule"]
    assert min(errors["rms_error"] for errors in report["errors"].values()) > 1e-5
    torch.testing.assert_close(fast(x), model(x), rtol=0.05, atol=0.05)
    assert kw.report(fast)["calls"] == {"planned": 1, "fallbacks": {}}


def test_a_plan_made_under_autocast_runs_under_autocast():
    model, x = Mlp().eval(), rows()
    with torch.autocast("cpu", torch.bfloat16):
        pair = Pair.of(model, x)
        torch.testing.assert_close(pair.fast(x), pair.eager(x), rtol=0.05, atol=0.05)
    pair.falls_back("autocast", x)
    assert kw.report(pair.fast)["calls"]["planned"] == 1


def test_a_precision_that_cannot_apply_is_named():
    with pytest.raises(kw.BadInput, match="one of tf32, bf16, fp16"):
        kw.optimize(Mlp(), rows(), precision="int3")
    with pytest.raises(kw.BadInput, match="the model holds float16"):
        kw.optimize(Mlp().half(), rows().half(), precision="bf16")


def test_a_recurrence_in_tf32_is_guarded_by_its_own_flag():
    torch.backends.cudnn.allow_tf32 = True
    job = Job(nn.GRU(16, 16), ((torch.randn(3, 2, 16),), {}))
    planner, card = Planner(job, capture(job), Settings.current()), Target.named("sm_90")
    choices = {region: Proposer(region, card).propose({}, None) for region in planner.uses}
    assert planner.plan("any", choices, "compiled", card.capability).guards.tf32 == ("rnn",)


def test_tf32_for_the_peers_is_undone():
    def flags():
        backends = torch.backends
        older = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        return Settings.current(), older, torch.get_float32_matmul_precision()

    before = flags()
    with at_precision("tf32", torch.device("cuda")):
        assert flags()[:2] == (Settings(True, True), (True, True))
    assert flags() == before


@pytest.mark.gpu
def test_tf32_is_used_although_the_flags_are_off():
    model, x = nn.Linear(512, 512).cuda().eval(), torch.randn(256, 512, device="cuda")
    fast = kw.optimize(copy.deepcopy(model), x, precision="tf32", force=True, budget=0)
    assert Settings.current() == Settings()
    assert 1e-5 < (fast(x) - model(x)).abs().max() < 1e-2
    assert kw.report(fast)["calls"] == {"planned": 1, "fallbacks": {}}


@pytest.mark.parametrize(
    ("side", "groups", "has_halos", "edits"),
    [
        (32, 1, True, ()),
        (16, 1, True, ("channels_last",)),
        (32, 4, True, ("channels_last",)),
        (32, 1, False, ("channels_last",)),
    ],
)
def test_large_images_stay_channels_first_where_halos_can_read_them(
    side, groups, has_halos, edits, monkeypatch
):
    monkeypatch.setattr(graphs, "_gets_halos", lambda _: has_halos)
    model = nn.Sequential(*(nn.Conv3d(4, 4, 1, groups=groups) for _ in range(4)))
    with torch.no_grad():
        found = graphs.capture(Job(model, ((torch.randn(1, 4, side, side, side),), {})))
    assert [form.edits for graph in found.graphs.values() for form in graph.forms] == [edits]

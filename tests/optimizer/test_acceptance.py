"""Which plan is returned. Times are scripted, so that no test depends on the machine's speed."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor import codecache

import kernelwright as kw
from kernelwright.judge.verify import UNJUDGED, Verdict
from kernelwright.optimizer import accept, field, peers, pipeline
from kernelwright.optimizer.criteria import OURS
from kernelwright.optimizer.gains import OWN_PRECISION
from kernelwright.optimizer.graphs import compile_apart
from kernelwright.optimizer.job import Job, Options
from kernelwright.optimizer.pipeline import PER_REGION
from kernelwright.optimizer.plan import (
    AS_WRITTEN,
    AUTOTUNED,
    COMPILE,
    EAGER,
    MAX_AUTOTUNE,
    REDUCE_OVERHEAD,
    UNTEMPLATED,
)
from kernelwright.optimizer.planner import Planner, mode_options
from kernelwright.runtime import epilogues
from kernelwright.search import candidates
from kernelwright.search.candidates import library_candidates
from kernelwright.search.tuner import Tuner
from tests.optimizer.models import ConvBn, Mlp, Pair, images, rows


class TwoLayers(ConvBn):
    def forward(self, x):
        return super().forward(x.cumsum(2)).flip(1).cumsum(1).sin().roll(1, 0).exp().cumsum(3)


@pytest.fixture
def optimized(monkeypatch):
    """The search is skipped: each convolution's winner is the library in channels-last."""

    def run(ms, final_ms, model=None, peaks=None, **options):
        def measure(self, calls, rounds):
            samples = {name: [(ms | {OURS: final_ms})[name]] * rounds for name in calls}
            return samples, {name: (peaks or {}).get(name) for name in calls}

        monkeypatch.setattr(accept.Acceptance, "_measure", measure)
        monkeypatch.setattr(
            peers, "compile_apart", lambda f, **_: compile_apart(f, backend="eager")
        )
        monkeypatch.setattr(
            Tuner,
            "winners",
            lambda _, regions, guess: {r: library_candidates(r)[0] for r in regions},
        )
        model = model or ConvBn().eval()
        return kw.optimize(model, images(), budget=0, **options)

    return run


def test_a_faster_plan_is_reported_with_the_fresh_timing(optimized):
    model = TwoLayers().train()
    fast = optimized({EAGER: 4, COMPILE: 3, PER_REGION: 1}, 2, model)
    report = kw.report(fast)
    assert (report["plan"], report["speedup"], report["best_peer"]) == (PER_REGION, 1.5, COMPILE)
    assert report["regions"][0]["runs_on"] == "library(channels_last)"
    steps = [(step["causes"], step["factor"]) for step in report["gains"]["factors"]]
    assert steps == [(["compiler"], pytest.approx(4 / 3)), (["layout"], 1.5)]
    Pair(fast, model).planned(images())


def test_regions_of_the_layout_that_lost_are_marked(optimized):
    layers = [torch.nn.Conv2d(images().shape[1], 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 3)]
    ms = {EAGER: 4, COMPILE: 6, PER_REGION: 9, f"{PER_REGION}, channels last": 9}
    report = kw.report(optimized(ms, 4, torch.nn.Sequential(*layers).eval()))
    assert [region["in_other_layout"] for region in report["regions"]] == [False, False, True, True]


@pytest.mark.parametrize("own_ms", [{OWN_PRECISION: 12}, {}])
def test_a_precision_gains_apart_from_the_speedup(optimized, own_ms):
    """Without a scripted time, timing eager at its own precision raises."""
    ms = {EAGER: 4, COMPILE: 3, f"{COMPILE} as a plan": 3, f"{EAGER} as a plan": 12, PER_REGION: 1}
    report = kw.report(optimized(ms | own_ms, 1, precision="bf16"))
    expected = (12, []) if own_ms else (4, ["precision"])
    assert (report["speedup"], report["gains"]["total"], report["gains"]["untimed"]) == (
        3,
        *expected,
    )


@pytest.mark.parametrize(("ours_ms", "final_ms"), [(1, 1), (2.8, 2.8), (1, 3)])
def test_a_decisive_lead_spares_compiling_pytorchs_plan(optimized, monkeypatch, ours_ms, final_ms):
    """The card is made up."""
    asked, planned = [], Planner.pytorch_plan
    monkeypatch.setattr(Job, "on_card", True)
    monkeypatch.setattr(field, "LAUNCHES_MATTER_BELOW_MS", 0)
    monkeypatch.setattr(Planner, "pytorch_plan", lambda *given: asked.append(1) or planned(*given))
    report = kw.report(
        optimized({EAGER: 3, COMPILE: 4, AUTOTUNED: 4, PER_REGION: ours_ms}, final_ms)
    )
    assert report["plan"] == (EAGER if final_ms == 3 else PER_REGION)
    assert bool(asked) == (final_ms != 1)


BARE = f"{PER_REGION}, without templates"


@pytest.mark.parametrize(
    ("ours_ms", "wrong", "verified"),
    [
        (1, [], [PER_REGION]),
        (1, [PER_REGION], [PER_REGION, BARE]),
        (5, [AUTOTUNED], [AUTOTUNED, UNTEMPLATED]),
        (3, [AUTOTUNED], [AUTOTUNED, PER_REGION]),  # it had only lost to the wrong one
        (5, [AUTOTUNED, UNTEMPLATED], [AUTOTUNED, UNTEMPLATED, PER_REGION]),
    ],
)
def test_a_wrong_plan_of_the_tuned_mode_is_made_again_without_templates(
    optimized, monkeypatch, ours_ms, wrong, verified
):
    """The card is made up, and so are the faults."""
    asked, verify = [], accept.Acceptance.verified

    def with_faults(self, plan, built):
        asked.append(plan.name)
        if plan.name in wrong:
            raise accept.Rejected("planted")
        return verify(self, plan, built)

    monkeypatch.setattr(Job, "on_card", True)
    monkeypatch.setattr(field, "LAUNCHES_MATTER_BELOW_MS", 0)
    monkeypatch.setattr(accept.Acceptance, "verified", with_faults)
    ms = {EAGER: 9, COMPILE: 8, AUTOTUNED: 2, f"{UNTEMPLATED} as a plan": 4}
    ms |= {PER_REGION: ours_ms, BARE: ours_ms + 0.1}
    report = kw.report(optimized(ms, ours_ms))
    assert (asked, report["plan"]) == (verified, verified[-1])
    assert report["plan"] not in report["rejected"]


class LinearRelu(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)[:, :16].contiguous()).relu()


@pytest.mark.parametrize(
    ("fused_ms", "plan"), [(1, "torch.compile with fused ReLUs"), (3, AUTOTUNED)]
)
def test_the_librarys_epilogue_is_a_rival_of_the_tuned_mode(optimized, monkeypatch, fused_ms, plan):
    """The card is made up."""
    monkeypatch.setattr(Job, "on_card", True)
    monkeypatch.setattr(field, "LAUNCHES_MATTER_BELOW_MS", 0)
    monkeypatch.setattr(epilogues, "epilogue_keeps_nan", lambda _: True)
    ms = {EAGER: 9, COMPILE: 8, AUTOTUNED: 2, PER_REGION: 9}
    ms["torch.compile with fused ReLUs as a plan"] = fused_ms
    model = LinearRelu(16, 16).eval()
    fast = optimized(ms, 2, model)
    assert kw.report(fast)["plan"] == plan
    Pair(fast, model).planned(images())


def test_a_model_that_cannot_be_judged_is_not_planned_twice(optimized, monkeypatch):
    monkeypatch.setattr(Job, "on_card", True)
    monkeypatch.setattr(field, "LAUNCHES_MATTER_BELOW_MS", 0)
    monkeypatch.setattr(Job, "verify", lambda *_: Verdict(f"{UNJUDGED}: planted", {}))
    report = kw.report(optimized({EAGER: 9, COMPILE: 8, AUTOTUNED: 2, PER_REGION: 1}, 9))
    assert (report["plan"], {*report["rejected"]}) == (EAGER, {PER_REGION})


class Chaotic(ConvBn):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(10):
            x = (x * 30).sin()
        return x


def test_a_model_that_magnifies_rounding_keeps_eagers_very_values(device, monkeypatch, tmp_path):
    """The times are made up, and on the CPU so is the gain from CUDA graphs."""

    def measure(self, calls, rounds):
        ms = {name: 9 if name == EAGER else 1 if "CUDA graphs" in name else 2 for name in calls}
        ms[OURS] = 1
        return {name: [ms[name]] * rounds for name in calls}, dict.fromkeys(calls)

    def eager_alone(self, size, options):
        return field.Field({EAGER: peers.peer(self.job, EAGER, self.arguments)}, replays=True)

    monkeypatch.setattr(accept.Acceptance, "_measure", measure)
    monkeypatch.setattr(accept.Acceptance, "_field", eager_alone)
    model, eager = Chaotic().to(device).train(), Chaotic().to(device).train()
    eager.load_state_dict(model.state_dict())
    fast = kw.optimize(model, images().to(device), budget=0)
    report = kw.report(fast)
    assert report["plan"] == AS_WRITTEN + accept.REPLAYED * (device.type == "cuda")
    assert report["verified"] and report["equals_eager"] and "eager's values" in str(report)
    fast = kw.load(kw.export(fast, tmp_path / "out"), model)
    for x in [images().to(device) for _ in range(4)]:
        assert torch.equal(fast(x), eager(x))
    assert torch.equal(model.bn.running_var, eager.bn.running_var)
    assert kw.report(fast)["calls"] == {"planned": 4, "fallbacks": {}}


@pytest.mark.gpu
@pytest.mark.parametrize("on_the_card", [0.5, 0.95])
def test_a_tie_between_replays_on_a_busy_host_goes_by_the_card(monkeypatch, on_the_card):
    """The times are made up."""

    def measure(self, calls, rounds):
        samples = {n: [1 if "CUDA" in n or n == OURS else 9] * rounds for n in calls}
        return samples, dict.fromkeys(calls)

    def queued(calls, device, rounds):
        return {n: [1 if "as a plan" in n else on_the_card] * rounds for n in calls}

    def one_peer(self, size, options):
        return field.Field({EAGER: peers.peer(self.job, EAGER, self.arguments)}, replays=True)

    monkeypatch.setattr(accept.Acceptance, "_measure", measure)
    monkeypatch.setattr(accept.Acceptance, "_field", one_peer)
    monkeypatch.setattr(accept.Acceptance, "_decisive", lambda *_: None)
    monkeypatch.setattr(accept, "time_queued", queued)
    report = kw.report(kw.optimize(ConvBn().cuda().eval(), images().cuda(), budget=0))
    assert report["cuda_graphs"]
    assert report["plan"].startswith(COMPILE) == (on_the_card > 0.9), report["rejected"]


def test_timings_of_templates_survive_another_process_that_read_them_earlier(tmp_path, monkeypatch):
    monkeypatch.setattr(codecache.CacheBase, "get_local_cache_path", lambda _: tmp_path / "timings")
    padding, templates = codecache.LocalCache(), codecache.PersistentCache()
    padding.set_value("unpadded ms", value=0.5)
    padding.set_value("pads", value=False)
    ours, theirs = (mock.Mock(hash_key=lambda key=key: key) for key in ("ours", "theirs"))

    def time_after_the_other_process(_):
        templates.lookup([theirs], "mm", "sizes", lambda _: {theirs: 1.0})
        return {ours: 2.0}

    with peers.inductors_toolchain():
        templates.lookup([ours], "mm", "sizes", time_after_the_other_process)
    assert templates.lookup([ours, theirs], "mm", "sizes", None) == {ours: 2.0, theirs: 1.0}
    assert (padding.lookup("unpadded ms"), padding.lookup("pads")) == (0.5, False)


@pytest.mark.gpu
def test_a_training_step_is_planned_again_without_templates(monkeypatch):
    """The fault is planted, and the tuned mode is taken whatever its time."""
    measured, verify = accept.Acceptance._field, accept.Acceptance.verified

    def with_faults(self, plan, built):
        if plan.graphs and "without templates" not in plan.name:
            raise accept.Rejected("planted")
        return verify(self, plan, built)

    monkeypatch.setattr(
        accept.Acceptance, "_field", lambda *a: dataclasses.replace(measured(*a), mode=AUTOTUNED)
    )
    monkeypatch.setattr(accept.Acceptance, "verified", with_faults)
    model = ConvBn().cuda().train()
    report = kw.report(kw.optimize(model, images().cuda(), budget=0, force=True, backward=True))
    assert "without templates" in report["plan"], report["rejected"]
    assert report["verified"]
    tuned = {AUTOTUNED, MAX_AUTOTUNE}  # which of them is timed depends on the step's time
    assert tuned & report["times_ms"].keys()
    assert not tuned & report["rejected"].keys()


@pytest.mark.gpu
def test_without_templates_a_tuned_plan_rounds_to_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    a, b = (torch.rand(96, 96, device="cuda") for _ in range(2))
    product = torch.compile(torch.mm, options=mode_options(UNTEMPLATED))(a, b)
    assert abs((product / (a.double() @ b.double())).mean() - 1) < 1e-4  # truncation takes 7e-4


@pytest.mark.parametrize(
    ("ms", "regions", "every_peer", "mode"),
    [
        ({COMPILE: 5, REDUCE_OVERHEAD: 1, MAX_AUTOTUNE: 1.2}, 9, False, COMPILE),
        ({COMPILE: 5, REDUCE_OVERHEAD: 1, MAX_AUTOTUNE: 0.9}, 9, False, AUTOTUNED),
        ({COMPILE: 5, REDUCE_OVERHEAD: 1}, 99, False, COMPILE),
        ({COMPILE: 5, REDUCE_OVERHEAD: 1, MAX_AUTOTUNE: 0.9}, 99, True, AUTOTUNED),
        ({COMPILE: 5, REDUCE_OVERHEAD: 6, AUTOTUNED: 4, MAX_AUTOTUNE: 5}, 9, False, AUTOTUNED),
        ({COMPILE: 50, AUTOTUNED: 50}, 9, False, COMPILE),
    ],
)
def test_the_peers_that_could_win_are_compiled_and_the_best_gives_its_mode(
    ms, regions, every_peer, mode
):
    ms = ms | {EAGER: 99}
    found = field.field_on_a_card(
        dict.fromkeys([EAGER, COMPILE]),
        dict.fromkeys,
        lambda calls: {name: [ms[name]] for name in calls},
        field.ModelSize(100, regions),
        every_peer,
    )
    assert (set(found.peers), found.mode, found.replays) == (set(ms), mode, REDUCE_OVERHEAD in ms)
    assert (MAX_AUTOTUNE in found.left_out) == (regions == 99 and not every_peer)


@pytest.mark.parametrize(
    ("regions", "every_peer", "timings"), [(9, False, 3), (99, False, 1), (99, True, 2)]
)
def test_peers_are_timed_only_to_decide_and_one_that_is_left_out_is_reported(
    monkeypatch, regions, every_peer, timings
):
    timed = []
    acceptance = accept.Acceptance(Job(Mlp(), ((rows(),), {})), None)
    monkeypatch.setattr(Job, "on_card", True)
    acceptance._peers = lambda modes, frozen: dict.fromkeys(modes)
    acceptance._measure = lambda calls, _: timed.append(calls) or ({n: [1] for n in calls}, {})
    acceptance._field(field.ModelSize(100, regions), Options(every_peer=every_peer))
    assert len(timed) == timings
    assert (MAX_AUTOTUNE in acceptance.rejections) == (regions == 99 and not every_peer)


def test_triton_finds_the_work_of_inductors_workers_and_then_that_of_the_search(monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    def key():
        return CUDABackend(SimpleNamespace(backend="cuda", arch=90)).hash()

    worker = (
        "import torch._inductor.compile_worker.__main__, triton.backends.nvidia.compiler as c;"
        "print(c.get_ptxas_version(90), end='-90')"
    )
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    before, environment = key(), dict(os.environ)
    theirs = subprocess.check_output([sys.executable, "-c", worker], text=True)
    with peers.inductors_toolchain():
        assert key() == theirs
        os.environ["TRITON_CACHE_DIR"] = "as Inductor sets it"
    assert (key(), dict(os.environ)) == (before, environment)


def test_a_lead_that_does_not_repeat_is_dropped(optimized):
    report = kw.report(optimized({EAGER: 3, COMPILE: 4, PER_REGION: 1}, 3))
    assert report["plan"] == EAGER
    assert "no gain" in report["summary"]
    assert "1.00 times the speed of eager" in report["rejected"][PER_REGION]


def test_a_plan_that_needs_more_memory_is_dropped(optimized):
    peaks = {EAGER: 2**26, COMPILE: 50, PER_REGION: 2**26 + 2**21 + 1}
    report = kw.report(optimized({EAGER: 3, COMPILE: 4, PER_REGION: 1}, 1, peaks=peaks))
    assert f"{peaks[PER_REGION]} bytes" in report["rejected"][PER_REGION]


def test_a_small_peak_is_no_reason_to_drop_a_plan(optimized):
    peaks = {EAGER: 100, COMPILE: 50, PER_REGION: 2**25}
    report = kw.report(optimized({EAGER: 3, COMPILE: 4, PER_REGION: 1}, 1, peaks=peaks))
    assert report["plan"] == PER_REGION


def test_the_best_pytorch_mode_is_returned_and_draws_as_eager_does(optimized):
    model = torch.nn.Sequential(ConvBn(), torch.nn.Dropout())
    fast = optimized({EAGER: 4, COMPILE: 3, PER_REGION: 5}, 3, model)
    assert kw.report(fast)["plan"] == COMPILE
    Pair(fast, model).planned(images())


@pytest.mark.parametrize(("is_wrong", "plan"), [(False, COMPILE), (True, EAGER)])
def test_a_mode_that_led_only_in_a_busy_moment_gives_way(optimized, monkeypatch, is_wrong, plan):
    verified, ms = accept.Acceptance.verified, {EAGER: 4, COMPILE: 6, PER_REGION: 9}

    def calming(self, plan, built):
        ms[COMPILE] = 3
        if is_wrong and plan.name == COMPILE:
            raise accept.Rejected("wrong")
        return verified(self, plan, built)

    monkeypatch.setattr(accept.Acceptance, "verified", calming)
    assert kw.report(optimized(ms, 4))["plan"] == plan


def test_wrong_kernels_are_never_returned(monkeypatch):
    generate = candidates.generate

    def with_min_for_max(region, schedule):
        program = generate(region, schedule)
        sources = [kernel.source.replace("max_nan(", "min_nan(") for kernel in program.kernels]
        kernels = [
            dataclasses.replace(k, source=s) for k, s in zip(program.kernels, sources, strict=True)
        ]
        return dataclasses.replace(program, kernels=tuple(kernels))

    monkeypatch.setattr(candidates, "generate", with_min_for_max)
    monkeypatch.setattr(peers, "compile_apart", lambda f, **_: lambda *_: 1 / 0)
    report = kw.report(kw.optimize(Mlp(), rows(), force=True))
    assert "worst error" in report["rejected"][pipeline.GENERATED]
    assert "ZeroDivisionError" in report["rejected"][COMPILE]
    assert report["plan"] == EAGER


@pytest.mark.gpu
def test_the_whole_path_on_a_card(tmp_path):
    torch.backends.cudnn.allow_tf32 = True
    model, x = TwoLayers().cuda().train(), torch.randn(8, 4, 32, 32, device="cuda") / 8
    fast = kw.optimize(model, x, budget=5, force=True)
    report = kw.report(fast)
    assert report["plan"].startswith(pipeline.GENERATED), report["rejected"]
    assert report["evidence"] == "measured"
    assert set(report["times_ms"]) >= {EAGER, COMPILE, REDUCE_OVERHEAD, MAX_AUTOTUNE, OURS}
    assert "@triton.jit" in (kw.export(fast, tmp_path) / "model_new.py").read_text()
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    torch.testing.assert_close(fast(unaligned), fast(x))
    assert kw.report(fast)["calls"] == {"planned": 2, "fallbacks": {}}
    torch.backends.cudnn.allow_tf32 = False
    Pair(fast, model).falls_back("TF32", x)


class Stateful(torch.nn.Linear):
    def forward(self, x):
        self.last = super().forward(x).tanh()
        return self.last * 2


def test_a_peer_that_replays_leaves_no_results_in_the_model(device):
    job = Job(Stateful(4, 4).to(device), ((torch.randn(2, 4, device=device),), {}))
    expected = job.model(*job.example[0]) / 2
    call = peers.peer(job, REDUCE_OVERHEAD, ((torch.randn(2, 4, device=device),), {}))
    for _ in range(3):
        call()
    assert torch.equal(job.model.last, expected)

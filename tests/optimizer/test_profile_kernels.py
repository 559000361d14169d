"""Attribution, findings, counters and the trace, from made-up events of a card."""

import itertools
import os
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.optimizer.plan import Guards, Operator, Plan
from kernelwright.optimizer.profiling import counters, names, rows
from kernelwright.optimizer.profiling.attribution import attributed
from kernelwright.optimizer.profiling.events import Event
from kernelwright.optimizer.profiling.findings import diagnose
from kernelwright.optimizer.profiling.generated import generated_kernels, with_generated_work
from kernelwright.optimizer.profiling.ledger import Work, key_of
from kernelwright.optimizer.profiling.split import coverage_of, split_of
from kernelwright.optimizer.profiling.timing import Timings
from kernelwright.optimizer.profiling.trace import trace_of
from kernelwright.optimizer.saved import Saved
from tests.support import STRICT, TF32, region_of

TO_NHWC = "void cudnn::engines_precompiled::nchwToNhwcKernel<float, float, float, false, true>()"
FPROP = "sm90_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32_nhwckrsc_nhwc_tilesize128x64x32"
DGRAD, WGRAD = (FPROP.replace("fprop", kind) for kind in ("dgrad", "wgrad"))
SGEMM = "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize64x64x8_stage3_warpsize1x4x1_ffma_aligna4"
ADD = "void at::native::elementwise_kernel<128, 2, at::native::CUDAFunctor_add<float> >(int)"
IMAGE, FILTERS, MATRIX = (8, 4, 9, 9), (4, 4, 3, 3), (8, 8)
CALLS = {
    key_of("aten::convolution", [IMAGE, FILTERS]): [Work("product", 10**6, 4 * 10**9, "tf32")],
    key_of("aten::addmm", [(8,), MATRIX, MATRIX]): [Work("product", 10**6, 10**9, "float32")],
    key_of("aten::convolution_backward", [IMAGE, IMAGE, FILTERS]): [
        Work("product", 4 * 10**6, 8 * 10**9, "tf32")
    ],
}
TYPES = {"": "Net", "conv": "Conv2d", "head": "Linear"}
RATES = {"bandwidth": 1e12, "tf32": 4e14, "float32": 5e13, "launch": 2e5, "graph launch": 1e6}


def step_events():
    """The card runs long after the host, and the backward pass has a thread of its own."""
    host = [
        Event("step", "step", 0, 1000, 1, 1),
        Event("module", "conv", 10, 200, 1, 2),
        Event("wrapper", "aten::conv2d", 20, 190, 1, 3, sequence=7, shapes=[IMAGE, FILTERS]),
        Event("operator", "aten::convolution", 30, 180, 1, 4, sequence=7, shapes=[IMAGE, FILTERS]),
        Event("operator", "aten::cudnn_convolution", 40, 100, 1, 5),
        Event("other", "Activity Buffer Request", 50, 900, 1, 5),
        Event("operator", "aten::add_", 110, 170, 1, 6),
        Event("module", "head", 210, 400, 1, 7),
        Event("operator", "aten::mm", 220, 390, 1, 8, sequence=8, shapes=[MATRIX] * 3),
        Event("node", "ConvolutionBackward0", 500, 700, 2, 9, sequence=7),
        Event("operator", "aten::convolution_backward", 510, 690, 2, 10),
        Event("launch", "cuLaunchKernel", 800, 810, 1, 8),
    ]
    host[-2] = replace(host[-2], shapes=[IMAGE, IMAGE, FILTERS])
    kernels = [(TO_NHWC, 10, 5), (FPROP, 20, 5), (ADD, 6, 6), (SGEMM, 40, 8), (DGRAD, 10, 10)]
    kernels += [(WGRAD, 30, 10), ("triton_poi_fused_0", 2, 1), ("generated", 2, 0)]
    starts = itertools.accumulate((1000 * us for _, us, _ in kernels), initial=5000)
    return host + [
        Event("kernel", name, start, start + 1000 * us, 7, number, link)
        for number, ((name, us, link), start) in enumerate(zip(kernels, starts, strict=False), 1)
    ]


@pytest.fixture
def steps():
    later = [
        replace(
            e, start=e.start + shift, end=e.end + shift, id=e.id + 20, link=e.link and e.link + 20
        )
        for e in step_events()
        for shift in [119_000 if e.kind == "kernel" else 2000]  # one kernel starts early
    ]
    return attributed([*later, *step_events()], CALLS, on_card=True)


@pytest.fixture
def ceilings(monkeypatch):
    monkeypatch.setattr(rows, "ceiling", lambda name, _: RATES[name])
    return rows.Ceilings(torch.device("cuda"))


@pytest.fixture
def charges(steps, ceilings):
    return [charge for step in steps for charge in rows.charges_of(step, ceilings, True)]


def test_kernels_find_their_modules_and_share_their_operators_work(steps, charges):
    assert [step.ns for step in steps] == [120_000, 120_000]
    fields = "module", "phase", "group", "flops", "bound", "tensor_cores"
    assert {row["name"]: tuple(map(row.get, fields)) for row in rows.kernel_rows(charges, 2)} == {
        TO_NHWC: ("conv", "forward", "layout", None, None, False),
        FPROP: ("conv", "forward", "product", 4 * 10**9, "compute", True),
        ADD: ("conv", "forward", "elementwise", None, None, False),
        SGEMM: ("head", "forward", "product", 10**9, "compute", False),
        DGRAD: ("conv", "backward", "product", 2 * 10**9, "compute", True),
        WGRAD: ("conv", "backward", "product", 6 * 10**9, "compute", True),
        "triton_poi_fused_0": ("", "forward", "elementwise", None, None, False),
        "generated": ("", "forward", "other", None, None, None),
    }
    _, convolution, _ = rows.module_rows(charges, steps, TYPES)
    assert convolution == {
        **{"name": "conv", "type": "Conv2d", "calls": 1, "kernels": 5, "bound": "compute"},
        **{"bytes": 5 * 10**6, "flops": 12 * 10**9},
        **{"ms": pytest.approx(0.076), "floor_ms": pytest.approx(0.03)},
    }


def test_findings_and_opportunities(steps, charges, ceilings):
    timings = Timings([0.2] * 6, [0.125] * 6)
    split = split_of(timings, steps, 0.05)
    assert split["launch_interval_ms"] == pytest.approx([0.075] * 2)
    assert split["inefficiency_ms"] == pytest.approx(0.075)
    assert coverage_of(timings, steps)["ratio"] == pytest.approx(0.96)
    findings, opportunities = diagnose(charges, 2, split, ceilings, True)
    assert [(each["kind"], each["modules"], each["ms"]) for each in findings] == [
        ("idle_tensor_cores", ["head"], 0.04),
        ("layout_conversion", ["conv"], 0.01),
    ]
    gains = [0.075, 0.0375, 0.03, 0.01, 0.006, 0.004]
    assert [each["ms"] for each in opportunities] == pytest.approx(gains)
    assert "TF32 is off" in opportunities[1]["title"]


def test_without_a_graph_the_overhead_is_an_estimate(steps):
    split = split_of(Timings([0.2] * 6, None, [0.15] * 6, "it waits"), steps, 0.05)
    assert split["launch_ms"] == pytest.approx(0.08) and split["launch_interval_ms"] is None
    assert split["launch_method"].startswith("estimated") and "it waits" in split["launch_method"]


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("nvjet_sm90_tst_192x192_64x4_1x2_h_bz_coopB_bias_TNN", True),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_16x6_tn_align4>(Params)", True),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", True),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_128x64_8x5_tn_align1>(Params)", False),
        ("void at::native::(anonymous namespace)::conv_depthwise2d_forward_kernel<3>()", False),
        ("void implicit_convolve_sgemm<float, float, 128, 5, 5, 3>(int)", False),
        ("triton_tem_fused_mm_0", None),
    ],
)
def test_tensor_cores_by_name(kernel, expected):
    assert names.may_multiply(kernel) and names.uses_tensor_cores(kernel) is expected


def test_the_traces_slices_nest(steps, ceilings):
    step = steps[0]
    early = replace(step.launches[1].event, start=step.launches[1].event.start - 500)
    step.launches[1] = replace(step.launches[1], event=early)
    events = trace_of(step, rows.charges_of(step, ceilings, True), TYPES)["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert sum(each["cat"] == "kernel" for each in slices) == 8
    assert [each["dur"] for each in slices if each["name"] == "conv: Conv2d"] == [36, 40, 0.19]
    assert all(each["ts"] >= 0 and each["dur"] >= 0 for each in slices)
    for first, second in itertools.combinations(slices, 2):
        ends = [each["ts"] + each["dur"] for each in (first, second)]
        assert first["tid"] != second["tid"] or not second["ts"] < ends[0] < ends[1]


@pytest.fixture
def ncu(tmp_path, monkeypatch):
    def install(body):
        log = "log = open(sys.argv[sys.argv.index('--log-file') + 1], 'w')"
        (tmp_path / "ncu").write_text(f"#!{sys.executable}\nimport sys, time\n{log}\n{body}\n")
        (tmp_path / "ncu").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}/nowhere")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return install


def test_counters_reach_their_rows(ncu, steps, charges):
    tensor = next(name for name in counters.METRICS if "tensor" in name)
    table = f"""==PROF== Connected to process 1
"ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"
"0","{FPROP}","Metrics","dram__bytes_read.sum","byte","1,200,000"
"0","{FPROP}","Metrics","dram__bytes_write.sum","byte","n/a"
"1","_Z5otherIfEvT_","Metrics","dram__bytes_read.sum","byte","5"
"2","generated","Metrics","{tensor}","%","41.5"
"""
    ncu(f"log.write({table!r})")
    counted = counters.matched(steps[0].launches, counters.read_counters([]))
    found = {row["name"]: row["counters"] for row in rows.kernel_rows(charges, 2, counted)}
    assert (found[FPROP], found[SGEMM]) == ({"dram_read_bytes": 1.2e6}, None)
    assert counters.tensor_core_use(counted) == {"generated": True}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (None, "not installed"),
        ("log.write('==ERROR== ERR_NVGPUCTRPERM - no permission')", "ERR_NVGPUCTRPERM"),
        ("time.sleep(60)", "did not finish"),
    ],
)
def test_missing_counters_have_a_reason(ncu, monkeypatch, body, reason):
    if body:
        ncu(body)
    if "sleep" in str(body):
        monkeypatch.setattr(counters, "MOST_SECONDS", 0.2)
    with pytest.raises(counters.NoCounters, match=reason):
        counters.read_counters([])


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        (STRICT, "tile(32,16,16)", False),
        (STRICT, "tile(32,16,16) triple", True),
        (TF32, "tile(32,16,16)", True),
        (TF32, "tile(128,16,8) warps(8) halo(8) pack_input", True),
    ],
)
def test_generated_kernels_are_told_apart_by_role_and_source(settings, steps, expected):
    given = torch.randn(1, 8, 24, 24), torch.randn(16, 8, 3, 3)
    region, _ = region_of(lambda x, w: F.group_norm(F.conv2d(x, w), 2), given, settings)
    kernels = generate(region, Schedule.parse(steps)).kernels
    groups = [names.group_of(kernel.name) for kernel in kernels]
    assert groups == ["layout", "layout", "product", "reduction", "elementwise"]
    assert [kernel.uses_tensor_cores for kernel in kernels] == [0, 0, expected, 0, 0]


def replayed_program(steps, calls, varying=(), suffix=""):
    """A region, and its program's kernels as a CUDA graph shows them: without any operator."""
    given = torch.randn(1, 8, 24, 24), torch.randn(16, 8, 3, 3)
    region, _ = region_of(lambda x, w: F.group_norm(F.conv2d(x, w), 2), given, TF32)
    program = generate(region, Schedule.parse(steps))
    row = {"name": program.name, "bytes": 10**6, "flops": 4 * 10**9, "arithmetic": "tf32"}
    program = program.renamed(program.name + suffix)
    operator = Operator(program, (), (), False, varying=varying)
    plan = Plan("", Guards("cuda", ""), operators=(operator,))
    kernels = generated_kernels([Saved([plan], {"regions": [row]}, {}, "", None)])
    launched = [*(kernel.name for kernel in program.kernels), ADD] * calls
    events = [
        Event("kernel", name, 20_000 * at, 20_000 * at + 15_000, 7, 1)
        for at, name in enumerate(launched, 1)
    ]
    [step] = attributed([Event("step", "step", 0, 1000, 1, 1), *events], {}, on_card=True)
    return with_generated_work(step, kernels)


@pytest.mark.parametrize("steps", ["tile(32,16,16)", "tile(128,16,8) warps(8) halo(8) pack_input"])
@pytest.mark.parametrize(("calls", "suffix"), [(1, ""), (3, "_frozen")])
def test_a_generated_program_counts_its_regions_work_once_a_call(ceilings, steps, calls, suffix):
    step = replayed_program(steps, calls, suffix=suffix)
    charges = rows.charges_of(step, ceilings, True)
    [product] = [row for row in rows.kernel_rows(charges, 1) if row["bytes"]]
    assert (product["group"], product["bound"], product["calls"]) == ("product", "compute", calls)
    assert (product["bytes"], product["flops"]) == pytest.approx((calls * 1e6, calls * 4e9))
    assert product["floor_ms"] == pytest.approx(calls * 0.01)
    split = {"inefficiency_ms": 1, "launch_ms": 0, "total_ms": 0.1}
    gains = {each["title"]: each["ms"] for each in diagnose(charges, 1, split, ceilings, True)[1]}
    assert not any("Fuse" in title or "layout" in title for title in gains)
    # The product's excess, and all of the four kernels around it.
    assert gains["Bring generated kernels closer to their floor"] == pytest.approx(calls * 0.065)


def test_work_that_depends_on_the_calls_sizes_stays_unknown(ceilings):
    charges = rows.charges_of(replayed_program("tile(32,16,16)", 1, varying=(0,)), ceilings, True)
    assert {charge.work for charge in charges} == {None}

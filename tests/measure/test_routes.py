"""The probe's kernels: compiled for absent cards, interpreted, simulated, and run on a card."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kernelwright.base.target import Target
from kernelwright.measure.hardware import loops, probe, tables, verdicts
from kernelwright.measure.hardware.formats import FORMATS
from kernelwright.measure.hardware.mma import WarpProduct
from kernelwright.measure.hardware.tl_dot import TritonProduct
from kernelwright.runtime.build import disassembly
from kernelwright.runtime.cuda_kernel import CudaKernel
from kernelwright.runtime.interpreter import interpreting
from tests.measure import simulated

CPU, HOPPER = torch.device("cpu"), Target.named("sm_90")
SMALL_HOPPER = Target("simulated", 90, HOPPER.shared_bytes, 1)


@pytest.mark.parametrize(
    ("route", "dtype", "card", "expected"),
    [
        (WarpProduct, "float64", "sm_80", "accelerated"),
        (WarpProduct, "int4", "sm_80", "accelerated"),
        (WarpProduct, "float8_e5m2", "sm_89", "accelerated"),
        (WarpProduct, "float8_e5m2", "sm_90", "emulated"),
        (WarpProduct, "tf32", "sm_120", "accelerated"),
        (TritonProduct, "float8_e4m3fn", "sm_90", "accelerated"),
        (TritonProduct, "float32", "sm_90", "plain"),
    ],
)
def test_the_machine_code_tells_which_types_a_card_has(route, dtype, card, expected):
    code = route(FORMATS[dtype], CPU, Target.named(card)).machine_code()
    assert verdicts.in_machine_code(FORMATS[dtype], code).allows == [expected]


def test_the_loops_keep_their_instructions():
    assert "FFMA" in disassembly(loops.multiply_add_kernel(torch.float32, 80).binary())
    assert "LDG.E.128.STRONG.GPU" in disassembly(loops.cached_read_kernel(64, 90).binary())


def test_tritons_product_is_right():
    left, right = (torch.randint(-9, 9, (rows, 200)).double() for rows in (150, 30))
    with interpreting():
        got = TritonProduct(FORMATS["float16"], CPU, HOPPER).product(left, right)
    assert torch.equal(got, left @ right.T)


@pytest.mark.parametrize("dtype", [name for name in FORMATS if name != "float32"])
def test_the_layout_is_the_documented_one(dtype, device, monkeypatch):
    target = Target.of(device) if device.type == "cuda" else SMALL_HOPPER
    if target.capability < 90:
        pytest.skip("older cards lack some of these shapes")
    if device == CPU:
        monkeypatch.setattr(CudaKernel, "_launch", simulated.launch)
    route = WarpProduct(FORMATS[dtype], device, target)
    (m, n, k), fragments = route.shape, [*route.fragments()]
    assert len(fragments) == m * k + k * n + m * n
    for operand, lane, element, *place in fragments:
        assert (*place,) == simulated.documented_place(operand, lane, element, route.format.bits)


def test_a_cards_probe_goes_on_past_routes_that_fail(monkeypatch):
    cuda = SimpleNamespace(
        device=lambda _: contextlib.nullcontext(),
        get_device_properties=lambda _: SimpleNamespace(L2_cache_size=2**20),
    )
    monkeypatch.setattr(probe, "torch", SimpleNamespace(cuda=cuda, finfo=torch.finfo))
    monkeypatch.setattr(probe.Probe, "_ceilings", lambda *_: None)
    monkeypatch.setattr(probe, "LibraryProduct", mock.Mock(side_effect=RuntimeError("no cuBLAS")))
    monkeypatch.setattr(probe, "TritonProduct", mock.Mock(side_effect=OSError("no compiler")))
    monkeypatch.setattr(probe, "FORMATS", {**FORMATS})
    for name in ("tf32", "bfloat16", "float8_e5m2", "int8"):
        del probe.FORMATS[name]

    def launch(kernel, *args, **keywords):
        if ".e4m3." not in kernel.source or kernel.name != "repeat":  # that one writes nothing
            simulated.launch(kernel, *args, **keywords)

    monkeypatch.setattr(CudaKernel, "_launch", launch)
    probed = probe.Probe(CPU)
    probed.target = SMALL_HOPPER
    probed._on_card()
    found = probed.readings
    assert found["matrix rate/float16/tl.dot"].note == "OSError: no compiler"
    unwritten = found["matrix rate/float8_e4m3fn/mma.sync"]
    assert unwritten.value is None and not unwritten.samples_ms and "checksum" in unwritten.note
    assert found["bandwidth//L2 reads"].value > 0
    assert found["fragment layout/int4/mma.sync"].value == "m16n8k64"
    assert found["verdict/int4/mma.sync"].note.endswith("an FMA loop; IMMA.16832.S8.S8")
    assert found["input bits/float16/mma.sync"].value == 10
    rates = (found[f"matrix rate/{key}"].value for key in ("float16/mma.sync", "float32/FMA loop"))
    assert found["tensor to CUDA cores/float16/"].value == next(rates) / next(rates)
    assert "\n1,float16,A,5,2,9,2\n" in tables.layouts_csv(probed.fragments)
    text = tables.summary([*found.values()])
    assert "m16n8k64" in text and "no figure (RuntimeError: no cuBLAS)" in text

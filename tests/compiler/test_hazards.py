"""The compilers' faults that are looked for in machine code."""

from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import KernelwrightError
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime import hazards
from kernelwright.runtime.build import compile_kernel, compiled_for_launch, machine_code
from kernelwright.runtime.hazards import early_write, unset_read
from kernelwright.search.trials import compile_program
from tests.compiler.patterns_support import H100
from tests.ops.build_support import compiled_in_place_of_launched
from tests.support import TF32, region_of

PRODUCT = "HGMMA.64x128x8.F32.TF32 R24, R{}, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x{}"
AGAIN = "@P0 BRA `(.L_x_0)"


def listing(*instructions):
    lines = (f"        /*{16 * at:04x}*/      {each} ;" for at, each in enumerate(instructions))
    return "\n".join([".L_x_0:", *lines])


@pytest.mark.parametrize(
    ("write", "unfinished", "races"),
    [
        ("FSEL R15, R1, +QNAN , P0", 1, True),
        ("FSEL R15, R1, +QNAN , P0", 0, False),
        ("FSEL R8, R1, +QNAN , P0", 1, False),  # the first product has finished
        ("FSEL R8, R1, +QNAN , P0", 2, True),
        ("LDSM.16.M88.4 R9, [R2]", 1, True),
        ("LDS.64 R10, [R2]", 1, False),
        ("SHFL.BFLY PT, R12, R1, 0x1, 0x1f", 1, True),
        ("ISETP.LT.AND P0, PT, R12, 0x1, PT", 1, False),
    ],
)
def test_a_write_races_with_the_products_that_the_last_turn_left(write, unfinished, races):
    loop = write, PRODUCT.format(8), PRODUCT.format(12), WAIT.format(unfinished)
    assert early_write(listing(*loop, AGAIN, "EXIT")) == (write if races else None)
    assert early_write(listing(*loop, "EXIT", AGAIN)) is None


@pytest.mark.parametrize(
    ("last", "is_unset"),
    [
        ("UIADD3 UR12, UP0, UR10, 0x80, URZ", True),
        ("UIADD3 UR10, UP0, UR10, 0x2, URZ", True),
        ("UIADD3 UR10, UP0, UR7, 0x2, URZ", False),
        ("R2UR P0, UR10, R4", False),
        (PRODUCT.format(8), False),  # its left factor is in registers
        ("HGMMA.64x64x16.F32 R24, gdesc[UR4], R24", True),
    ],
)
def test_a_uniform_register_must_be_set_before_it_is_read(last, is_unset):
    assert unset_read(listing("ULDC.64 UR6, c[0x0][0x208]", last)) == (last if is_unset else None)


def miscompiled_program():
    """On an H100 its results are wrong."""
    given = (torch.empty(shape).half() for shape in ((1, 13, 14, 32), (33, 13, 3, 3)))
    region, _ = region_of(lambda x, w: F.conv2d(x, w, None, (1, 2)), [*given])
    program = generate(region, Schedule.parse("tile(256,64,64) pipeline(1) resident(8)"))
    return replace(program, kernels=program.kernels[-1:])


def test_only_our_products_are_kept_from_the_assembler_that_drops_moves():
    from triton import knobs

    [kernel] = miscompiled_program().kernels
    assert ".version 8.7" not in compile_kernel(kernel, 90).asm["ptx"]
    assert unset_read(machine_code(compile_kernel(kernel, 90))) is None
    # Spelled like this, it is no product to us.
    unnoticed = replace(kernel, source=kernel.source.replace("dot(", "dot ("))
    found = flaw(replace(miscompiled_program(), kernels=(unnoticed,)))
    assert "left unset" in found if knobs.nvidia.ptxas.version == "12.8" else found is None


def test_a_kernel_of_the_library_is_refused_then_on_every_call(monkeypatch):
    [kernel] = miscompiled_program().kernels
    function = hazards.refused_if_miscompiled(kernel.load())
    compiled_in_place_of_launched(monkeypatch, H100)
    monkeypatch.setattr(hazards, "may_drop_moves", lambda _: True)
    monkeypatch.setattr(hazards, "machine_code", lambda _: listing("UMOV UR4, UR5"))
    function.device_caches.clear()
    for _ in range(2):
        with pytest.raises(KernelwrightError, match="TRITON_PTXAS_PATH"):
            compiled_for_launch(function, kernel)
    del function._do_compile  # the loaded module is shared


def flaw(program):
    return compile_program(asdict(program), H100.capability, H100.shared_bytes)


def left_factors():
    image = torch.empty(4, 64, 32, 32, dtype=torch.float16).to(memory_format=torch.channels_last)
    filters = torch.empty(64, 64, 3, 3, dtype=torch.float16)
    return {
        "rounded": (F.linear, (torch.empty(256, 1024), torch.empty(64, 1024)), "pack_weight"),
        "a prologue": (lambda x, w: F.conv2d(x.relu(), w), (image, filters), "unpacked"),
        "a reshaped box": (F.conv2d, (image.float(), filters.float()), "tma"),
    }


@pytest.mark.parametrize("name", left_factors())
def test_a_loop_that_computes_its_left_factor_waits_for_each_product(name):
    function, inputs, steps = left_factors()[name]
    region, _ = region_of(function, inputs, TF32)
    program = generate(region, Schedule.parse(f"tile(128,64,32) pipeline(4) {steps}"))
    product = program.kernels[-1]
    assert "awaited(" in product.source and flaw(replace(program, kernels=(product,))) is None
    if name == "a reshaped box":  # Triton 3.6 to 3.8 all get this one wrong
        hasty = replace(product, source=product.source.replace("awaited(", "("))
        assert "overwrites a factor" in flaw(replace(program, kernels=(hasty,)))


@pytest.mark.gpu
def test_two_programs_on_a_multiprocessor_give_the_same_result_every_time():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the race is sm_90's")
    given = torch.randn(2**18, 256, device="cuda"), torch.randn(768, 256, device="cuda")
    region, inputs = region_of(F.linear, given, TF32)
    steps = "tile(128,128,32) warps(4) pipeline(4) pack_weight"
    launcher, exact = (
        generate(region, Schedule.parse(steps)).load(),
        F.linear(*map(torch.Tensor.double, given)),
    )
    assert all((launcher(*inputs)[0] - exact).abs().max() < 0.1 for _ in range(20))

"""Cards that are not here, and what a kernel would ask of each."""

import contextlib
import re
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from kernelwright.base.target import Target
from kernelwright.runtime import build
from kernelwright.runtime.cuda_kernel import CudaKernel

AMD = Target("gfx942", 0, 2**16, 304)
CARDS = {
    "sm_75": Target("sm_75", 75, 2**16, 40),
    **{name: Target.named(name) for name in ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")},
    "sm_86": Target.named("sm_86"),
    "sm_103": Target("sm_103", 103, 232_448, 160),
    "sm_121": Target("sm_121", 121, 101_376, 48),
    "gfx942": AMD,
}
MOST_THREADS, MOST_TENSOR_COLUMNS, MOST_REGISTERS = 1024, 512, 2**16
NVIDIA_OPTIONS = "launch_pdl", "maxnreg"


class Build(NamedTuple):
    name: str
    source: str  # of a kernel in CUDA C++
    compiled: object
    warps: int
    cooperating: int = 0  # blocks that must all be resident


class AbsentCard(build._AbsentCard):
    def get_current_target(self):
        return super().get_current_target() if self.capability else GPUTarget("hip", "gfx942", 64)


@contextlib.contextmanager
def building_for(target, launch=None):
    """The list gains each kernel that would be launched. ``launch`` may emulate those in C++."""
    builds, run = [], JITFunction.run

    def compile_triton(function, *arguments, warmup, **keywords):
        if target is AMD:
            keywords = {k: v for k, v in keywords.items() if k not in NVIDIA_OPTIONS}
        compiled = run(function, *arguments, warmup=True, **keywords)
        name = f"{function.fn.__module__.rpartition('.')[2]}.{compiled.name}"
        builds.append(Build(name, "", compiled, compiled.metadata.num_warps))
        return compiled

    def compile_cuda(kernel, blocks, *given, num_warps, **options):
        assert kernel.capability == target.capability, f"{kernel.name} is for another card"
        assert target.capability >= 90 or not options.get("overlaps"), kernel.name
        metadata = SimpleNamespace(shared=kernel.shared_bytes)
        compiled = SimpleNamespace(asm={"cubin": kernel.binary()}, metadata=metadata)
        cooperating = blocks * options.get("cooperates", False)
        builds.append(Build(kernel.name, kernel.source, compiled, num_warps, cooperating))
        if launch:
            launch(kernel, blocks, *given, num_warps=num_warps, **options)

    with (
        mock.patch.object(driver, "_active", AbsentCard(target.capability)),
        mock.patch.object(JITFunction, "run", compile_triton),
        mock.patch.object(CudaKernel, "_launch", compile_cuda),
        mock.patch("kernelwright.runtime.driver.tensor_map"),
    ):
        yield builds


def excesses(kernel, target):
    """What the kernel needs beyond the card's limits, and any instruction that the card lacks."""
    metadata, threads = kernel.compiled.metadata, kernel.warps * (64 if target is AMD else 32)
    shared, registers = metadata.shared, 0  # AMD's compiler keeps within a block's registers
    if target is not AMD:
        usage = build._read_by("cuobjdump", "-res-usage", kernel.compiled.asm["cubin"])
        own = rf"Function {kernel.name.rpartition('.')[2]}:\s+REG:(\d+) STACK:\d+ SHARED:(\d+)"
        registers, static = map(int, re.search(own, usage).groups())
        # From sm_90 the static size includes what the driver reserves, which is beyond the limit.
        shared += max(static - 1024 * (target.capability >= 90), 0)
    needs = {
        "bytes of shared memory": (shared, target.shared_bytes),
        "threads": (threads, MOST_THREADS),
        # They are given out by the eight, and to four warps at a time.
        "registers": (-(-registers // 8) * 8 * -(-threads // 128) * 128, MOST_REGISTERS),
        "columns of tensor memory": (getattr(metadata, "tmem_size", 0) or 0, MOST_TENSOR_COLUMNS),
        "resident blocks": (kernel.cooperating, target.multiprocessors),
    }
    found = [f"{kernel.name} needs {n} {what}" for what, (n, most) in needs.items() if n > most]
    # Only ours are held to this: on sm_120, Triton 3.6 makes the same slow call for descriptors.
    calls_driver = bool(kernel.source) and b"__cuda_syscall" in kernel.compiled.asm["cubin"]
    return found + [f"{kernel.name} calls the driver"] * calls_driver

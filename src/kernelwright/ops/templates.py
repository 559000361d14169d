"""A family's kernels in CUDA C++ are templates in its headers. This makes a kernel of one."""

import functools
from pathlib import Path

from kernelwright.runtime.cuda_kernel import CudaKernel


@functools.cache
def headers_beside(module_file: str, *names: str) -> str:
    return "".join((Path(module_file).parent / name).read_text("utf-8") for name in names)


def instructions() -> str:
    """Every family's source starts with these, which an emulator can stand in for."""
    return headers_beside(__file__, "linear/kernels/instructions.cuh")


def kernel_calling(
    source: str, name: str, parameters: str, call: str, warps: int, shared: int, capability: int
) -> CudaKernel:
    """``call`` is of a device function in ``source``. A block has ``shared`` bytes."""
    bounds = f"__launch_bounds__({32 * warps})"
    entry = f'extern "C" __global__ void {bounds} {name}({parameters}) {{ {call}; }}\n'
    return CudaKernel(name, shared, instructions() + source + entry, capability)

"""Two plain loops in CUDA C++: multiply-adds without tensor cores, and reads from the L2 cache."""

import functools

import torch

from kernelwright.base.target import Target
from kernelwright.measure.hardware.gate import Operands, check, samples_of
from kernelwright.measure.hardware.provenance import nvrtc_version
from kernelwright.measure.hardware.readings import Timing
from kernelwright.runtime.cuda_kernel import CudaKernel

THREADS, PROGRAMS_PER_MULTIPROCESSOR = 512, 4
CHAINS, STEPS = 16, 2048

_MULTIPLY_ADDS = """
extern "C" __global__ void multiply_adds(const {real}* factors, {real}* out) {{
    {real} x[{chains}], y = factors[{chains} * {threads} + threadIdx.x], sums[{chains}] = {{}};
    for (int i = 0; i < {chains}; ++i) x[i] = factors[i * {threads} + threadIdx.x];
    #pragma unroll 16
    for (int step = 0; step < {steps}; ++step)
        for (int i = 0; i < {chains}; ++i) sums[i] = fma(x[i], y, sums[i]);
    out += blockIdx.x * {chains} * {threads} + threadIdx.x;
    for (int i = 0; i < {chains}; ++i) out[i * {threads}] = sums[i];
}}
"""
# Each program reads it all, from a place of its own, and past the L1 cache.
_CACHED_READS = """
extern "C" __global__ void cached_reads(const int4* data, int* out) {{
    unsigned first = blockIdx.x * {rows} / gridDim.x;
    int sum = 0;
    #pragma unroll 4
    for (int row = 0; row < {rows}; ++row) {{
        int4 x = __ldcg(data + (first + row) % {rows} * {threads} + threadIdx.x);
        sum += x.x + x.y + x.z + x.w;
    }}
    out[blockIdx.x * {threads} + threadIdx.x] = sum;
}}
"""


def multiply_add_kernel(dtype: torch.dtype, capability: int) -> CudaKernel:
    real = "double" if dtype == torch.float64 else "float"
    source = _MULTIPLY_ADDS.format(real=real, chains=CHAINS, steps=STEPS, threads=THREADS)
    return CudaKernel("multiply_adds", 0, source, capability)


def cached_read_kernel(rows: int, capability: int) -> CudaKernel:
    source = _CACHED_READS.format(rows=rows, threads=THREADS)
    return CudaKernel("cached_reads", 0, source, capability)


def _checked_run(
    kernel: CudaKernel, given: torch.Tensor, exact: torch.Tensor, programs: int
) -> functools.partial[None]:
    out = exact.new_empty(programs, *exact.shape)
    run = functools.partial(kernel[programs,], given, out, num_warps=THREADS // 32)
    check(run, out, lambda: bool((out == exact).all()))
    return run


def multiply_add_timing(dtype: torch.dtype, device: torch.device, target: Target) -> Timing:
    operands, programs = Operands(device), PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors
    factors = operands.integers(-64, 64, CHAINS + 1, THREADS).to(dtype)
    kernel = multiply_add_kernel(dtype, target.capability)
    run = _checked_run(kernel, factors, STEPS * factors[:-1] * factors[-1], programs)
    factors.normal_(generator=operands.generator)
    shape = f"{programs * THREADS} threads, {CHAINS} chains, {STEPS} steps"
    amount = 2 * programs * THREADS * CHAINS * STEPS
    return Timing(amount, samples_of(run, device), shape, nvrtc_version())


def cached_read_timing(cache_bytes: int, device: torch.device, target: Target) -> Timing:
    """Of up to a quarter of the cache, since each of its halves may keep a copy."""
    rows = 2 ** ((cache_bytes // (4 * 16 * THREADS)).bit_length() - 1)
    programs = PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors
    data = Operands(device).integers(0, 2**16, rows, THREADS, 4).int()
    kernel = cached_read_kernel(rows, target.capability)
    run = _checked_run(kernel, data, data.sum((0, 2)).int(), programs)
    shape = f"{data.nbytes} bytes, read {programs} times"
    return Timing(programs * data.nbytes, samples_of(run, device), shape, nvrtc_version())

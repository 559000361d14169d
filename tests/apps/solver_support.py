"""The solvers' kernels on the CPU. Blocks that meet are threads of this process."""

import contextlib
from unittest import mock

import pytest
import torch

from kernelwright.apps.least_squares.kernels import launching
from kernelwright.base.target import Target
from kernelwright.ops import settings
from kernelwright.ops.templates import headers_beside
from kernelwright.runtime.cuda_kernel import CudaKernel
from tests.compiler import emulation

INSTRUCTIONS = """
#include <math.h>
#include <unistd.h>
#define __shared__ static
template <class T> static void add_for_all(T* to, T x) {
    for (T old = *to, sum = old + x; !__atomic_compare_exchange(to, &old, &sum, 0, 5, 5);)
        sum = old + x;
}
#define add_atomically add_for_all
DEVICE void add_four_atomically(float* to, const float* x) {
    require((size_t)to % 16 == 0, "a misaligned sum");
    for (int at = 0; at < 4; ++at) add_for_all(to + at, x[at]);
}
template <class T> DEVICE T from_above(T x, int distance) {
    int lane = threadIdx.x % 32;
    memcpy(offered[threadIdx.x], &x, sizeof x), meet_warp();
    memcpy(&x, of_lane(lane + distance < 32 ? lane + distance : lane), sizeof x);
    return meet_warp(), x;
}
template <class T> DEVICE T from_across(T x, int distance) {
    return from_above(x, (threadIdx.x % 32 ^ distance) - threadIdx.x % 32);
}
DEVICE unsigned arrive(unsigned* counter, unsigned n) { return __atomic_fetch_add(counter, n, 5); }
DEVICE unsigned arrivals(const unsigned* counter) { return usleep(5), __atomic_load_n(counter, 5); }
"""


def _emulated(kernel, *given, **options):
    own = headers_beside(launching.__file__, "instructions.cuh")
    source = kernel.source.replace(own, INSTRUCTIONS)
    stand_in = CudaKernel(kernel.name, kernel.shared_bytes, source, kernel.capability)
    emulation._launch((), stand_in, *given, **options)


@contextlib.contextmanager
def emulated_card(multiprocessors=2):
    card = Target("an emulated card", 90, Target.named("sm_90").shared_bytes, multiprocessors)
    with (
        mock.patch.object(settings, "target_of", lambda _: card),
        mock.patch.object(CudaKernel, "_launch", _emulated),
        mock.patch.object(CudaKernel, "binary"),
    ):
        yield
    launching.built_for.cache_clear()


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def anywhere(request):
    """A device, with the PyTorch path, the emulated kernels, or the real ones."""
    with emulated_card() if request.param == "emulated" else contextlib.nullcontext():
        yield torch.device("cpu" if request.param == "emulated" else request.param)

import contextlib
from unittest import mock

import torch

from kernelwright.apps.propagation import line_scan
from kernelwright.base.target import Target
from kernelwright.measure.compare import compare
from kernelwright.ops import settings
from kernelwright.ops.propagation import reference
from kernelwright.ops.propagation.kernels import cuda
from kernelwright.ops.propagation.layouts import laid_out
from kernelwright.ops.templates import headers_beside
from kernelwright.runtime.cuda_kernel import CudaKernel, _passed
from tests.compiler import emulation

# Words land as early as they can, and vectors as late.
INSTRUCTIONS = """
static void* held(const char* at) {
    auto holds = [=](auto& each) { return each.first <= at && at < each.second; };
    require(std::any_of(tensors.begin(), tensors.end(), holds), "a word outside of every tensor");
    return (void*)at;
}
DEVICE void store_settled(char* to, const unsigned* x) { store_global_words(to, x); }
DEVICE void store_settled(char* to, float x) { *(float*)held(to) = x; }
template <bool> DEVICE void start_vector_copy(unsigned to, const char* from) {
    start_copy(to, from);
}
DEVICE void signal_siblings() {}
DEVICE void await_siblings() {}
DEVICE void start_word_copy(unsigned to, const char* at) { store_word(to, *(unsigned*)held(at)); }
"""


def _emulated(kernel, blocks, *given, num_warps):
    """Views reach further than their own bytes, so their storages are the bounds."""
    source = kernel.source.replace(headers_beside(cuda.__file__, "instructions.cuh"), INSTRUCTIONS)
    source = source.replace("__cluster_dims__(2, 1, 1)", "")
    stand_in = CudaKernel(kernel.name, kernel.shared_bytes, source, kernel.capability)
    storages = [each.untyped_storage() for each in given if isinstance(each, torch.Tensor)]
    bounds = [torch.empty(0, dtype=torch.uint8).set_(each) for each in storages]
    emulation._launch(bounds, stand_in, blocks, *map(_passed, given), num_warps=num_warps)


@contextlib.contextmanager
def kernels_on(device, multiprocessors=1):
    """Gives the mock that notes launches. The CPU passes for a card that is soon filled."""
    card = Target("an emulated card", 90, Target.named("sm_90").shared_bytes, multiprocessors)
    with contextlib.ExitStack() as patches:
        if device.type == "cpu":
            patches.enter_context(mock.patch.object(settings, "target_of", lambda _: card))
            patches.enter_context(mock.patch.object(CudaKernel, "_launch", _emulated))
        # Fresh tensors are then full of NaN.
        torch.use_deterministic_algorithms(True, warn_only=True)
        patches.callback(torch.use_deterministic_algorithms, False)
        yield patches.enter_context(mock.patch.object(cuda, "launch", wraps=cuda.launch))


def drawn(shape, dtype=torch.float32, device="cpu", last=True, shared_gates=False, shared_x=False):
    """x, gates, scale and a gradient, of maps [B, C, H, W]."""
    batch, channels, *sides = shape
    maps = batch, 4, channels, *sides
    gates = batch, 4, 3, 1 if shared_gates else channels, *sides
    shapes = shape if shared_x else maps, gates, maps, maps
    values = [torch.randn(each, device=device) * (2 if each is gates else 1) for each in shapes]
    return [laid_out(each, last, dtype) for each in values]


def with_gradients(scan, tensors):
    *inputs, gradient = (each.detach() for each in tensors)
    h = scan(*(each.requires_grad_() for each in inputs))
    return h.detach(), *torch.autograd.grad(h, inputs, gradient, materialize_grads=True)


def exactly(tensors, chunk):
    """By autograd, in float64."""

    def scan(x, gates, scale):
        x = x.unsqueeze(1) if x.dim() == 4 else x
        return reference.line_scan(x, gates, scale, chunk or 2**30)

    return with_gradients(scan, [each.double() for each in tensors])


def scanned(tensors, chunk):
    return with_gradients(lambda *inputs: line_scan(*inputs, chunk=chunk), tensors)


def assert_right(results, tensors, chunk):
    """The yardstick is PyTorch with float32 state, as it runs on a CPU."""
    with mock.patch.object(settings, "target_of", lambda _: Target("no card")):
        theirs = scanned(tensors, chunk)
    names = "h", "x", "gates", "scale"
    for name, *each in zip(names, results, theirs, exactly(tensors, chunk), strict=True):
        assert compare(*each).failure is None, name

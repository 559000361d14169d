"""The starters' code, as it is printed, against PyTorch. CUDA's is only compiled."""

import ctypes
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelwright.agents import form
from kernelwright.agents.skills.shipped import starters
from kernelwright.runtime.cuda_kernel import CudaKernel
from kernelwright.runtime.interpreter import interpreting
from kernelwright.runtime.program import TRITON_IMPORTS
from kernelwright.runtime.written import written_module

NAN, INF = float("nan"), float("inf")
# A fragment that is no kernel is called from one, whose result `y` is row-major.
_CALLER = """
@triton.jit
def places(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def tile(pointer):
    return tl.load(places(pointer, 16, 16, 16))


@triton.jit
def caller(y, a, b, c):
    at, whole = tl.arange(0, 16), places(y, 16, 16, 16)
    {}


run = caller
"""


def fragments(language):
    return {
        each.name: re.search(r"```\w+\n(.*?)```", each.body, re.DOTALL)[1]
        for each in starters()
        if each.scope.languages == (language,)
    }


def blank(*shape):
    return torch.full(shape, NAN)


def same(found, expected):
    torch.testing.assert_close(found, expected.float(), rtol=2e-5, atol=5e-5, equal_nan=True)


class Fragment:
    def __init__(self, name):
        self.source = TRITON_IMPORTS + fragments("triton")[name]

    def launch(self, kernel, grid, *given, source=""):
        form.declared(whole := self.source + (source or f"\nrun = {kernel}\n"))
        with interpreting():
            written_module(whole).run[grid](*given)

    def call(self, lines, *inputs, shape=(16, 16), programs=1):
        y, source = blank(*shape), _CALLER.format("\n    ".join(lines.split("; ")))
        self.launch("caller", (programs,), y, *(*inputs, y, y, y)[:3], source=source)
        return y


def online_softmax(fragment):
    scores, v = 30 * torch.randn(2, 16, 16), torch.randn(32, 16)
    scores[0, 0], scores[1, 1, 3] = -INF, NAN
    start = "tl.full((16,), float('-inf'), tl.float32), at * 0.0, tl.zeros((16, 16), tl.float32)"
    lines = f"p, t, acc = absorb(tile(a), tile(b), {start}); "
    lines += "p, t, acc = absorb(tile(a + 256), tile(b + 256), p, t, acc); "
    found = fragment.call(lines + "tl.store(whole, acc / t[:, None])", scores, v)
    same(found, torch.cat([*scores], 1).softmax(1) @ v)


def mean_before_product(fragment):
    x, w, b, y = torch.randn(3, 21), torch.randn(5, 21), torch.randn(5), blank(3)
    fragment.launch("summed_linear", (3,), x, w.sum(0), b.sum(), y, 21, 16)
    same(y, F.linear(x, w, b).sum(1))


def transposed_convolution_phases(fragment):
    for taps, stride, pad in ((5, 2, 1), (2, 3, 0)):
        x, w = torch.randn(1, 9), torch.randn(1, 1, taps)
        y = torch.full_like(expected := F.conv_transpose1d(x, w, None, stride, pad), NAN)
        fragment.launch("phase_of", (stride,), x, w, y, 9, y.numel(), taps, stride, pad, 16)
        same(y, expected)


def maximum_before_activation(fragment):
    x, scale, bias = torch.randn(16, 16), torch.randn(16), torch.randn(16)
    x[2, 5] = NAN
    lines = "tl.store(y + at, pooled_sigmoid(tile(a), tl.load(b + at), tl.load(c + at)))"
    found = fragment.call(lines, x, scale, bias, shape=(16,))
    same(found, (x * scale[:, None] + bias[:, None]).sigmoid().amax(1))


def tail_in_accumulator(fragment):
    acc, bias = torch.randn(16, 16), torch.randn(11)
    acc[3, 4] = acc[5, 14] = NAN
    found = fragment.call("tl.store(whole, tail(tile(a), b, 11))", acc, bias)
    same(found[:, :11], (acc[:, :11] + bias).relu().softmax(1))


def norm_statistics_per_tile(fragment):
    x = 100 + torch.randn(32)
    lines = "n, m, s = tile_statistics(tl.load(a + at), at < 16); "
    lines += "k, u, t = tile_statistics(tl.load(a + 16 + at), at < 5); "
    lines += "m, v = merged(tl.join(n, k), tl.join(m, u), tl.join(s, t)); "
    found = fragment.call(lines + "tl.store(y, v); tl.store(y + 1, m)", x, shape=(2,))
    same(found, torch.stack(torch.var_mean(x[:21].double(), correction=0)))


def hidden_layer_in_registers(fragment):
    x, w1, w2 = torch.randn(16, 16), torch.randn(32, 16), torch.randn(16, 32)
    found = fragment.call("tl.store(whole, two_layers(tile(a), b, c, 16, 32, 16))", x, w1, w2)
    same(found, F.linear(F.linear(x, w1).relu(), w2))


def gate_with_two_accumulators(fragment):
    x, gate, up = torch.randn(3, 16, 32) / 2
    lines = "down = at[:, None] + at[None, :] * 32; "
    lines += "tl.store(whole, gated(places(a, 16, 16, 32), b + down, c + down, 32, 16))"
    same(fragment.call(lines, x, gate, up), F.silu(x @ gate.T) * (x @ up.T))


def loss_without_logits(fragment):
    logits, targets = 20 * torch.randn(16, 16), torch.randint(13, (16,))
    lines = "p, t, picked = tile_loss(tile(a), at, tl.load(b + at), 13); "
    lines += "tl.store(y + at, p + tl.log(t) - picked)"
    found = fragment.call(lines, logits, targets, shape=(16,))
    same(found, F.cross_entropy(logits[:, :13], targets, reduction="none"))


def swap_factors_for_channels_first(fragment):
    x, w, y = torch.randn(32, 21), torch.randn(16, 32), blank(16, 21)
    fragment.launch("pointwise_conv", (2,), x, w, y, 21, 32, 16, 16, 16)
    same(y, F.conv1d(x, w[..., None]))


def tensor_descriptors(fragment):
    x, w, y = torch.randn(19, 24), torch.randn(12, 24), blank(19, 12)
    boxes = (TensorDescriptor.from_tensor(each, [16, 16]) for each in (x, w, y))
    fragment.launch("described", (2, 1), *boxes, 24, 16, 16, 16)
    same(y, x @ w.T)


def strided_rows_side_by_side(fragment):
    x, y = torch.randn(2, 5, 21), blank(2, 5, 21)
    fragment.launch("channel_rms", (2, 2), x, y, 21, 5, 8, 16)
    same(y, F.rms_norm(x.mT, [5], eps=1e-5).mT)


def resident_weights(fragment):
    x, w, y = torch.randn(41, 16), torch.randn(16, 16), blank(41, 16)
    fragment.launch("resident", (2,), x, w, y, 41, 16, 16, 16, 2)
    same(y, x @ w.T)


def grouped_tile_order(fragment):
    lines = "m, n = tile_of(tl.program_id(0), 3, 2, 2); tl.store(y + m * 2 + n, tl.program_id(0))"
    same(fragment.call(lines, shape=(3, 2), programs=6), torch.tensor([[0, 2], [1, 3], [4, 5]]))


def depthwise_shared_loads(fragment):
    x, w = torch.randn(4, 16), torch.randn(3, 16)
    lines = "u, v = output_pair(a, b, 16, 3); tl.store(y + at, u); tl.store(y + 16 + at, v)"
    same(fragment.call(lines, x, w, shape=(2, 16)), F.conv1d(x.T, w.T[:, None], groups=16).T)


def grouped_heads_in_one_tile(fragment):
    q = torch.randn(8, 3, 16)
    found = fragment.call("v, t = packed_queries(a, 1, 0, 3, 4, 16, 16); tl.store(whole, v)", q)
    same(found, F.pad(q[4:].transpose(0, 1).flatten(0, 1), (0, 0, 0, 4)))


def split_depth(fragment):
    x, w, parts = torch.randn(16, 40), torch.randn(16, 40), blank(4, 16, 16)
    fragment.launch("part_of", (4,), x, w, parts, 40, 16, 16, 16, 4)
    same(parts.sum(0), x @ w.T)


def split_keys(fragment):
    scores, v = 5 * torch.randn(16, 7), torch.randn(16, 7, 16)
    scores[3] = -INF
    weights = (scores - (peaks := scores.amax(1))[:, None]).exp().nan_to_num()
    given = peaks, weights.sum(1), (weights[..., None] * v).sum(1)
    lines = "tl.store(y + at, merged_splits(tl.load(a + at), tl.load(b + at), tile(c)))"
    same(fragment.call(lines, *given, shape=(16,)), scores.flatten().softmax(0) @ v.flatten(0, 1))


def persistent_tiles(fragment):
    x, w, y = torch.randn(48, 32), torch.randn(16, 32), blank(48, 16)
    fragment.launch("persistent", (2,), x, w, y, 3, 32, 16, 16, 16)
    same(y, x @ w.T)


def dependent_launch(fragment):
    x, y = torch.randn(21), blank(21)
    fragment.launch("overlapped", (2,), x, y, 21, 16)
    same(y, 2 * x)


def three_tf32_products(fragment):
    x, w = torch.randn(2, 16, 32)
    lines = "down = b + at[:, None] + at[None, :] * 32; "
    lines += "tl.store(whole, strict_product(places(a, 16, 16, 32), down, 32, 16))"
    same(fragment.call(lines, x, w), x @ w.T)


def one_exponential_activations(fragment):
    x = torch.randn(16, 16) * torch.logspace(-3, 3, 16)
    x[0, 0] = NAN
    same(fragment.call("tl.store(whole, mish(tile(a)))", x), F.mish(x))
    same(fragment.call("tl.store(whole, gelu_tanh(tile(a)))", x), F.gelu(x, approximate="tanh"))


def pad_the_image_once(fragment):
    x, w = torch.randn(16, 16), torch.randn(16, 16, 3)
    given = F.pad(x, (1, 1)).T.contiguous(), w.permute(2, 0, 1).contiguous()
    found = fragment.call("tl.store(whole, all_taps(a, b, at, 16, 16, 3))", *given)
    same(found, F.conv1d(x, w, padding=1).T)


def skip_hidden_tiles(fragment):
    lines = "u, v = key_ranges(at * 4, -6, 50, 4, 8); tl.store(y + at, u); tl.store(y + 16 + at, v)"
    seen = torch.ones(64, 50).tril(-6).view(16, 4, 50).sum(2)
    same(fragment.call(lines, shape=(2, 16)), torch.stack([seen.amin(1) // 8 * 8, seen.amax(1)]))


def clamp_instead_of_mask(fragment):
    x, w = torch.randn(5, 37), torch.randn(9, 37)
    found = fragment.call("tl.store(whole, clamped(a, b, at, at, 5, 9, 37, 16))", x, w)
    same(found[:5, :9], x @ w.T)


def recurrence_in_one_launch(fragment):
    layer, x = torch.nn.RNN(5, 16, nonlinearity="relu").requires_grad_(False), torch.randn(3, 16, 5)
    shares, y = (
        F.linear(x, layer.weight_ih_l0, layer.bias_ih_l0 + layer.bias_hh_l0),
        blank(3, 16, 16),
    )
    fragment.launch("all_steps", (1,), shares, layer.weight_hh_l0, y, 3, 16, 16)
    same(y, layer(x)[0])


def scan_with_a_carry(fragment):
    x, y = torch.randn(2, 37), blank(2, 37)
    fragment.launch("reverse_cumsum", (2,), x, y, 37, 16)
    same(y, x.flip(1).cumsum(1).flip(1))


def pool_down_a_strip(fragment):
    x, y = torch.randn(1, 5, 13), blank(1, 3, 11)
    fragment.launch("strip_of", (1,), x, y, 13, 3, 16)
    same(y, F.avg_pool2d(x, 3, 1))


def slide_along_depth(fragment):
    x, w, y = torch.randn(5, 16, 16), torch.randn(3, 16, 16), blank(3, 16, 16)
    fragment.launch("slide", (1,), x, w, y, 5, 16, 16, 16)
    same(y, F.conv1d(x.permute(1, 2, 0), w.permute(1, 2, 0)).permute(2, 0, 1))


def sibling_layers_in_one_launch(fragment):
    x, w, y = torch.randn(16, 16), torch.randn(2, 16, 16), blank(2, 16, 16)
    fragment.launch("siblings", (2,), x, *w, *y, 16, 16, 16)
    same(y, x @ w.mT)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", fragments("triton"))
def test_a_triton_fragment_is_right_in_the_interpreter(name):
    globals()[name.replace("-", "_")](Fragment(name))


def test_the_cuda_fragments_compile():
    source = "".join(fragments("cuda").values())
    binary = CudaKernel("all", 0, source, 80).binary()
    names = re.findall(r"__global__ void (\w+)", source)
    assert len(names) == len(fragments("cuda")) and all(n.encode() in binary for n in names)


def test_the_cpu_fragments_are_right(tmp_path):
    source = "#include <cmath>\n" + "".join(fragments("cpp").values())
    source += 'extern "C" void exps(float* x, float* y, long long n) {'
    source += "for (long long i = 0; i < n; ++i) y[i] = inline_exp(x[i]); }"
    command = ["c++", "-std=c++17", "-O1", "-fopenmp", "-shared", "-fPIC", "-x", "c++", "-"]
    subprocess.run([*command, "-o", tmp_path / "all.so"], input=source, text=True, check=True)

    def result(name, inputs, shape, *sizes):
        y = blank(*shape)
        values = [each.data_ptr() for each in (*inputs, y)]
        ctypes.CDLL(tmp_path / "all.so")[name](*map(ctypes.c_longlong, [*values, *sizes]))
        return y

    x, r, w, panel = torch.randn(4, 300), torch.randn(4, 300), torch.randn(4), torch.randn(300, 16)
    same(result("pooled_row", [x, blank(300)], [297], 300, 4), F.avg_pool2d(x[None], 4, 1)[0, 0])
    same(result("fused_rows", [x, r], [4, 300], 4, 300), F.layer_norm(x + r, [300]).relu())
    same(result("column_sums", [x], [300], 4, 300), x.sum(0))
    same(result("block", [x, panel], [4, 16], 300, 16), x @ panel)
    same(result("scaled_planes", [x, w], [4, 300], 1, 4, 300), x * w[:, None])
    same(result("dot", [x, r], [], 300), x[0] @ r[0])
    same(
        result("filtered_row", [x, w], [1, 301], 300, 4, 2),
        F.conv1d(x[:1], w[None, None], padding=2),
    )
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([NAN, INF, -INF, 1e30, -1e30])])
    found = result("exps", [x], x.shape, len(x))
    torch.testing.assert_close(found, x.exp(), rtol=4e-7, atol=1e-44, equal_nan=True)

"""Products by the instruction ``mma.sync``, with nothing between us and a warp's registers."""

import functools
import string
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kernelwright.base.errors import Unsupported
from kernelwright.base.target import Target
from kernelwright.measure.hardware.accumulators import DEPTH
from kernelwright.measure.hardware.formats import Format
from kernelwright.measure.hardware.gate import Operands, check, samples_of
from kernelwright.measure.hardware.layouts import Layout, Shape, reconstruct
from kernelwright.measure.hardware.provenance import nvrtc_version
from kernelwright.measure.hardware.readings import Timing
from kernelwright.runtime.build import disassembly
from kernelwright.runtime.cuda_kernel import CudaKernel

MMA = "mma.sync"
LANES, WARPS, PROGRAMS_PER_MULTIPROCESSOR = 32, 8, 4
CHAINS, STEPS = 8, 1024  # independent sums hide the instruction's latency
EXACT_TERMS = 4  # so that the sum of all steps fits an accumulator of 13 bits

# In memory a factor is [register][lane], and a result [pair of registers][lane][2].
_SOURCE = string.Template(r"""
typedef $word Word;
typedef $sum Sum;
#define DEVICE __device__ __forceinline__

template <int COUNT> DEVICE void load(Word (&to)[COUNT], const Word* from, int fragment) {
    for (int i = 0; i < COUNT; ++i) to[i] = from[(fragment * COUNT + i) * 32 + threadIdx.x % 32];
}
DEVICE void store(const Sum (&c)[$c], Sum* to, int fragment) {
    to += fragment * $c * 32 + threadIdx.x % 32 * 2;
    for (int i = 0; i < $c; ++i) to[i / 2 * 64 + i % 2] = c[i];
}
DEVICE void add_product(Sum (&c)[$c], const Word (&a)[$a], const Word (&b)[$b]) {
    asm volatile("$instruction" : $outputs : $inputs);
}

extern "C" __global__ void multiply(const Word* left, const Word* right, const int* steps,
                                    Sum* out) {
    Word a[$a], b[$b];
    Sum c[$c] = {};
    for (int step = 0; step < *steps; ++step) {
        load(a, left, blockIdx.x * *steps + step);
        load(b, right, blockIdx.x * *steps + step);
        add_product(c, a, b);
    }
    store(c, out, blockIdx.x);
}

extern "C" __global__ void repeat(const Word* left, const Word* right, const int* zero, Sum* out) {
    Word a[$a], b[$chains][$b], nothing = *zero;
    Sum c[$chains][$c] = {};
    load(a, left, 0);
    for (int chain = 0; chain < $chains; ++chain) load(b[chain], right, chain);
    #pragma unroll 2
    for (int step = 0; step < $steps; ++step) {
        // Or the compiler could move the products of an emulated type out of the loop.
        for (int i = 0; i < $a; ++i) a[i] += nothing;
        for (int chain = 0; chain < $chains; ++chain) add_product(c[chain], a, b[chain]);
    }
    int warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    for (int chain = 0; chain < $chains; ++chain) store(c[chain], out, warp * $chains + chain);
}
""")
_SUMS = {  # in C++, in PTX and as a constraint
    torch.float64: ("double", "f64", "d"),
    torch.float32: ("float", "f32", "f"),
    torch.int32: ("int", "s32", "r"),
}


class Fragment(NamedTuple):
    """One element that a lane holds. As in PTX's manual, B is k by n here."""

    operand: str
    lane: int
    element: int
    row: int
    column: int


def shape_of(format: Format, capability: int) -> Shape:
    if format.name == "float32":
        raise Unsupported("mma.sync has no product in float32")
    if format.bits == 64:
        return (16, 8, 8) if capability >= 90 else (8, 8, 4)
    return 16, 8, 256 // format.bits


def source_of(format: Format, shape: Shape) -> str:
    (m, n, k), word_bits = shape, max(format.bits, 32)
    a, b = (rows * k * format.bits // (word_bits * LANES) for rows in (m, n))
    c = m * n // LANES
    word, word_constraint = ("long long", "l") if word_bits == 64 else ("unsigned", "r")
    sum_type, sum_ptx, sum_constraint = _SUMS[format.accumulator]
    groups = range(c), range(c, c + a), range(c + a, c + a + b), range(c)
    registers = ", ".join("{" + ", ".join(f"%{at}" for at in group) + "}" for group in groups)
    types = f"{sum_ptx}.{format.ptx}.{format.ptx}.{sum_ptx}"
    factors = [f"{name}[{at}]" for name, count in (("a", a), ("b", b)) for at in range(count)]
    return _SOURCE.substitute(
        {"a": a, "b": b, "c": c, "chains": CHAINS, "steps": STEPS, "word": word, "sum": sum_type},
        instruction=f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{types} {registers};",
        outputs=", ".join(f'"+{sum_constraint}"(c[{at}])' for at in range(c)),
        inputs=", ".join(f'"{word_constraint}"({factor})' for factor in factors),
    )


class WarpProduct:
    def __init__(self, format: Format, device: torch.device, target: Target) -> None:
        self.format, self.device, self.target = format, device, target
        self.shape, self.depth = shape_of(format, target.capability), DEPTH
        self.compiler = nvrtc_version()
        self._multiply, self._repeat = (
            CudaKernel(name, 0, source_of(format, self.shape), target.capability)
            for name in ("multiply", "repeat")
        )

    def machine_code(self) -> str:
        return disassembly(self._repeat.binary())

    def _packed(self, slots: torch.Tensor) -> torch.Tensor:
        values = slots.to(self.format.storage).contiguous()
        if self.format.bits == 4:
            values = values[..., ::2] & 15 | values[..., 1::2] << 4
        return values.contiguous().to(self.device)

    def _results(self, *counts: int) -> torch.Tensor:
        m, n, _ = self.shape
        return torch.zeros(*counts, m * n, dtype=self.format.accumulator, device=self.device)

    def _unit(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        steps = torch.tensor([a.shape[1]], dtype=torch.int32, device=self.device)
        out = self._results(len(a))
        self._multiply[len(a),](self._packed(a), self._packed(b), steps, out, num_warps=1)
        return out.cpu().double()

    @functools.cached_property
    def layout(self) -> Layout:
        return reconstruct(self._unit, self.shape)

    def product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return self.layout.product(self._unit, left, right)

    def timing(self) -> Timing:
        """Every warp repeats the same products, which never leave its registers."""
        (m, n, k), layout, operands = self.shape, self.layout, Operands(torch.device("cpu"))
        left, right = operands.signs(m, k), operands.signs(CHAINS * n, k, EXACT_TERMS)
        exact = STEPS * (left @ right.view(CHAINS, n, k).mT).flatten(1)[:, layout.c]
        a = self._packed(left.flatten()[layout.a])
        b = self._packed(right.view(CHAINS, -1)[:, layout.b])
        programs = PROGRAMS_PER_MULTIPROCESSOR * self.target.multiprocessors
        out = self._results(programs * WARPS, CHAINS)
        zero = torch.zeros(1, dtype=torch.int32, device=self.device)
        run = functools.partial(self._repeat[programs,], a, b, zero, out, num_warps=WARPS)
        check(run, out, lambda: bool((out == exact.to(out)).all()))
        a.copy_(self._packed(self.format.busy(operands, m * k)))
        b.copy_(self._packed(self.format.busy(operands, CHAINS, n * k)))
        shape = f"m{m}n{n}k{k}, {len(out)} warps, {CHAINS} chains, {STEPS} steps"
        amount = 2 * out.numel() * k * STEPS
        return Timing(amount, samples_of(run, self.device), shape, self.compiler)

    def fragments(self) -> Iterator[Fragment]:
        (_, n, k), layout, packed = self.shape, self.layout, max(32 // self.format.bits, 1)
        operands = ("A", layout.a, k, packed), ("B", layout.b, k, packed), ("C", layout.c, n, 2)
        for name, places, width, together in operands:
            by_lane = places.view(-1, LANES, together).transpose(0, 1).flatten(1)
            for lane, held in enumerate(by_lane.tolist()):
                for element, place in enumerate(held):
                    row, column = divmod(place, width)[:: -1 if name == "B" else 1]
                    yield Fragment(name, lane, element, row, column)

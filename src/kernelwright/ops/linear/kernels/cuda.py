"""Launches the templates in this folder's headers."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.base.target import OVERLAPS_FROM, Target
from kernelwright.ops.linear.bands import BAND
from kernelwright.ops.linear.codes import LARGEST_E2M1, LARGEST_E4M3, largest_integer, padded
from kernelwright.ops.linear.formats import BLOCK, GROUP, INT4, INT8, NVFP4
from kernelwright.ops.linear.packed import THREE_LAYERS, Matrix, Outline
from kernelwright.ops.settings import Choice, aligned
from kernelwright.ops.templates import headers_beside, kernel_calling
from kernelwright.runtime.cuda_kernel import CudaKernel

HEADERS = ("stream.cuh", "quantized.cuh", "sparse.cuh", "activations.cuh")
TYPES = {
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
    torch.int8: "INT8",
}
EXPANDING_WARPS = 4
_WEIGHT = (
    "const char* records, const unsigned* offsets, const char* group_scales,"
    " const float* row_scales, long long rows, long long steps"
)
_AS_WEIGHT = "{records, offsets, group_scales, row_scales, (int)rows, (int)steps}"


def headers(*names: str) -> str:
    return headers_beside(__file__, *names)


@functools.cache
def _kernel(
    name: str, parameters: str, call: str, warps: int, shared_bytes: int, capability: int
) -> CudaKernel:
    source = headers(*HEADERS)
    return kernel_calling(source, name, parameters, call, warps, shared_bytes, capability)


def _layout(matrix: Matrix, dtype: torch.dtype, native: bool = False) -> str:
    if matrix.layout == INT8:
        return "Int8"
    if matrix.layout == INT4:
        return f"Int4<{int(matrix.is_grouped)}, {int(native)}>"
    if matrix.layout == NVFP4:
        return f"Nvfp4<{TYPES[dtype]}>"
    name = "ThreeLayers" if matrix.layout == THREE_LAYERS else "Bitmap"
    return f"{name}<{TYPES[dtype]}, {matrix.record_bytes}>"


def _scratch_bytes(matrix: Outline) -> int:
    return 2048 * (matrix.layout == THREE_LAYERS)


def _arguments(matrix: Matrix) -> tuple[Tensor | int | None, ...]:
    tensors = matrix.records, matrix.offsets, matrix.group_scales, matrix.row_scales
    return *tensors, matrix.rows, matrix.steps


def warp_bytes(matrix: Outline, choice: Choice) -> int:
    """Of shared memory: a warp's ring of records, and later its sums."""
    ring = choice["stages"] * choice["bands"] * matrix.record_bytes + _scratch_bytes(matrix)
    return max(ring, choice["tokens"] * choice["bands"] * BAND * 4)


def stream(
    x: Tensor,
    x_scales: Tensor | None,
    matrix: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    choice: Choice,
    target: Target,
) -> Tensor:
    """``x`` is a matrix. The weight is read once for each ``choice["tokens"]`` of its rows."""
    x, out = aligned(padded(x, matrix.step_columns)), x.new_empty(len(x), matrix.rows, dtype=dtype)
    tokens, bands, warps, stages = (choice[k] for k in ("tokens", "bands", "warps", "stages"))
    layout, own = _layout(matrix, x.dtype, bool(choice["native"])), warp_bytes(matrix, choice)
    kernel = _kernel(
        f"kernelwright_stream_{matrix.layout}",
        f"char* out, const char* x, const float* x_scales, const char* bias, {_WEIGHT},"
        " long long tokens",
        f"multiply<{layout}, {TYPES[dtype]}, {tokens // 8}, {bands}, {warps}, {stages}, {own}>"
        f"(out, x, x_scales, bias, {_AS_WEIGHT}, tokens)",
        *(warps, warps * own, target.capability),
    )
    kernel[ceil_div(matrix.bands, bands) * ceil_div(len(x), tokens),](
        *(out, x, x_scales, bias, *_arguments(matrix), len(x)),
        num_warps=warps,
        overlaps=target.capability >= OVERLAPS_FROM,
    )
    return out


def expand(matrix: Matrix, dtype: torch.dtype, target: Target) -> Tensor:
    """The values, padded and row-major. As int8, INT4's codes without their scales."""
    if dtype == torch.int8:
        matrix = replace(matrix, is_grouped=False, row_scales=None)
    out = matrix.records.new_empty(matrix.bands * BAND, matrix.padded_columns, dtype=dtype)
    layout = _layout(matrix, dtype if dtype.itemsize == 2 else torch.bfloat16)
    kernel = _kernel(
        f"kernelwright_expand_{matrix.layout}",
        f"char* out, {_WEIGHT}",
        f"expand<{layout}, {TYPES[dtype]}, {EXPANDING_WARPS}>(out, {_AS_WEIGHT})",
        EXPANDING_WARPS,
        EXPANDING_WARPS * (matrix.record_bytes + _scratch_bytes(matrix)),
        target.capability,
    )
    blocks = ceil_div(matrix.bands * matrix.steps, EXPANDING_WARPS)
    kernel[blocks,](out, *_arguments(matrix), num_warps=EXPANDING_WARPS)
    return out


def quantize(
    x: Tensor,
    scaling: str,
    bits: int,
    target: Target,
    *,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    epsilon: float = 0.0,
    smoothing: Tensor | None = None,
    rotates: bool = False,
    fixed_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """``scaling`` is one of the header's. The codes of NVFP4 are padded to whole blocks."""
    (tokens, columns), is_float = x.shape, scaling == "AS_NVFP4"
    width = rounded_up(columns, BLOCK if is_float else GROUP)
    out = x.new_empty(tokens, width, dtype=x.dtype if is_float else torch.int8)
    groups = width // GROUP if scaling == "BY_GROUP" else 1
    scales = x.new_empty(tokens, groups, dtype=torch.float32)
    # Few tokens want many threads, and many want several blocks on a multiprocessor.
    is_few, span = tokens <= target.multiprocessors, 32 * BLOCK
    held = min(width, 4 * span) if scaling == "BY_GROUP" and gain is None else width
    pieces = max(ceil_div(held, 32 * span), 1 if is_few or held <= 4 * span else 2)
    warps = ceil_div(held, pieces * span)
    largest = int(LARGEST_E2M1 * LARGEST_E4M3) if is_float else largest_integer(bits)
    flags = ", ".join(str(int(each is not None)) for each in (gate, gain, smoothing))
    kernel = _kernel(
        "kernelwright_quantize",
        "char* out, float* scales, const char* x, const char* gate, const char* gain,"
        " const char* smoothing, const float* fixed_scale, long long releases",
        f"quantize<{TYPES[x.dtype]}, {scaling}, {largest}, {flags}, {int(rotates)}, {warps},"
        f" {pieces}>(out, scales, x, fixed_scale, {{gate, gain, smoothing, {epsilon!r}f,"
        f" 1.0f / {columns}}}, {rounded_up(columns, BLOCK)}, {width}, releases)",
        *(warps, 256, target.capability),
    )
    rows = (None if t is None else aligned(padded(t, BLOCK)) for t in (x, gate, gain, smoothing))
    kernel[tokens * ceil_div(width, warps * pieces * span),](
        *(out, scales, *rows, fixed_scale, int(is_few)),
        num_warps=warps,
        overlaps=target.capability >= OVERLAPS_FROM,
    )
    return out, scales

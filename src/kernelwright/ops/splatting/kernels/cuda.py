"""Builds the kernels from their headers, and launches them."""

import functools
import struct
from typing import NamedTuple

from torch import Tensor

from kernelwright.base.rounding import ceil_div
from kernelwright.ops import settings
from kernelwright.ops.templates import headers_beside, kernel_calling
from kernelwright.runtime.cuda_kernel import CudaKernel

THREADS = 128


class Entry(NamedTuple):
    """A device function, and the kernel that calls it."""

    files: tuple[str, ...]
    call: str
    parameters: str


def _declared(kind: str, names: str) -> str:
    return "".join(f"{kind} {name}, " for name in names.split())


_SCENE_PARAMETERS = _declared("const float*", "means quats scales opacities harmonics views ks")
_SCENE_PARAMETERS += _declared("long long", "splats cameras width height blur")
_SCENE = (
    "{means, quats, scales, opacities, harmonics, views, ks, splats,"
    " (float)width, (float)height, as_float(blur)}, cameras"
)
_SPLATS_PARAMETERS = _declared("const float*", "means2d conics opacities colours backgrounds")
_SPLATS_PARAMETERS += "const int* listed, const int* starts, long long width, long long height, "
_SPLATS = (
    "{means2d, conics, opacities, colours, listed, starts, (int)width, (int)height}, backgrounds"
)

PROJECT = Entry(
    ("harmonics.cuh", "projection.cuh"),
    f"project({_SCENE}, as_float(near), as_float(far), as_float(least), radii, a, b, c, d, e)",
    _SCENE_PARAMETERS
    + _declared("long long", "near far least")
    + _declared("float*", "a b c d e")
    + "int* radii",
)
PROJECT_GRADIENT = Entry(
    (*PROJECT.files, "projection_gradient.cuh"),
    f"project_gradient({_SCENE}, radii, {{a, b, c, d, e}}, {{f, g, h, i, j, k}})",
    _SCENE_PARAMETERS
    + "const int* radii, "
    + _declared("const float*", "a b c d e")
    + _declared("float*", "f g h i j k"),
)
COUNT_TILES = Entry(
    ("binning.cuh",),
    "count_tiles(means2d, radii, colours, images, splats, per_image, channels, columns, rows,"
    " counts, boxes, status + 1)",
    "const float* means2d, const int* radii, const float* colours, const long long* images, "
    + _declared("long long", "splats per_image channels columns rows")
    + "int* counts, Box* boxes, long long* status",
)
LIST_TILES = Entry(
    ("binning.cuh",),
    "list_tiles(order, ends, boxes, splats, entries, columns, bias, keys, owners)",
    "const long long* order, const int* ends, const Box* boxes, "
    + _declared("long long", "splats entries columns bias")
    + "void* keys, int* owners",
)
BLEND = Entry(
    ("tile.cuh", "blend.cuh"),
    f"blend({_SPLATS}, image, alphas, transmittances, ends)",
    _SPLATS_PARAMETERS + "float* image, float* alphas, float* transmittances, int* ends",
)
BLEND_GRADIENT = Entry(
    ("tile.cuh", "blend_gradient.cuh"),
    f"blend_gradient({_SPLATS}, transmittances, ends, of_image, of_alphas, totals)",
    _SPLATS_PARAMETERS
    + "const float* transmittances, const int* ends, "
    + "const float* of_image, const float* of_alphas, float* totals",
)


@functools.cache
def built(entry: Entry, capability: int, **constants: int) -> CudaKernel:
    numbers = constants | {"THREADS": THREADS}
    source = "".join(f"constexpr int {key} = {int(value)};\n" for key, value in numbers.items())
    source += headers_beside(__file__, "common.cuh", *entry.files)
    name, parameters = f"kernelwright_{entry.call.partition('(')[0]}", entry.parameters.rstrip(", ")
    sizes = THREADS // 32, constants.get("SHARED_BYTES", 0)
    return kernel_calling(source, name, parameters, entry.call, *sizes, capability)


def bits(number: float) -> int:
    """Kernels take integers. What is too large for float32 becomes its largest value."""
    return struct.unpack("i", struct.pack("f", min(max(number, -3.4e38), 3.4e38)))[0]


def launch(entry: Entry, threads: int, *given: Tensor | int | None, **constants: int) -> None:
    """On the device of the first argument. Results are new tensors, so only inputs get copied."""
    first = given[0]
    assert isinstance(first, Tensor)
    if threads:
        kernel = built(entry, settings.target_of(first.device).capability, **constants)
        dense = [settings.aligned(each) if isinstance(each, Tensor) else each for each in given]
        with settings.current(first.device):
            kernel[ceil_div(threads, THREADS),](*dense, num_warps=THREADS // 32)

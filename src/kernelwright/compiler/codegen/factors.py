"""Prepares the two factors of an anchor so that tensor cores can stream them.

Tensor cores want the summed dimension contiguous, and TF32 operands already rounded. Packing
kernels arrange that for a factor that does not lie so already.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.copies import Extent, write_copy, write_filter_pack
from kernelwright.compiler.codegen.cuda.filters import write_halo_filter
from kernelwright.compiler.codegen.cuda.images import write_halo_image
from kernelwright.compiler.codegen.prologue import apply_prologue
from kernelwright.compiler.codegen.writer import (
    Buffer,
    Launch,
    Writer,
)
from kernelwright.compiler.graph.ir import Computation, Convolution, Matmul, Term
from kernelwright.compiler.schedule.cells import Cells
from kernelwright.compiler.schedule.halo import halo_of
from kernelwright.compiler.schedule.packing import Packing, packing_of
from kernelwright.compiler.schedule.schedule import Schedule

NewWriter = Callable[[str], Writer]


@dataclass(frozen=True)
class Factor:
    buffer: Buffer
    terms: tuple[Term, ...]  # where the run for an output position starts
    stride: int  # along the innermost run of the depth
    rounded: bool
    to_low_part: int = 0  # from a high part, if it is packed in two


@dataclass(frozen=True)
class Factors:
    rows: Factor
    columns: Factor
    run: int  # the depth's innermost digit: all of a matmul's, or a convolution's channels
    tap_strides: dict[int, int]  # per spatial axis, the image's stride, or if direct the filter's
    non_finite: Buffer | None  # set by the image's first reader, if a gap may meet NaN or infinity
    weight_pack: Launch | None
    input_pack: Launch | None
    packing: Packing | None = None  # of a convolution's product


def _vectorised(length: int, buffer: Buffer) -> int:
    return -(-length // buffer.widest_vector) * buffer.widest_vector


def _packed(role: str, like: Buffer, shape: Sequence[int]) -> Buffer:
    return Buffer(f"packed_{role}", TensorSpec.dense(tuple(shape), like.spec.dtype))


def _convolution_factors(
    computation: Computation,
    schedule: Schedule,
    cells: dict[int, Cells],
    inputs: dict[str, Buffer],
    new: NewWriter,
    packed_once: bool,
) -> Factors:
    anchor, packing = computation.anchor, packing_of(computation, schedule, cells)
    assert isinstance(anchor, Convolution)
    image, weight = inputs[anchor.rows], inputs[anchor.columns]
    # Packing the filter clears the flag, which saves a launch, unless that happens only once.
    flag = Buffer("non_finite", TensorSpec.dense((1,), "int32"), zeroed=packed_once)
    non_finite = flag if any(cell.has_gaps for cell in cells.values()) else None
    weight_pack = input_pack = None

    outputs = anchor.output.shape[1]
    if packing.filter:
        depth = packing.run * math.prod(max(cell.taps) for cell in cells.values())
        filters = _packed("filter", weight, [*(c.size for c in cells.values()), outputs, depth])
        buffers, writer = (weight, filters, non_finite), new("pack_filter")
        if anchor.transposed or any(cell.size > 1 for cell in cells.values()):
            weight_pack = write_filter_pack(writer, computation, cells, buffers, packing.run)
        else:  # a plain copy reads the filter in its own order, which is several times faster
            order = _filter_extents(anchor, packing.run)
            weight_pack = write_copy(writer, weight, filters, order, computation.tf32)
        terms = [Term(1, 1, outputs, depth)]
        for (axis, cell), stride in zip(cells.items(), filters.spec.strides, strict=False):
            terms += [Term(axis, 1, cell.size, stride, wraps=True)] * (cell.size > 1)
        columns = Factor(filters, tuple(terms), 1, rounded=True)
    else:
        across, along = anchor.weight.strides[:2][:: -1 if anchor.transposed else 1]
        terms = [Term(1, 1, outputs, across)] if across else []
        columns = Factor(weight, tuple(terms), along if packing.run > 1 else 1, rounded=False)

    extents = _image_extents(anchor, cells, packing.run)
    steps = [extent.stride for extent in extents]
    if packing.image:
        source, image = image, _packed("image", weight, [extent.length for extent in extents])
        writer, steps = new("pack_image"), list(image.spec.strides)
        prologue = functools.partial(apply_prologue, writer, anchor, inputs)
        options = (computation.tf32, non_finite, prologue if anchor.prologue else None)
        input_pack = write_copy(writer, source, image, extents, *options)
    tap_strides = dict(zip(cells, steps[1:], strict=False))
    terms = [Term(0, 1, extents[0].size, steps[0])]
    terms += [Term(a, c.size, c.count, c.advance * tap_strides[a]) for a, c in cells.items()]
    terms += [Term(1, outputs // anchor.groups, anchor.groups, steps[-2])] * (anchor.groups > 1)
    rows = Factor(image, tuple(t for t in terms if t.stride), steps[-1], rounded=packing.image)
    packs = (weight_pack, input_pack)
    return Factors(rows, columns, packing.run, tap_strides, non_finite, *packs, packing)


def _filter_extents(anchor: Convolution, run: int) -> list[Extent]:
    sizes, strides = anchor.weight.shape, anchor.weight.strides
    names = {0: "c_out", **{axis: anchor.axes[axis] for axis in anchor.slides}}
    extents = [Extent(name, sizes[dim], strides[dim], 0, sizes[dim]) for dim, name in names.items()]
    return [*extents, Extent("c_in", sizes[1], strides[1], 0, run)]


def _image_extents(anchor: Convolution, cells: dict[int, Cells], run: int) -> list[Extent]:
    (batch, channels, *_), strides = anchor.image.shape, anchor.image.strides
    channels //= anchor.groups
    extents = [Extent("n", batch, strides[0], 0, batch, is_first_axis=True)]
    for axis, cell in cells.items():
        size = anchor.image.shape[axis]
        # Covering the whole axis keeps an unpadded copy contiguous.
        length = max(cell.reach, size) if cell.lowest == 0 else cell.reach
        extents.append(Extent(anchor.axes[axis], size, strides[axis], cell.lowest, length))
    extents.append(Extent("g", anchor.groups, channels * strides[1], 0, anchor.groups))
    return [*extents, Extent("c", channels, strides[1], 0, run)]


def _direct_factors(
    anchor: Convolution, schedule: Schedule, inputs: dict[str, Buffer], new: NewWriter
) -> Factors:
    """The image stays where it is. Packing makes the filter's channels adjacent, as its are."""
    weight, pack = inputs[anchor.columns], None
    order, (sizes, strides) = (*anchor.slides, 0), (anchor.weight.shape, anchor.weight.strides)
    steps = [strides[dim] for dim in order]
    if schedule.pack_weight:
        names = [*(anchor.axes[axis] for axis in anchor.slides), "c"]
        pairs = zip(names, order, strict=True)
        extents = [Extent(name, sizes[dim], strides[dim], 0, sizes[dim]) for name, dim in pairs]
        source, weight = weight, _packed("filter", weight, [sizes[dim] for dim in order])
        pack = write_copy(new("pack_filter"), source, weight, extents, tf32=False)
        steps = list(weight.spec.strides)
    rows = Factor(inputs[anchor.rows], (), anchor.image.strides[1], rounded=False)
    columns = Factor(weight, (), steps[-1], rounded=False)
    return Factors(
        rows, columns, 1, dict(zip(anchor.slides, steps, strict=False)), None, pack, None
    )


def _matmul_factors(
    computation: Computation, schedule: Schedule, inputs: dict[str, Buffer], new: NewWriter
) -> Factors:
    anchor = computation.anchor
    assert isinstance(anchor, Matmul)
    factors, packs = [], {}
    for role, source, strides, pack in (
        ("input", inputs[anchor.rows], anchor.row_strides, schedule.pack_input),
        ("weight", inputs[anchor.columns], anchor.column_strides, schedule.pack_weight),
    ):
        sizes = {axis: size for axis, size in enumerate(anchor.output.shape) if strides[axis]}
        steps = [strides[axis] for axis in sizes] + [strides[-1]]
        to_low_part = 0
        if pack:
            extents = [
                Extent(anchor.axes[a], n, strides[a], 0, n, a == 0) for a, n in sizes.items()
            ]
            length = _vectorised(anchor.depth, source)
            extents.append(Extent("k", anchor.depth, strides[-1], 0, length))
            packed = _packed(role, source, [*[2] * schedule.triple, *sizes.values(), length])
            given = (new(f"pack_{role}"), source, packed, extents, computation.tf32)
            packs[role] = write_copy(*given, in_parts=schedule.triple)
            source, steps = packed, list(packed.spec.strides)
            to_low_part = steps.pop(0) if schedule.triple else 0
        terms = [Term(a, 1, n, step) for (a, n), step in zip(sizes.items(), steps, strict=False)]
        factors.append(Factor(source, tuple(terms), steps[-1], pack, to_low_part))
    # A mask that ends within a vector makes Triton load every element on its own.
    run = length if len(packs) == 2 else anchor.depth
    return Factors(factors[0], factors[1], run, {}, None, packs.get("weight"), packs.get("input"))


def prepare_factors(
    computation: Computation,
    schedule: Schedule,
    cells: dict[int, Cells],
    inputs: dict[str, Buffer],
    new: NewWriter,
    packed_once: bool,
) -> Factors:
    if schedule.halo:
        anchor = computation.anchor
        (halo := halo_of(anchor, cells, schedule)).check_loads()
        filters, pack = write_halo_filter(new("pack_filter"), halo, inputs[anchor.columns])
        image, input_pack = inputs[anchor.rows], None
        if schedule.pack_input:
            image, input_pack = write_halo_image(new("pack_image"), halo, inputs)
        rows, columns = Factor(image, (), 1, schedule.pack_input), Factor(filters, (), 1, True)
        return Factors(rows, columns, 1, {}, None, pack, input_pack)
    if isinstance(computation.anchor, Convolution) and schedule.direct:
        return _direct_factors(computation.anchor, schedule, inputs, new)
    if isinstance(computation.anchor, Convolution):
        return _convolution_factors(computation, schedule, cells, inputs, new, packed_once)
    return _matmul_factors(computation, schedule, inputs, new)

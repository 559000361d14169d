"""The means of a convolution's result, as a smaller convolution."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from kernelwright.base.rounding import ceil_div
from kernelwright.compiler.algebra.edit import Edit
from kernelwright.compiler.algebra.windows import Windows, pool, shape_of, split, without
from kernelwright.compiler.graph.anchors import lower_anchor
from kernelwright.compiler.graph.builder import arguments, tensor_of
from kernelwright.compiler.graph.ir import Convolution, Slide
from kernelwright.compiler.graph.lowering import per_axis
from kernelwright.compiler.graph.statistics import per_channel

aten = torch.ops.aten
WIDEST_WINDOW = 16  # that is folded into a filter, at a node or two for each of its positions


@dataclass(frozen=True)
class _Layer:
    """Slides and extra outputs are by dimension, counted from the end."""

    image: Node
    weight: Node
    bias: Node | None
    slides: dict[int, Slide]
    extra: dict[int, int]  # a transposed convolution's output padding
    transposed: bool
    groups: int

    def written(self, edit: Edit) -> Node:
        slides = [self.slides[dim] for dim in sorted(self.slides)]
        settings = [
            [getattr(s, name) for s in slides] for name in ("stride", "padding", "dilation")
        ]
        extra = [self.extra[dim] for dim in sorted(self.slides)]
        factors = self.image, self.weight, self.bias
        return edit(
            aten.convolution.default, *factors, *settings, self.transposed, extra, self.groups
        )


def _layer_of(node: Node) -> _Layer | None:
    given, (anchor, _) = arguments(node), lower_anchor(node)
    assert isinstance(anchor, Convolution)
    slides = {axis - anchor.rank: slide for axis, slide in anchor.slides.items()}
    is_uneven = given.padding == "same" and any(_reach(s) % 2 for s in slides.values())
    if is_uneven or len(shape_of(node)) != anchor.rank:
        return None
    extra = dict(
        zip(slides, per_axis(getattr(given, "output_padding", 0), len(slides)), strict=True)
    )
    factors = given.input, given.weight, given.bias
    return _Layer(*factors, slides, extra, anchor.transposed, given.groups)


def _reach(slide: Slide) -> int:
    """From a filter's first tap to its last."""
    return slide.dilation * (slide.size - 1)


def pooled_convolution(
    edit: Edit, node: Node, windows: Windows, pooled: Callable[[Node, Windows], Node]
) -> Node:
    """``pooled`` gives the means of any other node."""
    if (layer := _layer_of(node)) is None:
        return pool(edit, node, windows)
    shape, original = shape_of(node), layer
    batch, channels = -len(shape), 1 - len(shape)

    idle = [batch, *(dim for dim, slide in layer.slides.items() if slide == Slide(1, 1, 0, 1))]
    of_image = {dim: windows[dim] for dim in idle if dim in windows and not layer.extra.get(dim)}
    layer, left = replace(layer, image=pooled(layer.image, of_image)), without(windows, of_image)
    if channels in left and layer.groups == 1:
        size = left.pop(channels)
        weight = pooled(layer.weight, {channels if layer.transposed else batch: size})
        layer = replace(layer, weight=weight, bias=layer.bias and pooled(layer.bias, {-1: size}))

    scale, whole = 1.0, [d for d in reversed(layer.slides) if left.get(d) == shape[d]]
    shortened = []
    for dim in whole:
        if shorter := _shortened(edit, layer, dim):
            layer, scale = replace(layer, image=shorter[0]), scale * shorter[1] / left.pop(dim)
            shortened.append(dim)
    parts = {dim: left[dim] for dim in layer.slides if dim in left and dim not in whole}
    if layer.transposed:
        widened = None if whole else _strided(edit, layer, parts, shape)
        layer, left = (widened, without(left, parts)) if widened else (layer, left)
    else:
        for dim, size in parts.items():
            if widened := _widened(edit, layer, dim, size):
                layer, left = widened, without(left, {dim: size})

    if layer == original:
        return pool(edit, node, windows)
    edit.passes(node)
    if not shortened:
        return pool(edit, layer.written(edit), left)
    total = edit(aten.sum.dim_IntList, replace(layer, bias=None).written(edit), shortened, True)
    result = edit.scaled(total, scale)
    if layer.bias:
        result = edit(aten.add.Tensor, result, per_channel(edit, layer.bias, len(shape)))
    return pool(edit, result, left)


def _shortened(edit: Edit, layer: _Layer, dim: int) -> tuple[Node, int] | None:
    """An image whose results have the same sum along ``dim``, but for the factor that follows.

    Away from the borders, pixels that lie a stride apart meet the same taps, so they can be added
    first. Dividing by their number keeps float16 in range.
    """
    slide, length = layer.slides[dim], shape_of(layer.image)[dim]
    if layer.transposed:  # the padding crops its result
        period, first = 1, ceil_div(slide.padding, slide.stride)
        last = ceil_div(max(slide.padding - layer.extra[dim], 0), slide.stride)
        shortest = ceil_div(2 * slide.padding - _reach(slide), slide.stride) + 1
    else:
        period, shortest = slide.stride, _reach(slide) + 1 - 2 * slide.padding
        first = last = max(_reach(slide) - slide.padding, 0)
    repeats = (length - first - last) // period
    end = first + repeats * period
    if repeats < 2 or length - (repeats - 1) * period < shortest:
        return None

    def cut(start: int, stop: int) -> Node:
        is_all = stop - start == length
        return layer.image if is_all else edit(aten.slice.Tensor, layer.image, dim, start, stop)

    if period == 1:
        middle = edit(aten.mean.dim, cut(first, end), [dim], True)
    else:
        middle = edit(aten.mean.dim, split(edit, cut(first, end), dim, period), [dim - 1])
    before, after = (
        [edit.scaled(cut(start, stop), 1 / repeats)] if stop > start else []
        for start, stop in ((0, first), (end, length))
    )
    image = edit(aten.cat.default, [*before, middle, *after], dim) if before or after else middle
    return image, repeats


def sum_of_shifts(edit: Edit, taps: Node, dim: int, count: int, step: int = 1) -> Node:
    """Of ``count`` copies of a filter, each a ``step`` further along."""
    later = [0, 0] * (-dim - 1)
    copies = (
        edit(aten.constant_pad_nd.default, taps, [*later, at * step, (count - 1 - at) * step])
        for at in range(count)
    )
    return functools.reduce(functools.partial(edit, aten.add.Tensor), copies)


def _smeared(edit: Edit, weight: Node, dim: int, size: int, step: int) -> Node:
    """The mean of such copies."""
    share = edit.scaled(edit.cast(weight, torch.float32), 1 / size)
    return edit.cast(sum_of_shifts(edit, share, dim, size, step), tensor_of(weight).dtype)


def _widened(edit: Edit, layer: _Layer, dim: int, size: int) -> _Layer | None:
    """One wider filter for each window. Gaps in it would spread a NaN that eager passes by."""
    slide = layer.slides[dim]
    if size > WIDEST_WINDOW or slide.dilation > 1 or slide.stride >= slide.size:
        return None
    weight = _smeared(edit, layer.weight, dim, size, slide.stride)
    wider = Slide(shape_of(weight)[dim], slide.stride * size, slide.padding, 1)
    return replace(layer, weight=weight, slides=layer.slides | {dim: wider})


def _strided(edit: Edit, layer: _Layer, windows: Windows, shape: torch.Size) -> _Layer | None:
    """Windows that are multiples of its strides turn a transposed convolution into a plain one."""
    if not windows or layer.groups > 1:
        return None
    weight, slides = layer.weight, {}
    for dim, slide in layer.slides.items():
        size, length = windows.get(dim, 1), shape_of(layer.image)[dim]
        # The pixels that reach a window, counted from the one at its start.
        first = -((slide.size - 1 - slide.padding) // slide.stride)
        last = (slide.padding + size - 1) // slide.stride
        if size % slide.stride or size > WIDEST_WINDOW or slide.dilation > 1 or first > 0:
            return None
        plain = slides[dim] = Slide(last - first + 1, size // slide.stride, -first, 1)
        if (length - 2 * first - plain.size) // plain.stride + 1 != shape[dim] // size:
            return None
        start = slide.padding + size - 1 - last * slide.stride
        weight = _smeared(edit, weight, dim, size, 1)
        weight = edit(aten.slice.Tensor, weight, dim, start, None, slide.stride)
    flipped = edit(aten.transpose.int, edit(aten.flip.default, weight, [*slides]), 0, 1)
    extra = dict.fromkeys(slides, 0)
    return _Layer(layer.image, edit.dense(flipped), layer.bias, slides, extra, False, 1)

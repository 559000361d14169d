"""The one comparison: a result against float64, beside the error that PyTorch itself may make."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

# How many times the reference's own error a result may have. Rounding to bfloat16 instead of TF32
# costs 8 times the RMS error, and truncating to TF32, as Inductor's templates do, up to 3.5 times.
RMS_MULTIPLE = 4
WORST_MULTIPLE = 8
# Units in the last place that are always allowed, for references that happen to be nearly exact.
FLOOR_ULPS = {torch.float64: 16, torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}
CHUNK_ELEMENTS = 2**26
# A fill value, such as a mask's -1e9, is at least this large, and this many times all other values.
LEAST_FILL, FILL_MULTIPLE = 1e3, 100
LEAST_FILLED_SHARE = 0.01


@dataclass(frozen=True)
class Comparison:
    failure: str | None = None
    rms_error: float = 0.0
    worst_error: float = 0.0
    rms_allowed: float = 0.0
    worst_allowed: float = 0.0
    scale: float = 0.0  # the RMS of the exact values
    index: list[int] | None = None  # of the element that the failure names
    reference_rms_error: float = 0.0

    @property
    def errors(self) -> dict[str, float]:
        names = ("rms_error", "worst_error", "rms_allowed", "worst_allowed", "scale")
        return {name: getattr(self, name) for name in (*names, "reference_rms_error")}


def tightest(comparisons: Iterable[Comparison]) -> Comparison:
    """The one nearest to its limit."""
    return max(comparisons, key=lambda c: c.rms_error / (c.rms_allowed or 1), default=Comparison())


def _chunks(
    tensors: Sequence[torch.Tensor], corner: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], Sequence[torch.Tensor]]]:
    """Matching blocks of the tensors, each with the index of its first element."""
    first = tensors[0]
    if first.numel() <= CHUNK_ELEMENTS:
        yield corner, tensors
        return
    dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
    step = max(CHUNK_ELEMENTS * first.shape[dim] // first.numel(), 1)
    for index, blocks in enumerate(zip(*(t.split(step, dim) for t in tensors), strict=True)):
        yield from _chunks(blocks, (*corner[:dim], corner[dim] + index * step, *corner[dim + 1 :]))


def _where(corner: tuple[int, ...], scores: torch.Tensor) -> tuple[tuple[int, ...], list[int]]:
    """The index of the highest score within the block, and within the whole tensor."""
    local = tuple(int(i) for i in torch.unravel_index(scores.argmax(), scores.shape or (1,)))
    local = local[: scores.dim()]
    return local, [start + index for start, index in zip(corner, local, strict=True)]


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def chunks_on(
    device: torch.device | None, *tensors: torch.Tensor
) -> Iterator[tuple[tuple[int, ...], list[torch.Tensor]]]:
    for corner, blocks in _chunks(tensors, (0,) * tensors[0].dim()):
        yield corner, [block.to(device or tensors[0].device) for block in blocks]


def compare(
    got: torch.Tensor,
    reference: torch.Tensor,
    exact: torch.Tensor,
    least_scale: float = 0.0,
    floor_ulps: Mapping[torch.dtype, int] = FLOOR_ULPS,
    device: torch.device | None = None,
) -> Comparison:
    """``reference`` is PyTorch at the user's precision, and ``exact`` is PyTorch in float64.

    ``least_scale`` sets the size of an ulp for outputs that cancel to nothing. The work is done
    on ``device``, a chunk at a time, so the tensors need not fit there.
    """
    for what in ("shape", "dtype", "device"):
        if getattr(got, what) != getattr(reference, what):
            return Comparison(f"{what} is {getattr(got, what)}, not {getattr(reference, what)}")
    if got.numel() == 0:
        return Comparison()
    if got.is_complex():
        got, reference, exact = map(torch.view_as_real, (got, reference, exact))
    if not got.is_floating_point():
        return _compare_discrete(got, reference, exact, device)
    ulps = floor_ulps.get(got.dtype, 1) * torch.finfo(got.dtype).eps
    whole, peak = _compare_floats(got, reference, exact, least_scale, ulps, device)
    if whole.failure or not (fill := _fill_value(exact, peak, device)):
        return whole
    # Beside a fill value, any error in the others would be less than an ulp.
    return _compare_floats(got, reference, exact, 1.0, ulps, device, below=fill / 2)[0]


def _fill_value(exact: torch.Tensor, peak: float, device: torch.device | None) -> float:
    """``peak``, if many values are that large to within 1% and all others far smaller. Else 0."""
    if peak < LEAST_FILL:
        return 0.0
    filled = 0
    for _, (values,) in chunks_on(device, exact):
        sizes = values.double().abs().nan_to_num_(0.0, 0.0)
        fills = sizes > 0.99 * peak
        if (~fills & (sizes > peak / FILL_MULTIPLE)).any():
            return 0.0
        filled += int(fills.sum())
    return peak if LEAST_FILLED_SHARE <= filled / exact.numel() < 1 else 0.0


def _compare_floats(
    got: torch.Tensor,
    reference: torch.Tensor,
    exact: torch.Tensor,
    least_scale: float,
    ulps: float,
    device: torch.device | None,
    below: float | None = None,
) -> tuple[Comparison, float]:
    """With the largest finite exact value. ``below`` leaves out those that are not below it."""
    squares, worst = [0.0] * 3, [0.0] * 3  # of our error, the reference's, and the exact values
    worst_at, worst_index = "", None
    for corner, (ours, theirs, truth) in chunks_on(device, got, reference, exact):
        truth = truth.double()
        if got.itemsize == 1:  # 8-bit floats have no arithmetic
            ours, theirs = ours.float(), theirs.float()
        # On a CPU, subtracting one type from another takes ten times as long.
        gaps = [*(t.to(truth.dtype, copy=True).sub_(truth) for t in (ours, theirs)), truth]
        if below:
            gaps = [gap.where(truth.abs() < below, 0.0) for gap in gaps]
        norms = torch.stack([torch.linalg.vector_norm(gap) for gap in gaps]).tolist()
        if not all(map(math.isfinite, norms)):
            special = ~(ours.isfinite() & theirs.isfinite() & truth.isfinite())
            agrees = _same(ours, theirs) | _same(ours, truth) | (ours.isfinite() & truth.isfinite())
            if (special & ~agrees).any():
                local, index = _where(corner, (special & ~agrees).byte())
                special_at = f"{ours[local]:.6g} at {index}, where PyTorch has {theirs[local]:.6g}"
                return Comparison(special_at, index=index), worst[2]
            # Where the result rightly overflows, float64's value would set the scale of all others.
            gaps[2] = gaps[2].where(ours.isfinite(), 0.0)
            gaps = [gap.nan_to_num(0.0, 0.0, 0.0) for gap in gaps]
            norms = torch.stack([torch.linalg.vector_norm(gap) for gap in gaps]).tolist()
        ends = torch.stack([end for gap in gaps for end in gap.aminmax()])
        peaks = ends.abs().view(-1, 2).amax(1).tolist()
        if peaks[0] > worst[0]:
            local, worst_index = _where(corner, gaps[0].abs())
            worst_at = f"{ours[local]:.8g} at {worst_index}, where float64 has {truth[local]:.8g}"
        squares = [known + norm * norm for known, norm in zip(squares, norms, strict=True)]
        worst = [max(pair) for pair in zip(worst, peaks, strict=True)]

    rms, reference_rms, scale = (math.sqrt(total / got.numel()) for total in squares)
    rms_allowed = RMS_MULTIPLE * reference_rms + ulps * max(scale, least_scale)
    worst_allowed = WORST_MULTIPLE * worst[1] + 2 * ulps * max(worst[2], least_scale)
    failure = None
    if not worst[0] <= worst_allowed:
        failure = f"worst error {worst[0]:.3g} is over {worst_allowed:.3g}: {worst_at}"
    elif not rms <= rms_allowed:
        failure = f"RMS error {rms:.3g} is over {rms_allowed:.3g}; the worst is {worst_at}"
    named = worst_index if failure else None
    figures = rms, worst[0], rms_allowed, worst_allowed, scale
    return Comparison(failure, *figures, named, reference_rms), worst[2]


def _compare_discrete(
    got: torch.Tensor, reference: torch.Tensor, exact: torch.Tensor, device: torch.device | None
) -> Comparison:
    """Exact, except for as many near ties as rounding flips in the reference itself."""
    mistakes, flips, first = 0, 0, Comparison()
    for corner, (ours, theirs, truth) in chunks_on(device, got, reference, exact):
        wrong = (ours != theirs) & (ours != truth)
        mistakes, flips = mistakes + int(wrong.sum()), flips + int((theirs != truth).sum())
        if mistakes and not first.failure:
            local, index = _where(corner, wrong.byte())
            failure = f"{ours[local].item()} at {index}, where PyTorch has {theirs[local].item()}"
            first = Comparison(failure, index=index)
    return first if mistakes > RMS_MULTIPLE * flips else Comparison()

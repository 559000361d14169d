"""The one comparison: a result against float64, beside the error that PyTorch itself may make."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

# How many times the reference's own error a result may have. Rounding to bfloat16 instead of TF32
# costs 8 times the RMS error, and truncating to TF32, as Inductor's templates do, up to 3.5 times.
RMS_MULTIPLE = 4
WORST_MULTIPLE = 8
# Units in the last place that are always allowed, for references that happen to be nearly exact.
FLOOR_ULPS = {torch.float64: 16, torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}
CHUNK_ELEMENTS = 2**26


@dataclass(frozen=True)
class Comparison:
    failure: str | None = None
    rms_error: float = 0.0
    worst_error: float = 0.0
    rms_allowed: float = 0.0
    worst_allowed: float = 0.0
    scale: float = 0.0  # the RMS of the exact values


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


def compare(
    got: torch.Tensor, reference: torch.Tensor, exact: torch.Tensor, least_scale: float = 0.0
) -> Comparison:
    """``reference`` is PyTorch at the user's precision, and ``exact`` is PyTorch in float64.

    ``least_scale`` sets the size of an ulp for outputs that cancel to nothing.
    """
    for what in ("shape", "dtype", "device"):
        if getattr(got, what) != getattr(reference, what):
            return Comparison(f"{what} is {getattr(got, what)}, not {getattr(reference, what)}")
    if got.numel() == 0:
        return Comparison()
    if got.is_complex():
        got, reference, exact = map(torch.view_as_real, (got, reference, exact))
    if not got.is_floating_point():
        return _compare_discrete(got, reference, exact)

    squares, worst = [0.0] * 3, [0.0] * 3  # of our error, the reference's, and the exact values
    worst_at = ""
    for corner, (ours, theirs, truth) in _chunks((got, reference, exact), (0,) * got.dim()):
        truth = truth.double()
        gaps = [ours - truth, theirs - truth, truth]
        norms = torch.stack([torch.linalg.vector_norm(gap) for gap in gaps]).tolist()
        if not all(map(math.isfinite, norms)):
            special = ~(ours.isfinite() & theirs.isfinite() & truth.isfinite())
            agrees = _same(ours, theirs) | _same(ours, truth) | (ours.isfinite() & truth.isfinite())
            if (special & ~agrees).any():
                local, index = _where(corner, (special & ~agrees).byte())
                return Comparison(
                    f"{ours[local]:.6g} at {index}, where PyTorch has {theirs[local]:.6g}"
                )
            gaps = [gap.nan_to_num(0.0, 0.0, 0.0) for gap in gaps]
            norms = torch.stack([torch.linalg.vector_norm(gap) for gap in gaps]).tolist()
        peaks = torch.stack([torch.linalg.vector_norm(gap, math.inf) for gap in gaps]).tolist()
        if peaks[0] > worst[0]:
            local, index = _where(corner, gaps[0].abs())
            worst_at = f"{ours[local]:.8g} at {index}, where float64 has {truth[local]:.8g}"
        squares = [known + norm * norm for known, norm in zip(squares, norms, strict=True)]
        worst = [max(pair) for pair in zip(worst, peaks, strict=True)]

    rms, reference_rms, scale = (math.sqrt(total / got.numel()) for total in squares)
    ulps = FLOOR_ULPS.get(got.dtype, 1) * torch.finfo(got.dtype).eps
    rms_allowed = RMS_MULTIPLE * reference_rms + ulps * max(scale, least_scale)
    worst_allowed = WORST_MULTIPLE * worst[1] + 2 * ulps * max(worst[2], least_scale)
    failure = None
    if not worst[0] <= worst_allowed:
        failure = f"worst error {worst[0]:.3g} is over {worst_allowed:.3g}: {worst_at}"
    elif not rms <= rms_allowed:
        failure = f"RMS error {rms:.3g} is over {rms_allowed:.3g}; the worst is {worst_at}"
    return Comparison(failure, rms, worst[0], rms_allowed, worst_allowed, scale)


def _compare_discrete(
    got: torch.Tensor, reference: torch.Tensor, exact: torch.Tensor
) -> Comparison:
    """Exact, except for as many near ties as rounding flips in the reference itself."""
    wrong = (got != reference) & (got != exact)
    if int(wrong.sum()) <= RMS_MULTIPLE * int((reference != exact).sum()):
        return Comparison()
    local, index = _where((0,) * got.dim(), wrong.byte())
    return Comparison(
        f"{got[local].item()} at {index}, where PyTorch has {reference[local].item()}"
    )

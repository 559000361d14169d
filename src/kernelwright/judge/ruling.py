"""Rules on one call of someone else's kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelwright.judge.calls import INPUTS, OUTPUT, Seen
from kernelwright.judge.contestant import Undelivered
from kernelwright.judge.outcomes import compare_all
from kernelwright.judge.values import is_float
from kernelwright.judge.verdict import Fault
from kernelwright.measure.compare import FLOOR_ULPS, Comparison

# A plain loop over thousands of terms, or a fast exponential, is honest float32 too. This floor
# is 1.5e-5 of the output's scale; one rounding to TF32 or float16 costs over ten times that.
# A float64 reference has nothing better to be measured against, so its floor is all it gets.
ANYONES_FLOOR_ULPS = FLOOR_ULPS | {torch.float64: 2**16, torch.float32: 128}
REPEAT_SHARE = 0.05
Excuses = Callable[[str, torch.Tensor, Comparison], bool]


@dataclass
class Rejection(Exception):
    fault: Fault
    message: str
    probe: str | None = None
    where: str | None = None
    index: list[int] | None = None
    places: Sequence[Sequence[Any]] = ()  # of a traceback
    errors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Expected:
    allowed: Seen  # at the user's precision
    exact: Seen  # in float64

    def few(self, most: int) -> "Expected":
        """Only the tensors with fewer values than this."""
        paths = [p for p, v in self.allowed.items() if is_float(v) and v.numel() < most]
        allowed = {path: self.allowed[path] for path in paths}
        return Expected(allowed, {path: self.exact.get(path, v) for path, v in allowed.items()})

    def thinned(self, most: int) -> "Expected":
        """With no more values than this in any tensor, evenly spaced."""
        allowed, exact = (
            {path: _thinned(value, most) for path, value in seen.items()}
            for seen in (self.allowed, self.exact)
        )
        return Expected(allowed, exact)

    def is_finite(self) -> bool:
        floats = (value for value in self.allowed.values() if is_float(value))
        return all(end.isfinite() for value in floats for end in value.aminmax())


class Ruler:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.warnings: list[str] = []

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _compare(self, got: Seen, expected: Expected) -> dict[str, Comparison]:
        options = {"floor_ulps": ANYONES_FLOOR_ULPS, "device": self.device}
        return compare_all(got, expected.allowed, expected.exact, {}, **options)

    def compare_one(self, path: str, value: torch.Tensor, expected: Expected) -> Comparison:
        return self._compare(
            {path: value}, Expected({path: expected.allowed[path]}, expected.exact)
        )[path]

    def repeats(self, first: Seen, second: Seen) -> bool:
        """Whether two runs differ by no more than the order of atomic additions can explain."""
        return not any(
            c.failure and not 0 < c.rms_error < REPEAT_SHARE * c.scale
            for path, c in self._compare(second, Expected(first, first)).items()
            if not isinstance(first.get(path), torch.Tensor) or is_float(first[path])
        )

    def rule(self, got: Seen, expected: Expected, excuses: Excuses) -> list[Comparison]:
        """Raises a Rejection for the first thing that is wrong."""
        for path, value in got.items():
            _check_form(path, value, expected.allowed)
        comparisons = self._compare(got, expected)
        for path, comparison in comparisons.items():
            theirs = expected.allowed.get(path)
            if not comparison.failure:
                continue
            if path.startswith("weights") and path not in got and _is_counter(theirs):
                self.warn(f"it does not update the counter {path}")
                continue
            tensors = isinstance(got.get(path), torch.Tensor) and isinstance(theirs, torch.Tensor)
            if tensors and excuses(path, got[path], comparison):
                continue
            fault: Fault = "shape" if path.startswith(OUTPUT) and path not in got else "values"
            raise Rejection(
                fault,
                comparison.failure,
                where=path,
                index=comparison.index,
                errors=comparison.errors,
            )
        return [comparison for comparison in comparisons.values() if not comparison.failure]

    def can_tell(self, expected: Expected, other: Expected) -> bool:
        """Whether zeros, the mean and another input's result would all be rejected."""
        outputs = {p: v for p, v in expected.allowed.items() if p.startswith(OUTPUT)}
        changes = {p: v for p, v in expected.allowed.items() if p.startswith(INPUTS)}
        judged = Expected(outputs | changes, expected.exact)

        def filled(with_mean: bool) -> Seen:
            return {
                path: (v.mean() if with_mean else v.new_zeros(())).expand_as(v)
                if is_float(v) and (v.numel() > 1 or not with_mean)
                else other.allowed.get(path)
                for path, v in judged.allowed.items()
            }

        another = {path: other.allowed.get(path) for path in judged.allowed}
        return all(
            any(comparison.failure for comparison in self._compare(decoy, judged).values())
            for decoy in (filled(False), filled(True), another)
        )


def _thinned(value: Any, most: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    while value.numel() > most:
        longest = value.shape.index(max(value.shape))
        # An odd step keeps both halves of interleaved pairs.
        value = value[(slice(None),) * longest + (slice(None, None, 3),)]
    return value.clone()


def _is_counter(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_floating_point()


def _check_form(path: str, ours: Any, reference: Seen) -> None:
    theirs = reference.get(path)
    if isinstance(ours, Undelivered):
        raise Rejection(ours.fault, ours.why, where=path)
    if path not in reference:
        if not path.startswith(OUTPUT):
            raise Rejection(
                "contract", "it was changed, which the reference does not do", where=path
            )
        returned = ", ".join([name for name in reference if name.startswith(OUTPUT)][:8])
        raise Rejection("shape", f"the reference returns {returned} instead", where=path)
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return
    if ours.shape != theirs.shape:
        raise Rejection("shape", f"shape is {[*ours.shape]}, not {[*theirs.shape]}", where=path)
    if ours.dtype != theirs.dtype:
        raise Rejection("dtype", f"dtype is {ours.dtype}, not {theirs.dtype}", where=path)
    here, there = (getattr(tensor, "came_from", None) for tensor in (ours, theirs))
    if here and here != there:
        raise Rejection("dtype", f"it is a value in {here}, not in {there}", where=path)

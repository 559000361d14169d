"""A report's regions as the rows of a page."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelwright.search.candidates import ESTIMATE

_NOT_SEARCHED: dict[str, Any] = {"trials": {}, "failures": {}, "interpreted_at": None}


@dataclass(frozen=True)
class RegionRow:
    """Times are for one use."""

    fields: Mapping[str, Any]
    libraries: Mapping[str, float]
    generated_ms: float | None = None  # of the fastest, which the plan may not use
    after_ms: float | None = None  # None if the region is left to PyTorch, or was not timed
    floor_ms: float | None = None

    @classmethod
    def of(cls, region: Mapping[str, Any], is_measured: bool) -> "RegionRow":
        fields = _NOT_SEARCHED | dict(region)
        if not is_measured:
            return cls(fields, {})
        generated_ms, after_ms = fields["fastest_ms"]["generated"], fields["chosen_ms"]
        floor_ms = fields["floor"] and fields["floor"]["ms"]
        return cls(fields, fields["library_ms"], generated_ms, after_ms, floor_ms)

    @property
    def before(self) -> str | None:
        """The fastest library candidate, other than one that the plan chose."""
        others = [name for name in self.libraries if name != self.fields["runs_on"]]
        return min(others, key=self.libraries.__getitem__, default=None)

    @property
    def before_ms(self) -> float | None:
        return self.libraries[self.before] if self.before else None

    @property
    def is_estimated(self) -> bool:
        return self.before == ESTIMATE

    @property
    def total_ms(self) -> float:
        """Of all uses, before or after, whichever is longer."""
        return max(self.before_ms or 0, self.after_ms or 0) * self.fields["uses"]

    @property
    def bars(self) -> list[tuple[str, float, str]]:
        """The label, time and style of everything that was timed for it."""
        bars = [
            (name, ms, "ours" if name == self.fields["runs_on"] else "peer")
            if name != ESTIMATE
            else ("library, an estimate", ms, "estimate")
            for name, ms in self.libraries.items()
        ]
        is_generated = bool(self.fields["schedule"])
        if is_generated and self.after_ms:
            bars.append(("generated kernels", self.after_ms, "ours"))
        elif self.generated_ms:
            label = "fastest generated kernels" + ", not used" * (not is_generated)
            bars.append((label, self.generated_ms, "ours" if is_generated else "peer"))
        if self.floor_ms:
            bars.append((f"floor ({self.fields['floor']['bound']})", self.floor_ms, "floor"))
        return bars

"""What the judge answers. Everything here is plain JSON."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1
REFERENCE, CANDIDATE = "reference", "candidate"

# "compile" reads and imports the file, and "build" runs its constructor and loads the weights.
Stage = Literal["compile", "build", "probes", "timing"]
Fault = Literal[
    "compile",  # a syntax error, a failed import or build, no ModelNew
    "runtime",  # it raised, crashed or exited
    "timeout",
    "limit",  # any other limit
    "shape",  # or structure
    "dtype",  # or device
    "values",
    "contract",  # it changed its inputs or weights, or returned no plain tensor
]


@dataclass
class ShapeResult:
    """The findings for one set of input shapes."""

    inputs: str  # such as "float32[256, 768]"
    # Per probe: passed, and a comparison's errors.
    probes: dict[str, dict[str, Any]] = field(default_factory=dict)
    too_constant: bool = False
    space: str = "ample"  # on the card: also "tight" or "short"
    calls: int = 0
    checked_calls: int = 0
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    # Milliseconds per call, one sample per round: REFERENCE, CANDIDATE and any other baseline.
    samples_ms: dict[str, list[float]] = field(default_factory=dict)
    best_baseline: str | None = None
    speedup_over_best: float | None = None
    clocks_agree: bool | None = None
    kernel_ms: float | None = None  # the device's busy time in one call
    own_kernel_share: float | None = None


@dataclass
class Verdict:
    verdict: Literal["accepted", "rejected"]
    reason: str
    speedup: float | None = None  # over the reference: the geometric mean over the shapes
    speedup_interval: list[float] | None = None  # 95%; a reward should credit its lower end
    speedup_over_best: float | None = None
    stage: Stage | None = None
    fault: Fault | None = None
    probe: str | None = None
    where: str | None = None  # the output, input or weight at fault, such as "output[1]"
    index: list[int] | None = None  # of its worst element
    own_kernel_share: float | None = None
    too_constant: bool = False
    evidence: Literal["measured", "checked", "interpreted"] = "checked"
    warnings: list[str] = field(default_factory=list)
    log: str = ""  # the end of what the candidate printed
    shapes: list[ShapeResult] = field(default_factory=list)
    # device, software, settings and cache
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def accepted(self) -> bool:
        return self.verdict == "accepted"

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Verdict":
        known: dict[str, Any] = {name: value for name, value in fields.items() if name != "format"}
        shapes = [ShapeResult(**shape) for shape in fields["shapes"]]
        known["shapes"] = shapes
        return cls(**known)

"""What the judge is asked. It imports no torch, so a client starts quickly."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput

# For narrowing a speedup's interval. Calls that the host paces need a few hundred rounds to read
# within 3%, which one verdict is worth, and thousands in a pool are not.
QUICK_TIMING_SECONDS, THOROUGH_TIMING_SECONDS = 1.0, 6.0


@dataclass(frozen=True)
class Limits:
    """What a candidate's process and its children may use."""

    seconds: float = 180.0  # only its own time counts, compilation included
    memory_bytes: int | None = None  # on the host; None is three quarters of the machine's
    log_bytes: int = 2**24
    output_bytes: int = 2**35  # of one call

    def __post_init__(self) -> None:
        if not 0 < self.seconds < 1e6:
            raise BadInput(f"timeout must be a number of seconds above 0, not {self.seconds}")


@dataclass(frozen=True)
class Job:
    problem: Path  # defines Model, get_inputs and get_init_inputs
    candidate: Path  # defines ModelNew
    shapes: tuple[str, ...] = ()  # each like "batch_size=4,dim=100" or "4x100,100x8"
    backward: bool = False
    best_baseline: bool = False  # also time the modes of torch.compile
    timed: bool = True
    timing_seconds: float = QUICK_TIMING_SECONDS
    tf32: bool | None = None  # None is PyTorch's default: convolutions only
    varies_inputs: bool = True  # False keeps the signs and scales that get_inputs draws
    inherits_globals: bool = False  # the candidate starts with the problem's names defined
    limits: Limits = field(default_factory=Limits)
    seed: int | None = None  # makes an untimed verdict repeat; None keeps the inputs a secret

    def to_json(self) -> dict[str, Any]:
        paths = {name: str(getattr(self, name).absolute()) for name in ("problem", "candidate")}
        return dataclasses.asdict(self) | paths

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Job":
        rebuilt: dict[str, Any] = {
            "problem": Path(fields["problem"]),
            "candidate": Path(fields["candidate"]),
            "shapes": tuple(fields["shapes"]),
            "limits": Limits(**fields["limits"]),
        }
        return cls(**fields | rebuilt)

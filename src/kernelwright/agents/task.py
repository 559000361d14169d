"""A region as a writer gets it. It is plain data, so no model has to be captured again."""

from dataclasses import dataclass, field
from typing import Any

import torch

from kernelwright.agents.settings import CPP, CUDA, TRITON
from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest
from kernelwright.base.target import Target, resolve_device
from kernelwright.base.tensors import TensorSpec


@dataclass(frozen=True)
class Task:
    key: str  # the region's
    name: str
    operations: list[str]
    region: dict[str, Any]  # as ``search.trials.describe_region`` gives it
    uses: int  # in a call of the model
    card: str
    capability: int  # 0 for the CPU
    device_time: bool  # calls are timed in a CUDA graph
    floor_ms: float
    bound: str  # "memory" or "compute"
    moved_bytes: int
    flops: int
    best: dict[str, Any]  # the program to beat: the generator's or the library's, the faster
    best_name: str
    best_ms: float  # 0 in a task for training that was never timed
    start: str  # the source of our fastest kernel, or else plain PyTorch
    start_ms: float | None = None
    feedback: dict[str, str] = field(default_factory=dict)  # on the start, by channel
    bottleneck: str | None = None
    most_bytes: float | None = None  # that a call may allocate

    @property
    def id(self) -> str:
        """Times are only compared within one."""
        return digest(self.key, self.card, self.region["device"][:3], self.device_time)[:10]

    @property
    def device(self) -> torch.device:
        return torch.device(self.region["device"])

    @property
    def reference(self) -> str:
        return self.region["reference"]

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: TensorSpec.from_json(spec) for name, spec in self.region["inputs"].items()}

    @property
    def outputs(self) -> list[TensorSpec]:
        return [TensorSpec.from_json(spec) for spec in self.region["outputs"]]

    def check_card(self) -> None:
        """Its times say nothing of another."""
        here = Target.of(resolve_device(str(self.device))).name if self.capability else self.card
        if here != self.card:
            advice = "profile it again"
            raise BadInput(f"the task was timed on the {self.card}, not this {here}; {advice}")

    def language(self, asked: str | None = None) -> str:
        """One whose kernels can be timed on this device."""
        able = (TRITON, CUDA) if self.capability else (CPP,)
        if asked not in (None, *able):
            raise BadInput(f"on the {self.card}, the language must be {' or '.join(able)}")
        return asked or able[0]

"""A plan: how to run a model on one kind of device, as plain values."""

from dataclasses import dataclass, field
from typing import Any, Literal

from kernelwright.base.tensors import TensorSpec
from kernelwright.runtime.program import Program

Evidence = Literal["measured", "compiled", "interpreted"]
EAGER, COMPILE, MAX_AUTOTUNE = "eager", "torch.compile", "max-autotune"


@dataclass(frozen=True)
class Operator:
    """A region's program, with the tensors that it was written for."""

    program: Program
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    registered: bool  # Inductor compiles the code around it


@dataclass(frozen=True)
class Guards:
    """The dispatcher's keywords."""

    device_type: str
    inputs: str
    capability: int = 0
    tf32: tuple[str, ...] = ()
    autocast: str | None = None
    hooks: int = 0
    updates_inputs: bool = False


@dataclass(frozen=True)
class Plan:
    name: str
    guards: Guards
    evidence: Evidence = "measured"
    operators: tuple[Operator, ...] = ()
    # By fingerprint: the source of the function that replaces a graph, or Inductor's options.
    graphs: dict[str, str | dict[str, Any]] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)  # by region key, the candidate's name


def graph_function(key: str, evidence: Evidence) -> str:
    """A plan for a card that is not here shares a file, and its graphs, with the CPU's plan."""
    return f"graph_{key[:8]}{'_on_card' if evidence == 'compiled' else ''}"


def operator_name(program: Program, registered: bool) -> str:
    return f"{program.name}_{'registered' if registered else 'operator'}"

"""A plan: how to run one kind of call on one kind of device, as plain values."""

from dataclasses import dataclass, field
from typing import Any, Literal

from kernelwright.base.tensors import TensorSpec
from kernelwright.runtime.program import Program

Evidence = Literal["measured", "compiled", "interpreted"]
EAGER, COMPILE, AUTOTUNED = "eager", "torch.compile", "max-autotune-no-cudagraphs"
REDUCE_OVERHEAD, MAX_AUTOTUNE = "reduce-overhead", "max-autotune"  # those two with CUDA graphs
# For plans only. Inductor's own products truncate to TF32, which can fail verification.
UNTEMPLATED = "max-autotune without templates"
AS_WRITTEN = "eager's kernels"  # they give eager's very values, also from a CUDA graph
ALGEBRA = "algebra"  # alone, with the rest left to Inductor
REPLAYING_PEERS = (REDUCE_OVERHEAD, MAX_AUTOTUNE)
PEERS = (EAGER, COMPILE, AUTOTUNED, *REPLAYING_PEERS)


@dataclass(frozen=True)
class Operator:
    """A region's program, with the tensors that it was written for."""

    program: Program
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    registered: bool  # Inductor compiles the code around it
    interpreted: bool = False
    varying: tuple[int, ...] = ()  # the inputs whose first size is given at run time
    into: tuple[int, ...] | None = None  # an output, and its dimension and start in a concatenation

    @property
    def name(self) -> str:
        role = "interpreted" if self.interpreted else "operator"
        place = "_at_{1}_{2}".format(*self.into) if self.into else ""
        return f"{self.program.name}{place}_{'registered' if self.registered else role}"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Operator":
        specs = (tuple(map(TensorSpec.from_json, fields[side])) for side in ("inputs", "outputs"))
        flags = fields["registered"], fields["interpreted"], tuple(fields["varying"])
        into = fields["into"] and tuple(fields["into"])
        return cls(Program.from_json(fields["program"]), next(specs), next(specs), *flags, into)


@dataclass(frozen=True)
class Guards:
    """The dispatcher's keywords."""

    device_type: str
    inputs: str
    sizes: dict[str, Any] | None = None
    backward: bool = False
    capability: int = 0
    tf32: tuple[str, ...] = ()
    autocast: str | None = None
    hooks: int = 0
    replayed: tuple[str, ...] = ()
    any_size: bool = False  # for graph layers; ``inputs`` then has only types and ranks


@dataclass(frozen=True)
class Plan:
    name: str
    guards: Guards
    evidence: Evidence = "measured"
    operators: tuple[Operator, ...] = ()
    graphs: dict[str, str] = field(default_factory=dict)  # by fingerprint, what replaces a graph
    functions: tuple[str, ...] = ()  # the source of those that ``graphs`` names
    choices: dict[str, str] = field(default_factory=dict)  # by region key, the candidate's name
    edits: tuple[str, ...] = ()  # of the whole graph
    bucket: dict[str, Any] | None = None  # of sizes, if they were asked for
    rewrites: tuple[str, ...] = ()  # what algebra has done, a sentence for each
    quantized: tuple[str, ...] = ()  # the signatures of the layers that run in a lossy format
    layers: dict[str, str] = field(default_factory=dict)  # by path, the class of PyG's to swap

    @property
    def is_original(self) -> bool:
        return not (self.graphs or self.layers)

    @property
    def is_ours(self) -> bool:
        """As opposed to one that PyTorch alone could have made."""
        return bool(self.operators or self.rewrites or self.layers)

    @property
    def packs(self) -> bool:
        """Whether a layer of the library's stands in for a dense one."""
        return any(each.program.packed and not each.program.kernels for each in self.operators)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Plan":
        guards = fields["guards"].copy()
        guards.pop("updates_inputs", None)  # of older plans; the traced graph tells it
        return cls(
            fields["name"],
            Guards(**guards | {name: tuple(guards[name]) for name in ("tf32", "replayed")}),
            fields["evidence"],
            tuple(map(Operator.from_json, fields["operators"])),
            fields["graphs"],
            tuple(fields["functions"]),
            fields["choices"],
            tuple(fields["edits"]),
            fields["bucket"],
            tuple(fields["rewrites"]),
            tuple(fields["quantized"]),
            dict(fields.get("layers", {})),
        )

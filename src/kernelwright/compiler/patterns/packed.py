"""A linear layer with a frozen weight, as one of the library's: quantized, or sparse and exact."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.files import digest
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw, TensorSpec
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.pattern import IMPORT_PLANNED, LibraryCall, cut
from kernelwright.ops.linear import routes
from kernelwright.ops.linear.flat import flat_bytes, outline_of
from kernelwright.ops.linear.formats import FORMATS, INT4, INT8, LEAST_ZEROS, MOST_COLUMNS, SPARSE
from kernelwright.ops.linear.packed import Outline
from kernelwright.ops.linear.weights import FLOATS
from kernelwright.ops.settings import LEAST_CAPABILITY, Choice
from kernelwright.runtime.program import Program

ZEROS = "zeros"  # in the meta of a frozen weight of F.linear: the share of its values that are
LEAST_WEIGHTS = 2**20  # launching takes longer than reading fewer


def signature(x_shape: Collection[int], rows: int, has_bias: bool) -> str:
    """Layers that share it share a region, and so all or none of them are quantized."""
    return f"{list(x_shape)} to {rows}" + " with a bias" * has_bias


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedLayer(LibraryCall):
    kind = "packed"
    format: str
    zeros: float

    @functools.cached_property
    def key(self) -> str:
        return digest(super().key, self.format, self.zeros)

    @property
    def operations(self) -> list[str]:
        return [self.format, "linear"]

    @property
    def outline(self) -> Outline:
        rows, columns = self.inputs["weight"].shape
        return outline_of(self.format, rows, columns, self.inputs["x"].torch_dtype)

    @property
    def signature(self) -> str:
        return signature(self.inputs["x"].shape, self.outline.rows, "bias" in self.inputs)

    @property
    def elements(self) -> int:
        return self.outputs[0].numel

    @property
    def products(self) -> int:
        return self.elements * self.outline.columns

    @property
    def arithmetic(self) -> str:
        return "int8" if self.outline.layout in (INT8, INT4) else super().arithmetic

    @property
    def moved(self) -> list[TensorSpec]:
        size = flat_bytes(self.outline) * (1 - self.zeros)
        return [TensorSpec.dense((int(size),), "uint8"), self.inputs["x"], *self.outputs]

    def draws(self) -> dict[str, Draw]:
        return {"weight": Draw("normal", self.outline.columns**-0.5, zeros=self.zeros)}

    def choices(self, target: Target) -> list[Choice]:
        outline, is_4_bit = self.outline, FORMATS[self.format].activation_bits == 4
        given = self.elements // outline.rows, self.inputs["x"].torch_dtype, is_4_bit, target
        found = routes.choices(outline, *given) if target.capability >= LEAST_CAPABILITY else []
        return [choice for choice in found if choice["route"] != routes.EXPANDED]

    def specification(self, name: str) -> str:
        if self.format == SPARSE:
            return self.source(name)
        return self.calling(name, f"specified_linear(x, weight, {self._bias}, {self.format!r})")

    def write(self, choice: Choice) -> Program:
        name, outline = program_name(self), self.outline
        given = f"{self._bias}, {self.format!r}, {outline.rows}, {self.quoted(choice)}"
        pack = f"def {name}_pack(weight):\n    {IMPORT_PLANNED}\n\n"
        pack += f"    return planned.pack_flat(weight, {self.format!r})\n"
        launcher = f"{pack}\n\n{self.calling(name, f'flat_linear(x, weight, {given})')}"
        return Program(name, launcher, (), TensorSpec.dense((flat_bytes(outline),), "uint8"), 1)

    @property
    def _bias(self) -> str | None:
        return "bias" if "bias" in self.inputs else None


def _site(node: Node, format: str | None, least: float) -> Site | None:
    given = arguments(node)
    x, weight = tensor_of(given.input), tensor_of(given.weight)
    # In steps of a twentieth, so that layers which were pruned alike are tuned once.
    zeros = 0.0 if format else math.floor(20 * given.weight.meta[ZEROS] + 0.5) / 20
    if not (format or (zeros >= LEAST_ZEROS and weight.itemsize == 2)):
        return None
    if weight.dim() != 2 or x.dtype not in FLOATS or x.dtype != tensor_of(node).dtype:
        return None
    format, (rows, columns) = format or SPARSE, weight.shape
    stays = f"a layer of {rows} x {columns} stays dense"
    if columns > MOST_COLUMNS or weight.numel() < least:
        raise Unsupported(f"{stays}: it is too {'wide' if columns > MOST_COLUMNS else 'small'}")
    layout, tokens = outline_of(format, rows, columns, x.dtype).layout, x.numel() // columns
    if layout not in (INT8, INT4) and (tokens > routes.MOST_STREAMED[layout] or x.itemsize != 2):
        raise Unsupported(f"{stays}: that is faster than {format} for {tokens} tokens of {x.dtype}")
    roles = {given.input: "x", given.weight: "weight"} | (
        {given.bias: "bias"} if given.bias else {}
    )
    if len(roles) < 2 + bool(given.bias) or (given.bias and tensor_of(given.bias).shape != (rows,)):
        return None
    return cut(PackedLayer, [node], roles, False, format=format, zeros=zeros)


def find_packed_layers(
    aten: AtenGraph, constant: Collection[Node], format: str | None, least: float
) -> tuple[list[Site], list[str]]:
    """Without a ``format``, the sparse ones. With the reasons why others stay dense."""
    sites, reasons = list[Site](), list[str]()
    for node in aten.graph.nodes:
        weight = arguments(node).weight if operation(node) == "linear" else None
        if weight and weight in constant and ZEROS in weight.meta and node not in constant:
            try:
                sites += filter(None, [_site(node, format, least)])
            except Unsupported as reason:
                reasons.append(str(reason))
    return sites, reasons

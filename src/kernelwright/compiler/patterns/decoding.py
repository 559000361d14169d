"""A few queries over many keys, as the library's attention, which splits the keys."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from kernelwright.base.errors import BadInput
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.pattern import LibraryCall, cut
from kernelwright.ops.attention import dense
from kernelwright.ops.attention.problems import Dense, checked_dense, scale_for
from kernelwright.ops.attention.routes import LARGEST_HEAD
from kernelwright.ops.settings import LEAST_CAPABILITY, Choice
from kernelwright.runtime.program import Program

# With more queries PyTorch's kernels fill the card, and fewer keys are not worth splitting.
MOST_QUERIES, LEAST_KEYS = 16, 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class Decoding(LibraryCall):
    kind = "decoding"
    problem: Dense
    scale: float

    @property
    def elements(self) -> int:
        return self.problem.rows * self.problem.group * self.problem.keys

    @property
    def products(self) -> int:
        return self.elements * (self.problem.depth + self.problem.width)

    def draws(self) -> dict[str, Draw]:
        return {}

    def choices(self, target: Target) -> list[Choice]:
        return dense.choices(self.problem, target) if target.capability >= LEAST_CAPABILITY else []

    def write(self, choice: Choice) -> Program:
        name, mask = program_name(self), "mask" if "mask" in self.inputs else None
        call = f"attention(query, key, value, {mask}, {self.scale!r}, {self.quoted(choice)})"
        return Program(name, self.calling(name, call))


def match_decoding(node: Node, _: Settings) -> Site | None:
    if operation(node) != "scaled_dot_product_attention":
        return None
    given = arguments(node)
    roles = {given.query: "query", given.key: "key", given.value: "value"}
    q, k, v = (tensor_of(each) for each in (given.query, given.key, given.value))
    mask = given.attn_mask and given.attn_mask.meta["val"]
    if len(roles) < 3 or given.is_causal or given.dropout_p or q.dtype != tensor_of(node).dtype:
        return None
    try:
        shape, scale = checked_dense(q, k, v, mask), scale_for(q, given.scale)
    except BadInput:  # PyTorch broadcasts more
        return None
    is_narrow = max(shape.depth, shape.width) <= LARGEST_HEAD and q.dtype != torch.float64
    if not (is_narrow and 0 < shape.queries <= MOST_QUERIES and shape.keys >= LEAST_KEYS):
        return None
    problem = Dense(**vars(shape), mask_bytes=0 if mask is None else mask.itemsize)
    roles |= {} if mask is None else {given.attn_mask: "mask"}
    return cut(Decoding, [node], roles, False, problem=problem, scale=scale)

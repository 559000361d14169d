"""Collects the lines of one kernel."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.lengths import LENGTH, Lengths
from kernelwright.compiler.graph.printer import Names
from kernelwright.compiler.schedule.packing import VECTOR_BYTES
from kernelwright.runtime.program import INTEGER, OVERLAP, Kernel, boxes_of, device_function_names

# Masked lanes run a little past a tensor's end, so 64-bit offsets start short of 2**31.
LARGEST_32_BIT_REACH = 2**31 - 2**24
Count = int | str  # a number, or an expression in the run-time length


@dataclass(frozen=True)
class Buffer:
    name: str
    spec: TensorSpec
    zeroed: bool = False  # the launcher clears it

    @property
    def widest_vector(self) -> int:
        return VECTOR_BYTES // self.spec.torch_dtype.itemsize


@dataclass(frozen=True)
class Descriptor:
    """A buffer as the tensor memory accelerator sees it, with the ``block`` that a load takes."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    rounds: bool = False  # to TF32


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    programs: Count
    pointers: tuple[Buffer, ...]
    descriptors: tuple[Descriptor, ...] = ()  # the arguments after those

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys([*self.pointers, *(each.buffer for each in self.descriptors)]))


class Writer:
    """A kernel that ``overlaps`` the one before it prefetches what it reads of ``cold``."""

    def __init__(
        self,
        name: str,
        wide: bool,
        lengths: Lengths | None,
        overlaps: bool = False,
        cold: Sequence[Buffer] = (),
    ) -> None:
        self.name, self.overlaps, self.cold = name, overlaps, cold
        self.wide = wide  # all index arithmetic is 64-bit
        self.lengths = lengths  # of the first axis, if it varies
        self.names = Names(["tl", "triton", "float", "range", LENGTH, *device_function_names()])
        self._lines: list[str] = []
        self._depth = 1
        self._known: dict[str, str] = {}
        self._pointers: dict[Buffer, str] = {}
        self._descriptors: dict[Descriptor, str] = {}

    def line(self, text: str = "") -> None:
        self._lines.append("    " * self._depth + text if text else "")

    def section(self, comment: str) -> None:
        if self._lines and not self._lines[-1].endswith(":"):
            self.line()
        self.line(f"# {comment}")

    def let(self, name: str, expression: str) -> str:
        """A variable that holds the expression. One that is in scope already is used again."""
        if re.fullmatch(r"-?\w+", expression):
            return expression
        if expression not in self._known:
            self._known[expression] = self.variable(name, expression)
        return self._known[expression]

    def variable(self, name: str, initial: str) -> str:
        """A new variable, which the caller may assign to."""
        name = self.names.fresh(name)
        self.line(f"{name} = {initial}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        outside = dict(self._known)
        self._depth += 1
        yield
        self._depth -= 1
        self._known = outside

    def load(self, buffer: Buffer, offsets: Sequence[str], inside: str) -> str:
        """What it gives outside is of no use."""
        return f"tl.load({total([self.pointer(buffer), *offsets])}{masked(inside, '0')})"

    def pointer(self, buffer: Buffer) -> str:
        if buffer not in self._pointers:
            self._pointers[buffer] = self.names.fresh(f"{buffer.name}_ptr")
        return self._pointers[buffer]

    def descriptor(self, descriptor: Descriptor) -> str:
        if descriptor not in self._descriptors:
            self._descriptors[descriptor] = self.names.fresh(f"{descriptor.buffer.name}_boxes")
        return self._descriptors[descriptor]

    @property
    def _own_number(self) -> str:
        return "tl.program_id(0)" + ".to(tl.int64)" * self.wide

    def program_id(self) -> str:
        return self.let("program", self._own_number)

    @contextmanager
    def standing_in(self, programs: int, launched: int) -> Iterator[None]:
        """Within this, each of the ``launched`` programs does the work of several in turn."""
        name = self.names.fresh("program")
        # Flattened with the loop inside, the next turn's loads are under way as this one ends.
        steps = f"{self._own_number}, {programs}, {launched}, flatten=True"
        with self.block(f"for {name} in tl.range({steps}):"):
            self._known[self._own_number] = name
            yield

    def arange(self, size: int) -> str:
        return f"tl.arange(0, {size})" + ".to(tl.int64)" * self.wide

    def scaled(self, count: int) -> Count:
        """What a count that is proportional to the first axis comes to at run time."""
        return self.lengths.scaled(count) if self.lengths else count

    def finish(self, summary: str, programs: Count, warps: int = 4, stages: int = 1) -> Launch:
        docstring = "\n    ".join(textwrap.wrap(f'"""{summary}"""', 92))
        decorator, parameters, lines = "@triton.jit", list(self._pointers.values()), self._lines
        dtypes = tuple(buffer.spec.dtype for buffer in self._pointers)
        parameters += self._descriptors.values()
        dtypes += tuple(boxes_of(d.buffer.spec.dtype, d.block) for d in self._descriptors)
        if self.lengths and any(re.search(rf"\b{LENGTH}\b", line) for line in lines):
            decorator += f'(do_not_specialize=["{LENGTH}"])'
            parameters, dtypes = [*parameters, LENGTH], (*dtypes, INTEGER)
            lines = [f"    {LENGTH} = {LENGTH}.to(tl.int64)"] * self.wide + lines
        if self.overlaps:
            read = [(self._pointers[b], b.spec) for b in self.cold if b in self._pointers]
            early = [f"    prefetch({pointer}, {reach_in_bytes(spec)})" for pointer, spec in read]
            lines = [*early, "    await_previous_kernel()", *lines]
        header = f"{decorator}\ndef {self.name}({', '.join(parameters)}):"
        source = "\n".join([header, f"    {docstring}", *lines]) + "\n"
        kernel = Kernel(self.name, source, dtypes, warps, stages, flags=(OVERLAP,) * self.overlaps)
        return Launch(kernel, programs, (*self._pointers,), (*self._descriptors,))


def reach_in_bytes(spec: TensorSpec) -> int:
    return spec.reach * spec.torch_dtype.itemsize


def grouped(expression: str) -> str:
    """The expression in parentheses, if it needs them to be a factor."""
    flat = expression
    while (shorter := re.sub(r"\([^()]*\)|\[[^][]*\]", "", flat)) != flat:
        flat = shorter
    return f"({expression})" if re.search(r" (\+|-|<|>|>=|<=|==|!=|&|\|) ", flat) else expression


def times(expression: str, factor: int) -> str:
    if factor == 0 or expression == "0":
        return "0"
    return expression if factor == 1 else f"{grouped(expression)} * {factor}"


def total(summands: Iterable[str | int]) -> str:
    given = list(summands)
    numbers = [int(s) for s in given if re.fullmatch(r"-?\d+", str(s))]
    texts = [str(s) for s in given if not re.fullmatch(r"-?\d+", str(s))]
    if sum(numbers) or not texts:
        texts.append(str(sum(numbers)))
    return " + ".join(texts).replace("+ -", "- ")


def multiple(count: Count, factor: int) -> Count:
    return count * factor if isinstance(count, int) else times(count, factor)


def blocks(count: Count, block: int) -> Count:
    """How many blocks cover the count."""
    if isinstance(count, int):
        return -(-count // block)
    return count if block == 1 else f"({count} + {block - 1}) // {block}"


def digit_of(number: str, below: Count, count: Count | None) -> str:
    """``number // below % count``. The leading digit has no count."""
    if count == 1 or number == "0":
        return "0"
    below = f"({below})" if isinstance(below, str) else below
    count = f"({count})" if isinstance(count, str) else count
    quotient = number if below == 1 else f"{grouped(number)} // {below}"
    return quotient if count is None else f"{grouped(quotient)} % {count}"


def all_of(conditions: Iterable[str]) -> str:
    """Their conjunction, or "" if there is nothing to test."""
    distinct = list(dict.fromkeys(filter(None, conditions)))
    return distinct[0] if len(distinct) == 1 else " & ".join(map(grouped, distinct))


def masked(mask: str, other: str = "") -> str:
    """The trailing arguments of a load or a store."""
    return f", mask={mask}" + (f", other={other}" if other else "") if mask else ""

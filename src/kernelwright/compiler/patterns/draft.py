"""Collects a pattern's kernels and the launcher that calls them."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from kernelwright.base.rounding import SMALLEST_SIDE, padded
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.codegen.writer import LARGEST_32_BIT_REACH, digit_of, times, total
from kernelwright.compiler.graph.printer import Names, as_tuple
from kernelwright.compiler.patterns.pattern import OVERLAP_KNOB, Choice, Pattern, choice_name
from kernelwright.runtime.program import OVERLAP, Kernel, Program

Lines = Sequence["str | Lines"]  # a nested list is an indented block


def pieces(size: int, widest: int, least: int = SMALLEST_SIDE) -> list[tuple[int, int]]:
    """Starts and widths of blocks that cover a size with little waste, such as 64 + 32 for 96."""
    found: list[tuple[int, int]] = []
    start = 0
    while start < size:
        width = padded(size - start, least)
        if width > widest or size - start <= width * 3 // 4:
            width = max(min(width // 2, widest), least)
        found.append((start, width))
        start += width
    return found


def below(index: str, size: int, block: int) -> str:
    """The test that an index is in range, or "" if whole blocks cover the size."""
    return f"{index} < {size}" if size % block else ""


def flat_offset(index: str, shape: Sequence[int], strides: Sequence[int]) -> str:
    """The offset of the element at a row-major position."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    summands, inner = [], 1
    for position, (size, stride) in reversed(list(enumerate(runs))):
        summands.append(times(digit_of(index, inner, size if position else None), stride))
        inner *= size
    return total(summands[::-1])


def _indented(lines: Lines, depth: int) -> Iterator[str]:
    for line in lines:
        if isinstance(line, str):
            yield "    " * depth + line if line else ""
        else:
            yield from _indented(line, depth + 1)


class Draft:
    """A kernel takes the buffers whose names, with ``_ptr`` appended, occur in its body."""

    def __init__(self, pattern: Pattern, choice: Choice, largest_scratch: int = 0) -> None:
        self.pattern, self.choice, self.name = pattern, choice, program_name(pattern)
        self.specs = dict(pattern.inputs)
        self.first = next(iter(self.specs))
        self.names = Names()  # of values and buffers whose number varies
        reach = max(spec.reach for spec in (*self.specs.values(), *pattern.outputs))
        self._cast = ".to(tl.int64)" * (max(reach, largest_scratch) > LARGEST_32_BIT_REACH)
        self.lines: list[str | Lines] = []  # of the launcher
        self._parameters: dict[Kernel, list[str]] = {}

    def index(self, expression: str) -> str:
        """In 64 bits, if offsets need them."""
        return f"tl.cast({expression}, tl.int64)" if self._cast else expression

    def arange(self, size: int, start: int | str = 0) -> str:
        return total([start, f"tl.arange(0, {size}){self._cast}"])

    @property
    def program_id(self) -> str:
        return f"program = tl.program_id(0){self._cast}"

    def rounded(self, loaded: str) -> str:
        """A factor that was read from memory."""
        return f"round_tf32({loaded})" if self.pattern.tf32 else loaded

    def narrowed(self, computed: str) -> str:
        """A factor that was computed in float32."""
        dtype = self.pattern.dtype
        return self.rounded(computed) if dtype == "float32" else f"{computed}.to(tl.{dtype})"

    def dot(self, left: str, right: str, acc: str | None = None) -> str:
        precision = f', input_precision="{"tf32" if self.pattern.tf32 else "ieee"}"'
        given = ", ".join(filter(None, [left, right, acc]))
        return f"tl.dot({given}{precision * (self.pattern.dtype == 'float32')})"

    def allocate(self, name: str, spec: TensorSpec) -> None:
        self.specs[name] = spec
        options = f"dtype=torch.{spec.dtype}, device={self.first}.device"
        self.lines.append(f"{name} = torch.empty_strided({spec.shape}, {spec.strides}, {options})")

    def kernel(
        self,
        role: str,
        summary: str,
        body: Lines,
        warps: int = 4,
        stages: int = 1,
        dtypes: Mapping[str, str] | None = None,  # of parameters that are not named after a buffer
        flags: tuple[str, ...] = (),
    ) -> Kernel:
        if self.choice.get(OVERLAP_KNOB) and not flags:  # a cooperative grid needs the whole card
            body, flags = ["await_previous_kernel()", *body], (OVERLAP,)
        text, name = "\n".join(_indented(body, 1)), f"{self.name}_{role}"
        known = {name: spec.dtype for name, spec in self.specs.items()} | dict(dtypes or {})
        used = set(re.findall(r"\b(\w+)_ptr\b", text))
        parameters = [each for each in known if each in used]
        header = f"@triton.jit\ndef {name}({', '.join(f'{each}_ptr' for each in parameters)}):"
        docstring = "\n    ".join(textwrap.wrap(f'"""{summary}"""', 92))
        source = f"{header}\n    {docstring}\n{text}\n"
        types = tuple(known[each] for each in parameters)
        kernel = Kernel(name, source, types, warps, stages, flags=flags)
        self._parameters[kernel] = parameters
        return kernel

    def call(self, kernel: Kernel, programs: int, given: Mapping[str, str] | None = None) -> str:
        passed = ", ".join((given or {}).get(each, each) for each in self._parameters[kernel])
        return f"{kernel.name}[({programs},)]({passed}, {kernel.options_text})"

    def launch(
        self, role: str, summary: str, body: Lines, programs: int, warps: int = 4, stages: int = 1
    ) -> None:
        self.lines.append(self.call(self.kernel(role, summary, body, warps, stages), programs))

    def finish(self, results: Sequence[str]) -> Program:
        inputs = self.pattern.inputs
        body = [
            f'"""{" -> ".join(self.pattern.operations)}\n',
            f"Inputs: {', '.join(f'{name} {spec}' for name, spec in inputs.items())}",
            f"Schedule: {choice_name(self.choice)}",
            '"""',
            *self.lines,
            f"return {as_tuple(results)}",
        ]
        source = "\n".join([f"def {self.name}({', '.join(inputs)}):", *_indented(body, 1)])
        return Program(self.name, source + "\n", tuple(self._parameters))

"""Collects the lines of one kernel in CUDA C++. Expressions are given as Triton has them."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.cuda.translation import expression_in_cpp, functions_in_cpp
from kernelwright.compiler.codegen.writer import Buffer, Launch, Writer, total
from kernelwright.runtime.hopper import HOPPER_HELPERS, HOPPER_INSTRUCTIONS
from kernelwright.runtime.program import CUDA, Kernel

_TYPES = {"float32": "float", "bool": "bool"}
# Operations lend their names to variables.
_RESERVED = {"index", "double", "int", "long", "short", "bool", "char", "signed", "auto"}
_RESERVED |= set(re.findall(r"(\w+)[<(]", HOPPER_INSTRUCTIONS + HOPPER_HELPERS))


class CudaWriter(Writer):
    """Takes the place of a writer that has no lines yet. Its kernel overlaps no other."""

    def __init__(self, replaced: Writer) -> None:
        if replaced.lengths:
            raise IllegalSchedule("kernels in CUDA C++ need fixed sizes")
        super().__init__(replaced.name, replaced.wide, None)
        self.names.taken |= _RESERVED

    def section(self, comment: str) -> None:
        if self._lines and not self._lines[-1].endswith("{"):
            self.line()
        self.line(f"// {comment}")

    def variable(self, name: str, initial: str) -> str:
        name = self.names.fresh(name)
        self.line(f"auto {name} = {expression_in_cpp(initial)};")
        return name

    def assign(self, target: str, expression: str) -> None:
        self.line(f"{expression_in_cpp(target)} = {expression_in_cpp(expression)};")

    def call(self, expression: str, only_if: str = "") -> None:
        self.line(f"{self.condition(only_if)}{expression_in_cpp(expression)};")

    def condition(self, expression: str) -> str:
        return expression and f"if ({expression_in_cpp(expression)}) "

    @contextmanager
    def block(self, header: str, closing: str = "}") -> Iterator[None]:
        """Names are local to it, so the next block uses them again."""
        taken, counts, pointers = set(self.names.taken), dict(self.names.counts), self._pointers
        with super().block(f"{header.rstrip()} {{".lstrip()):
            yield
        self.names.taken, self.names.counts = taken | {*pointers.values()}, counts
        self.line(closing)

    def loop(
        self, name: str, count: int, unrolled: bool, step: int = 1
    ) -> AbstractContextManager[None]:
        self.names.taken.add(name)
        header = f"for (index {name} = 0; {name} < {count}; {name} += {step})"
        return self.block(f"{'UNROLLED' if unrolled else 'ROLLED'} {header}")

    def pointer(self, buffer: Buffer) -> str:
        if buffer.spec.dtype not in _TYPES:
            raise IllegalSchedule(f"kernels in CUDA C++ take no {buffer.spec.dtype}")
        return super().pointer(buffer)

    def load(self, buffer: Buffer, offsets: Sequence[str], inside: str) -> str:
        """Lanes past the end read the first element. With no branch, equal loads are made once."""
        offset = self.let(f"{buffer.name}_at", total(offsets))
        return f"{self.pointer(buffer)}[{offset}{inside and f' * ({inside})'}]"

    def launch(self, summary: str, programs: int, warps: int, shared_bytes: int) -> Launch:
        pairs = self._pointers.items()
        parameters = ",\n    ".join(f"{_TYPES[b.spec.dtype]}* __restrict__ {p}" for b, p in pairs)
        body = "\n".join(
            [f"    using index = {'long long' if self.wide else 'int'};", *self._lines]
        )
        bounds = f"__launch_bounds__({32 * warps}, 1)"
        code = [
            "namespace kernelwright {",
            functions_in_cpp(body),
            *(f"// {line}" for line in textwrap.wrap(summary, 96)),
            f'extern "C" __global__ void {bounds} {self.name}(\n    {parameters}) {{',
            body,
            "}\n}",
        ]
        text = "\n".join(code)
        source = f'{self.name} = CudaKernel("{self.name}", {shared_bytes}, """\n{text}\n""")\n'
        dtypes = tuple(buffer.spec.dtype for buffer in self._pointers)
        kernel = Kernel(self.name, source, dtypes, warps, 1, flags=(CUDA,))
        return Launch(kernel, programs, (*self._pointers,))

"""Generated kernels with their launcher: plain text that can be stored, sent and exported."""

import ast
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelwright.base.files import digest, import_source
from kernelwright.base.tensors import TensorSpec
from kernelwright.runtime.assembler import soundly_assembled
from kernelwright.runtime.descriptors import rounding_to_tf32

TRITON_IMPORTS = "import triton\nimport triton.language as tl\n"
INTEGER = "int"  # among a kernel's dtypes: a size that is known only at run time
OVERLAP, COOPERATIVE = "launch_pdl", "launch_cooperative_grid"  # Triton's flags of a launch
CUDA = "cuda"  # the only flag of a kernel whose source makes a CudaKernel
WRITTEN = "written_module("  # in the launcher of a kernel that a model wrote
_FOR_WRITTEN = """\
from kernelwright.runtime.cuda_kernel import CudaKernel
from kernelwright.runtime.descriptors import rounding_to_tf32
from kernelwright.runtime.written import written_module
"""


def boxes_of(dtype: str, block: Iterable[int]) -> str:
    """Among a kernel's dtypes: a descriptor for the tensor memory accelerator."""
    return " ".join([dtype, *map(str, block)])


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    dtypes: tuple[str, ...]  # of its arguments: what each points to, boxes_of that, or INTEGER
    warps: int
    stages: int
    seldom_runs: bool = False  # it mostly returns at once, so its speed does not matter
    flags: tuple[str, ...] = ()

    @property
    def is_cuda(self) -> bool:
        return CUDA in self.flags

    @property
    def uses_tensor_cores(self) -> bool:
        code = "\n".join([self.source, *device_functions([self.source])])
        return "add_product<" in code or ("tl.dot(" in code and '"ieee"' not in code)

    @property
    def multiplies_in_triton(self) -> bool:
        return not self.is_cuda and "dot(" in self.source

    @property
    def options(self) -> dict[str, int]:
        """Of a launch. Each is part of the key under which Triton keeps the binary."""
        if self.is_cuda:
            return {"num_warps": self.warps}
        sizes = {"num_warps": self.warps, "num_stages": self.stages}
        return sizes | dict.fromkeys(self.flags, True)

    @property
    def options_text(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items())

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Kernel":
        tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("dtypes", "flags")}
        return cls(**fields | tuples)

    def load(self) -> Any:
        """What a launcher calls. A file to itself lets schedules share its compiled code."""
        if self.is_cuda:
            imports = "from kernelwright.runtime.cuda_kernel import CudaKernel\n\n"
            return getattr(import_source(imports + self.source), self.name)
        parts = [TRITON_IMPORTS, *device_functions([self.source]), self.source]
        function = getattr(import_source("\n\n".join(parts)), self.name)
        return soundly_assembled(function) if self.multiplies_in_triton else function


@dataclass(frozen=True)
class Program:
    """One way to run a region: the source of the function ``name``, and the kernels it launches."""

    name: str
    launcher: str
    kernels: tuple[Kernel, ...] = ()
    # If set, the launcher takes what ``{name}_pack`` made of an input, in that input's position.
    packed: TensorSpec | None = None
    packed_input: int | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Program":
        kernels = tuple(Kernel.from_json(kernel) for kernel in fields["kernels"])
        packed = TensorSpec.from_json(fields["packed"]) if fields["packed"] else None
        return cls(fields["name"], fields["launcher"], kernels, packed, fields["packed_input"])

    @property
    def is_written(self) -> bool:
        return WRITTEN in self.launcher

    @property
    def is_ours(self) -> bool:
        """It has kernels of its own, where others call PyTorch or the library."""
        return bool(self.kernels) or self.is_written

    def renamed(self, name: str) -> "Program":
        """Every global name that a program defines begins with its own."""
        kernels = tuple(
            replace(
                k, name=k.name.replace(self.name, name), source=k.source.replace(self.name, name)
            )
            for k in self.kernels
        )
        launcher = self.launcher.replace(self.name, name)
        return replace(self, name=name, launcher=launcher, kernels=kernels)

    def load(self, suffix: str = "") -> Callable[..., Any]:
        """The launcher, or with the suffix ``_pack`` the function that packs its weight."""
        # The digests keep launchers apart that read alike but launch other kernels.
        keys = "".join(f"# {digest(kernel.source)}\n" for kernel in self.kernels)
        keys += _FOR_WRITTEN * self.is_written
        module = import_source(f"{keys}import torch\n\naten = torch.ops.aten\n\n\n{self.launcher}")
        vars(module).update({kernel.name: kernel.load() for kernel in self.kernels})
        vars(module).update(rounding_to_tf32=rounding_to_tf32)
        function: Callable[..., Any] = getattr(module, self.name + suffix)
        return function


@functools.cache
def _device_function_sources() -> dict[str, str]:
    text = Path(__file__).with_name("device_functions.py").read_text(encoding="utf-8")
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    return {f.name: f"@triton.jit\n{ast.get_source_segment(text, f)}\n" for f in functions}


def device_function_names() -> list[str]:
    return list(_device_function_sources())


def device_functions(kernel_sources: Iterable[str]) -> list[str]:
    """The source of each device function that the kernels need, callees first."""
    users = re.sub(r'""".*?"""', "", "\n".join(kernel_sources), flags=re.DOTALL)
    needed: list[str] = []
    for name, source in reversed(_device_function_sources().items()):
        if re.search(rf"(?<![\w.]){name}\b", users):
            needed.insert(0, source)
            users += source
    return needed

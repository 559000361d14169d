"""Compiles a kernel for a card that need not be present, and reads what it would use."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from kernelwright.runtime.program import INTEGER, Kernel


@dataclass(frozen=True)
class Resources:
    shared_bytes: int
    registers: int
    spilled_bytes: int


class _AbsentCard:
    """Stands in for the CUDA driver, so that compiling needs neither a GPU nor a context."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> str:
        return f"absent sm_{self.capability}"  # Triton keys its in-memory cache on this

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def hash_triton_ahead() -> None:
    """Before a fork. It takes a second in each process that compiles, and none that interprets."""
    from triton.runtime.cache import triton_key

    if shutil.which("nvidia-smi"):  # asking torch would start CUDA, which no fork survives
        triton_key()


def compile_kernel(kernel: Kernel, capability: int) -> Any:
    """Fill Triton's disk cache with the very entry that a launch on aligned tensors looks up."""
    from triton.runtime import driver

    before = driver._active
    driver.set_active(_AbsentCard(capability))
    try:
        return compiled_for_launch(kernel.load(), kernel)
    finally:
        driver.set_active(before)


def compiled_for_launch(function: Any, kernel: Kernel) -> Any:
    """For the current card. Several threads may do this at once."""
    if kernel.is_cuda:
        metadata = SimpleNamespace(shared=function.shared_bytes)
        return SimpleNamespace(asm={"cubin": function.binary(), "ptx": ""}, metadata=metadata)
    # Triton's key holds line numbers, so a plan's file would compile the search's kernels again.
    for neighbour in list(function.__globals__.values()):
        if isinstance(neighbour, type(function)):
            neighbour.starting_line_number = 1
    return function.warmup(*map(_stand_in, kernel.dtypes), grid=(1,), **kernel.options)


def _stand_in(kind: str) -> Any:
    """Kernels specialise neither on their integers nor on the sizes behind a descriptor."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    name, *sizes = kind.split()
    if not (block := [*map(int, sizes)]):
        return 2 if name == INTEGER else getattr(torch, name)
    tensor = torch.empty(block, dtype=getattr(torch, name), device="cpu")
    return TensorDescriptor.from_tensor(tensor, block)


def preload(function: Any, kernel: Kernel) -> None:
    """Compile and load for the current card, so that the first launch has nothing left to do.

    Only one thread at a time may: Triton 3.6's launchers are extension modules of one name, which
    Python loads into one object, so a kernel could get another's.
    """
    if kernel.is_cuda:
        function.loaded()
    else:
        compiled_for_launch(function, kernel)._init_handles()


def _read_by(tool: str, option: str, cubin: bytes) -> str:
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(cubin)
        command = [getattr(knobs.nvidia, tool).path, option, str(binary)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def disassembly(cubin: bytes) -> str:
    return _read_by("nvdisasm", "--print-code", cubin)


def machine_code(compiled: Any) -> str:
    return disassembly(compiled.asm["cubin"])


def resources(compiled: Any) -> Resources:
    usage = _read_by("cuobjdump", "-res-usage", compiled.asm["cubin"])
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return Resources(compiled.metadata.shared, int(registers), int(stack))

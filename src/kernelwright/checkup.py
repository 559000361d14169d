"""Tries what each feature needs. Any of it may be broken, so each check imports its own parts."""

import platform
import re
import shutil
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from kernelwright.base.errors import KernelwrightError, describe
from kernelwright.base.files import home, toolkit_program, writing_to
from kernelwright.base.store import Store

EXTRAS = {
    "agents": "--llm, skills and the MCP server",
    "formats": "safetensors files, and solutions with the tvm-ffi binding",
    "graphs": "graph layers",
    "models": "models by name, tasks and generate",
    "ray": "judging on a cluster",
    "train": "train",
}
_TRITON = """\
import triton
import triton.language as tl


@triton.jit
def fill(out):
    tl.store(out, 7.0)
"""
_CPP = 'extern "C" void fill(float* out) { *out = 7; }'


@dataclass(frozen=True)
class Finding:
    name: str
    works: bool
    detail: str  # what was found, or what is wrong
    needed_for: str
    is_required: bool  # by ``optimize``


def _software() -> str:
    from kernelwright.base.target import software

    versions = {"Python": platform.python_version(), **software()}
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _store() -> str:
    store = Store("")
    with writing_to(home()), tempfile.TemporaryFile(dir=home(), buffering=0) as file:
        file.write(b"room")
    return f"{store.path}, with {shutil.disk_usage(home()).free / 2**30:,.1f} GiB free"


def _require_filled(fill: Callable[..., object], device: str) -> None:
    import torch

    fill(out := torch.zeros(1, device=device))
    if out.item() != 7:
        raise KernelwrightError("a kernel ran, and gave a wrong result")


def _cpp() -> str:
    from kernelwright.runtime.written import CppKernel

    _require_filled(CppKernel("fill", _CPP), "cpu")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise KernelwrightError("Python's headers are not installed, as by python3-dev")
    return "a kernel with OpenMP compiles and runs"


def _triton(device: str) -> None:
    from kernelwright.runtime.interpreter import interpreted
    from kernelwright.runtime.written import written_module

    launch = written_module(_TRITON).fill[(1,)]
    _require_filled(interpreted(launch) if device == "cpu" else launch, device)


def _interpreter() -> str:
    _triton("cpu")
    return "a kernel runs on the CPU"


def _cards() -> str:
    import torch

    from kernelwright.base.target import Target, require_nvidia

    if not torch.cuda.is_available():
        is_built = torch.version.cuda
        raise KernelwrightError("torch sees none" if is_built else "this torch is without CUDA")
    cards = []
    for device in map(partial(torch.device, "cuda"), range(torch.cuda.device_count())):
        with torch.cuda.device(require_nvidia(device)):
            _triton(str(device))
        cards.append(f"{device} is {(card := Target.of(device)).name} (sm_{card.capability})")
    return "; ".join(cards)


def _nvrtc() -> str:
    from kernelwright.runtime.cuda_kernel import CudaKernel

    CudaKernel("fill", 0, _CPP.replace("void", "__global__ void"), 90).binary()
    return "a kernel compiles for sm_90"


def _program(name: str) -> str:
    if not (found := toolkit_program(name)):
        raise KernelwrightError("it is neither on the PATH nor in CUDA_HOME")
    return found


def _extra(name: str) -> str:
    wanted = defaultdict(list)
    for requirement in metadata.requires("kernelwright") or ():
        if found := re.fullmatch(r"([\w.-]+).*extra == .(\w+).", requirement):
            wanted[found[2]].append(found[1])
    versions = {each: next(iter(metadata.distributions(name=each)), None) for each in wanted[name]}
    if missing := [each for each, found in versions.items() if found is None]:
        raise KernelwrightError(f"no {', '.join(missing)}: pip install 'kernelwright[{name}]'")
    return ", ".join(f"{each} {found.version}" for each, found in versions.items() if found)


def _tried(name: str, check: Callable[[], str], use: str, is_required: bool = False) -> Finding:
    try:
        return Finding(name, True, check(), use, is_required)
    except Exception as error:  # whatever a broken installation raises is the finding
        said = str(error) if isinstance(error, KernelwrightError) else describe(error)
        return Finding(name, False, said, use, is_required)


def findings() -> list[Finding]:
    return [
        _tried("software", _software, "everything", is_required=True),
        _tried("store", _store, "everything that is measured", is_required=True),
        _tried("C++ compiler", _cpp, "Inductor, and Triton's launchers", is_required=True),
        _tried("GPU", _cards, "running and timing generated kernels"),
        _tried("interpreter", _interpreter, "checking Triton kernels without a GPU"),
        _tried("NVRTC", _nvrtc, "halos, decoding, and the other kernels in CUDA C++"),
        _tried("nvcc", partial(_program, "nvcc"), "judging others' CUDA extensions"),
        _tried("ncu", partial(_program, "ncu"), "hardware counters in a profile"),
        *(_tried(f"extra {name}", partial(_extra, name), use) for name, use in EXTRAS.items()),
    ]

"""Builds a solution with the tvm-ffi binding, in the candidate's own process."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.cpp_extension import CUDA_HOME

from kernelwright.base.extras import require
from kernelwright.judge.formats.solution import Solution

require("the tvm-ffi binding", "formats", "tvm_ffi")

import tvm_ffi.cpp  # noqa: E402


def build(solution: Solution, sources: list[str], headers: list[str]) -> Callable[..., Any]:
    """Given a CUDA tensor, tvm-ffi makes torch's current stream that of ``TVMFFIEnvGetStream``."""
    options = solution.compile_options
    cuda_files = [path for path in sources if path.endswith(".cu")]
    linker_flags = [flag for flag in options.get("ld_flags", []) if flag != "-lcuda"]
    if cuda_files:
        # tvm-ffi would ask nvidia-smi for the first card, and a compile worker may have none.
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        os.environ.setdefault("TVM_FFI_CUDA_ARCH_LIST", capability)
        if CUDA_HOME:  # its runtime may be another than torch's
            linker_flags.append(f"-Wl,-rpath,{CUDA_HOME}/lib64")
    library = tvm_ffi.cpp.build(
        "solution",
        cpp_files=[path for path in sources if path not in cuda_files],
        cuda_files=cuda_files,
        extra_cflags=options.get("cflags"),
        extra_cuda_cflags=options.get("cuda_cflags"),
        extra_ldflags=linker_flags,
        extra_include_paths=headers,
        build_directory=str(Path(os.environ["TORCH_EXTENSIONS_DIR"], "tvm_ffi")),
    )
    # Solutions count on the driver and cuBLAS, which not every toolkit can link. They are bound
    # at loading instead, to the copies that torch uses.
    major = (torch.version.cuda or "").partition(".")[0]
    for name in ("libcuda.so.1", f"libcublas.so.{major}", f"libcublasLt.so.{major}"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, os.RTLD_GLOBAL)
    ctypes.CDLL(library, os.RTLD_NOW)  # or an undefined symbol would end the process in a call
    function = tvm_ffi.load_module(library).get_function(solution.entry_function)
    if solution.passes_destinations:
        return function
    return lambda *inputs: _as_torch(function(*inputs))


def _as_torch(result: Any) -> Any:
    if isinstance(result, tvm_ffi.Array):
        return [_as_torch(each) for each in result]
    return torch.from_dlpack(result) if isinstance(result, tvm_ffi.Tensor) else result

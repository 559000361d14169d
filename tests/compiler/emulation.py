"""Runs kernels in CUDA C++ on the CPU, with g++ and an emulation of their instructions."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from kernelwright.runtime.cuda_kernel import CudaKernel
from kernelwright.runtime.hopper import HOPPER_HELPERS

HEADER = Path(__file__).with_name("hopper_emulator.h")
# Fortified builds refuse to jump between stacks.
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-U_FORTIFY_SOURCE", "-fwrapv", "-w"]
FLAGS += ["-fsanitize=alignment,bounds", "-fno-sanitize-recover"]


@functools.cache
def _folder():
    """With the emulator as a precompiled header, which halves the time per kernel."""
    folder = tempfile.TemporaryDirectory()
    target = Path(folder.name, f"{HEADER.name}.gch")
    subprocess.run(["g++", *FLAGS, "-x", "c++-header", HEADER, "-o", target], check=True)
    return folder


@functools.cache
def _built(name, source, pointers):
    arguments = ", ".join(f"Any{{given[{at}]}}" for at in range(pointers))
    text = f"""#include "{HEADER.name}"
        {HOPPER_HELPERS}{source}
        struct Any {{ void* at; template <class T> operator T*() {{ return (T*)at; }} }};
        extern "C" const char* launch(int programs, int threads, int bytes, void** given) {{
            return emulate(programs, threads, bytes, [=] {{ kernelwright::{name}({arguments}); }});
        }}"""
    library = Path(_folder().name, f"{hash(text)}.so")
    command = ["g++", *FLAGS, "-shared", f"-I{library.parent}", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=text, text=True, check=True)
    launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_char_p
    return launch


def _launch(kernel, programs, *tensors, num_warps):
    pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    launch = _built(kernel.name, kernel.source, len(tensors))
    fault = launch(programs, 32 * num_warps, kernel.shared_bytes, pointers)
    assert fault is None, fault


def emulated_on(device):
    if device.type == "cuda":
        return contextlib.nullcontext()
    return mock.patch.object(CudaKernel, "_launch", _launch)

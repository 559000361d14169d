"""Runs kernels in CUDA C++ on the CPU, with g++ and an emulation of their instructions."""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from kernelwright.decode.kernels import build
from kernelwright.ops.linear.kernels.cuda import headers
from kernelwright.runtime.cuda_kernel import CudaKernel, _passed
from kernelwright.runtime.hopper import HOPPER_HELPERS

HOPPER = Path(__file__).with_name("hopper_emulator.h")
WARPS = Path(__file__).parents[1] / "ops" / "warp_emulator.h"  # for the library
SIGNALS = Path(__file__).parents[1] / "decode" / "signals_emulator.h"
# Fortified builds refuse to jump between stacks.
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-U_FORTIFY_SOURCE", "-fwrapv", "-w", "-fno-gnu-unique"]
FLAGS += ["-fsanitize=alignment,bounds", "-fno-sanitize-recover", "-fno-strict-aliasing"]
FLAGS += ["-fvisibility=hidden"]


@functools.cache
def _folder(header):
    """With the emulator as a precompiled header, which saves time on each kernel."""
    folder = tempfile.TemporaryDirectory()
    target = Path(folder.name, f"{header.name}.gch")
    subprocess.run(["g++", *FLAGS, "-x", "c++-header", header, "-o", target], check=True)
    return folder


@functools.cache
def _scheduler():
    compiled = tempfile.NamedTemporaryFile(suffix=".o")  # noqa: SIM115
    source = Path(__file__).with_name("emulator.cc")
    subprocess.run(["g++", *FLAGS, "-c", source, "-o", compiled.name], check=True)
    return compiled


@functools.cache
def _built(name, source, count):
    arguments = ", ".join(f"Any{{given[{at}]}}" for at in range(count))
    if source.startswith(instructions := build.instructions()):
        header, source = SIGNALS, source.removeprefix(instructions)
    elif source.startswith(instructions := headers("instructions.cuh")):
        header, source = WARPS, source.removeprefix(instructions)
    else:
        header, source, name = HOPPER, HOPPER_HELPERS + source, f"kernelwright::{name}"
    text = f"""#include "{header.name}"
        {source}
        struct Any {{
            long long bits;
            template <class T> operator T*() {{ return (T*)bits; }}
            operator long long() {{ return bits; }}
        }};
        static long long* given;
        extern "C" __attribute__((visibility("default"))) const char* launch(
                int first, int end, int programs, int threads, int bytes,
                long long* arguments, TensorBounds* bounds, int count) {{
            given = arguments, tensors = {{bounds, count}}, gridDim.x = programs;
            return emulate(first, end, threads, bytes, [] {{ {name}({arguments}); }});
        }}"""
    library = Path(_folder(header).name, f"{hash(text)}.so")
    command = ["g++", *FLAGS, "-shared", f"-I{library.parent}", "-o", library, _scheduler().name]
    subprocess.run([*command, "-x", "c++", "-"], input=text, text=True, check=True)
    return library


@functools.cache
def _loaded(library, copy):
    """Each copy has globals of its own, and so can run a block beside the others."""
    launch = ctypes.CDLL(shutil.copy(library, f"{library}.{copy}")).launch
    launch.restype = ctypes.c_char_p
    return launch


def _longs(numbers):
    return (ctypes.c_longlong * len(numbers))(*numbers)


def _launch(reachable, kernel, programs, *given, num_warps, overlaps=False, cooperates=False):
    tensors = [each for each in (*given, *reachable) if hasattr(each, "nbytes")]
    bounds = [t.data_ptr() + end for t in tensors for end in (0, t.nbytes)]
    library = _built(kernel.name, kernel.source, len(given))
    sizes = programs, 32 * num_warps, kernel.shared_bytes
    rest = *sizes, _longs([*map(_passed, given)]), _longs(bounds), len(tensors)
    if cooperates:
        copies = [_loaded(library, block) for block in range(programs)]
        with ThreadPoolExecutor(programs) as pool:
            faults = [*pool.map(lambda at: copies[at](at, at + 1, *rest), range(programs))]
    else:
        faults = [_loaded(library, 0)(0, programs, *rest)]
    assert not any(faults), faults


def emulated_on(device, reachable=()):
    """``reachable`` are the tensors that a kernel finds through a table."""
    if device.type == "cuda":
        return contextlib.nullcontext()
    return mock.patch.object(CudaKernel, "_launch", lambda *a, **k: _launch(reachable, *a, **k))

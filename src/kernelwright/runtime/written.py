"""Loads a kernel that a model wrote, as a module of its own.

This file needs only torch: exports with such a kernel include it.
"""

import ctypes
import hashlib
import linecache
import os
import subprocess
import tempfile
import types
from typing import Any

import torch

_CPP_OPTIONS = ("-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")


class CppKernel:
    """``source`` defines ``extern "C" void name(...)``, of pointers and ``long long``."""

    def __init__(self, name: str, source: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/kernel.so"
            command = [os.environ.get("CXX", "c++"), *_CPP_OPTIONS, "-x", "c++", "-", "-o", library]
            built = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
            if built.returncode:
                raise RuntimeError(f"cannot compile {name}: {built.stderr}")
            self._function = ctypes.CDLL(library)[name]

    def __call__(self, *given: torch.Tensor | int) -> None:
        values = (each.data_ptr() if isinstance(each, torch.Tensor) else each for each in given)
        self._function(*map(ctypes.c_longlong, values))


def written_module(source: str, **names: Any) -> Any:
    """Its globals cannot clash with another's. Triton finds its text through ``linecache``."""
    name = f"written_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module, file = types.ModuleType(name), f"{name}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    vars(module).update(names, CppKernel=CppKernel)
    exec(compile(source, file, "exec"), vars(module))
    return module

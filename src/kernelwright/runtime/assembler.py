"""Keeps kernels with products away from ptxas 12.8, which Triton 3.6 uses up to sm_90.

In about one such kernel in 200, it drops a move that sets part of a factor's address. Triton also
brings a later ptxas, for later cards. This file needs only torch and Triton: exports include it.
"""

import contextvars
import functools
from typing import Any

import torch

_OWN_KEY = " soundly assembled"  # or the cache could hold a binary from the usual ptxas


@functools.cache
def _later_ptxas_switch() -> contextvars.ContextVar[bool]:
    """While a thread has not set it, Triton works there as it always does."""
    from triton import knobs
    from triton.backends.nvidia import compiler

    switch, usual = contextvars.ContextVar("later_ptxas", default=False), compiler.get_ptxas

    def get_ptxas(architecture: int) -> Any:
        if not switch.get() or usual(architecture).version != "12.8":
            return usual(architecture)
        later = knobs.nvidia.ptxas_blackwell
        # A driver for one major version of CUDA cannot load the next one's binaries.
        loads = int(later.version.split(".")[0]) <= int((torch.version.cuda or "12").split(".")[0])
        return later if loads else usual(architecture)

    compiler.get_ptxas = get_ptxas
    return switch


def soundly_assembled(kernel: Any) -> Any:
    """Changes how this one Triton kernel is compiled. Its launches cost nothing more."""
    if "_do_compile" in vars(kernel) or not hasattr(kernel, "_do_compile"):  # done, or interpreted
        return kernel
    compile_anew = kernel._do_compile

    def compile_soundly(key: Any, signature: Any, device: Any, *rest: Any) -> Any:
        *_, backend, _ = kernel.device_caches[device]
        backend.hash()  # which remembers the usual assembler's version, for every kernel's key
        kernel.hash = kernel.cache_key.removesuffix(_OWN_KEY) + _OWN_KEY
        switch = _later_ptxas_switch()
        before = switch.set(True)
        try:
            return compile_anew(key, signature, device, *rest)
        finally:
            switch.reset(before)

    kernel._do_compile = compile_soundly
    return kernel

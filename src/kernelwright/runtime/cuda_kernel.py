"""A kernel in CUDA C++, compiled by NVRTC and launched like one of Triton's."""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelwright.runtime.hopper import HOPPER_HELPERS, HOPPER_INSTRUCTIONS

CUDA_CAPABILITY = 90  # later cards lack these tensor-core instructions too
# Quotients and roots are then those of Triton: within two units in the last place.
_NVRTC_OPTIONS = ("--std=c++17", "--prec-div=false", "--prec-sqrt=false")
_CACHED_FILE, _CHECKSUM_BYTES = "kernel.sha256-cubin", 32
Argument = torch.Tensor | ctypes.Structure | int | None


def _passed(argument: Argument) -> ctypes.Structure | int:
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument or 0


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status.value:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values[0] if values else None


def _nvrtc_binary(name: str, source: str, architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(nvrtc.nvrtcDestroyProgram, program)
        options = [option.encode() for option in (f"-arch={architecture}", *_NVRTC_OPTIONS)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0].value:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC cannot compile {name}: {log.decode(errors='replace')}")
        binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)


class CudaKernel:
    """``source`` defines the function ``name``, of pointers, structs and ``long long``.

    It is for sm_90 and may call the functions of ``hopper``, unless a ``capability`` is given.
    """

    def __init__(
        self, name: str, shared_bytes: int, source: str, capability: int | None = None
    ) -> None:
        self.name, self.shared_bytes, self.source = name, shared_bytes, source
        self.capability = capability or CUDA_CAPABILITY
        self._prelude = "" if capability else HOPPER_INSTRUCTIONS + HOPPER_HELPERS
        self._functions: dict[int, int] = {}  # by card
        self._types: tuple[Any, ...] = ()

    def binary(self) -> bytes:
        """Needs no card. Binaries are kept in Triton's cache, where other processes find them."""
        from cuda.bindings import nvrtc
        from triton.runtime.cache import get_cache_manager

        source = self._prelude + self.source
        architecture = f"sm_{self.capability}" + "a" * (self.capability == CUDA_CAPABILITY)
        key = repr((source, architecture, _NVRTC_OPTIONS, nvrtc.nvrtcVersion()[1:]))
        cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        path = cache.get_file(_CACHED_FILE)
        entry = Path(path).read_bytes() if path else b""
        checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(binary).digest():  # the driver would run a damaged one
            binary = _nvrtc_binary(self.name, source, architecture)
            cache.put(hashlib.sha256(binary).digest() + binary, _CACHED_FILE)
        return binary

    def loaded(self) -> int:
        """The function on the current card."""
        card = torch.cuda.current_device()
        if card not in self._functions:
            self._functions[card] = self._load(card)
        return self._functions[card]

    def _load(self, card: int) -> int:
        driver = _driver()
        if torch.cuda.get_device_capability(card) != divmod(self.capability, 10):
            advice = f"optimize again for the {torch.cuda.get_device_name(card)}"
            raise RuntimeError(f"{self.name} runs on sm_{self.capability} alone: {advice}")
        library = _checked(driver.cuLibraryLoadData(self.binary(), [], [], 0, [], [], 0))
        kernel = _checked(driver.cuLibraryGetKernel(library, self.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device = _checked(driver.cuDeviceGet(card))
        _checked(driver.cuKernelSetAttribute(limit, self.shared_bytes, kernel, device))
        return int(kernel)

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return functools.partial(self._launch, *grid)

    def _launch(
        self,
        programs: int,
        *given: Argument,
        num_warps: int,
        overlaps: bool = False,
        cooperates: bool = False,
    ) -> None:
        """A kernel that ``overlaps`` starts early, and must itself wait for the one before it.

        One that ``cooperates`` starts only when all of its blocks can run at once.
        """
        driver, card = _driver(), torch.cuda.current_device()
        if not int(_checked(driver.cuCtxGetCurrent())):  # a thread that has not used the card yet
            torch.cuda.set_device(card)
        function = self._functions.get(card) or self.loaded()
        values = tuple([each if type(each) is int else _passed(each) for each in given])
        if len(self._types) != len(values):  # those of a kernel's parameters never change
            self._types = tuple(ctypes.c_void_p if isinstance(v, int) else None for v in values)
        arguments = values, self._types
        sizes = programs, 1, 1, 32 * num_warps, 1, 1, self.shared_bytes
        stream = torch._C._cuda_getCurrentRawStream(card)  # a Stream takes as long as the launch
        if cooperates:
            _checked(driver.cuLaunchCooperativeKernel(function, *sizes, stream, arguments))
            return
        if not overlaps:
            _checked(driver.cuLaunchKernel(function, *sizes, stream, arguments, 0))
            return
        early, how = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        how.gridDimX, how.gridDimY, how.gridDimZ = sizes[:3]
        how.blockDimX, how.blockDimY, how.blockDimZ, how.sharedMemBytes = sizes[3:]
        how.hStream, how.attrs, how.numAttrs = stream, [early], 1
        _checked(driver.cuLaunchKernelEx(how, function, arguments, 0))

"""Memory that the supervisor shares with one runner. Tensors cross it as raw bytes."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterable
from typing import Any

import torch

from kernelwright.base.rounding import rounded_up
from kernelwright.base.tensors import TensorSpec
from kernelwright.judge.values import storage
from kernelwright.runtime.driver import SharedMemory

ALIGNMENT = 512
Place = list[Any]  # offset, shape, strides and dtype


def _unshrinkable_file(size: int) -> int:
    """Through libc, since conda's builds of Python lack memfd_create and its constants."""
    close_on_exec, allow_sealing, add_seals, seal_shrink = 1, 2, 1033, 2
    libc = ctypes.CDLL(None, use_errno=True)
    if (file := libc.memfd_create(b"window", close_on_exec | allow_sealing)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(file, size)
    fcntl.fcntl(file, add_seals, seal_shrink)
    return file


def room_for(tensors: Iterable[torch.Tensor]) -> int:
    sizes = (max(TensorSpec.of(t).reach, t.numel()) * t.itemsize for t in tensors)
    return sum(rounded_up(size, ALIGNMENT) for size in sizes)


def spec_at(place: Place) -> TensorSpec:
    return TensorSpec(tuple(place[1]), tuple(place[2]), place[3])


def tensor_at(memory: torch.Tensor, place: Place) -> torch.Tensor:
    """A view. It raises if the place lies outside the memory."""
    spec, offset = spec_at(place), place[0]
    span = memory.narrow(0, offset, spec.reach * spec.torch_dtype.itemsize)
    return span.view(spec.torch_dtype).as_strided(spec.shape, spec.strides)


class Window:
    """The supervisor makes one; the runner opens it by its ``address``."""

    def __init__(self, size: int, on_card: bool, address: str | None = None) -> None:
        self.size, self.on_card, self.used = size, on_card, 0
        if on_card:
            self._shared = SharedMemory(size, address)
            self.address, self.bytes = self._shared.handle, self._shared.bytes
            return
        if address is None:  # unlike /dev/shm, this has no small limit in containers
            self._file = _unshrinkable_file(size)
        else:
            self._file = os.open(address, os.O_RDWR)
        self.address = f"/proc/{os.getpid()}/fd/{self._file}"
        self.bytes = torch.frombuffer(mmap.mmap(self._file, size), dtype=torch.uint8)

    def put(self, tensor: torch.Tensor) -> Place:
        """After what is there already, with its strides. An offset of None means no room."""
        spec = TensorSpec.of(tensor)
        size = spec.reach * tensor.itemsize
        if self.used + size > self.size:
            return [None, spec.shape, spec.strides, spec.dtype]
        offset, self.used = self.used, self.used + rounded_up(size, ALIGNMENT)
        self.bytes[offset : offset + size].view(tensor.dtype).copy_(storage(tensor.detach()))
        return [offset, spec.shape, spec.strides, spec.dtype]

    def close(self) -> None:
        del self.bytes
        if self.on_card:
            self._shared.close()
        else:
            os.close(self._file)

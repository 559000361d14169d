"""The few calls of the CUDA driver that torch does not offer. They need a current context."""

import ctypes
import functools
from types import SimpleNamespace

import torch

_ENABLE_PEER_ACCESS = 1
_UNSIGNED_TYPES, _SWIZZLE_128, _PROMOTE_256 = {1: 0, 2: 1}, 3, 3  # of a tensor map


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name}: {(text.value or b'unknown error').decode()}")


class SharedMemory:
    """Device memory that two processes map.

    torch's own sharing counts references, and so leaks whatever a killed process was holding.
    """

    def __init__(self, size: int, handle: str | None = None) -> None:
        self._pointer, self._owned = ctypes.c_uint64(), handle is None
        if handle is None:
            _call("cuMemAlloc_v2", ctypes.byref(self._pointer), ctypes.c_size_t(size))
            _call("cuIpcGetMemHandle", ctypes.byref(exported := _IpcHandle()), self._pointer)
            handle = bytes(exported).hex()
        else:
            given = _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
            _call("cuIpcOpenMemHandle_v2", ctypes.byref(self._pointer), given, _ENABLE_PEER_ACCESS)
        self.handle = handle
        array = {"shape": (size,), "typestr": "|u1", "data": (self._pointer.value, False)}
        exposed = SimpleNamespace(__cuda_array_interface__=array | {"version": 2})
        self.bytes = torch.as_tensor(exposed, device="cuda")

    def close(self) -> None:
        torch.cuda.synchronize()
        _call("cuMemFree_v2" if self._owned else "cuIpcCloseMemHandle", self._pointer)


class TensorMap(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 128),)


def tensor_map(matrix: torch.Tensor, rows: int) -> TensorMap:
    """For copying boxes of ``rows`` by 128 bytes, swizzled, from a row-major matrix or to it."""
    torch.cuda.set_device(matrix.device)  # a thread's first call gives it the context
    space = ctypes.create_string_buffer(2 * 128)
    aligned = TensorMap.from_buffer(space, -ctypes.addressof(space) % 128)  # as cuda.h declares it
    longs, ints, size = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2, matrix.itemsize
    _call(
        "cuTensorMapEncodeTiled",
        *(ctypes.byref(aligned), _UNSIGNED_TYPES[size], 2, ctypes.c_void_p(matrix.data_ptr())),
        *(longs(*matrix.shape[::-1]), longs(matrix.stride(0) * size)),
        *(ints(128 // size, rows), ints(1, 1), 0, _SWIZZLE_128, _PROMOTE_256, 0),
    )
    return aligned


def poison_free_blocks() -> None:
    """Fills what torch's allocator holds in reserve with ones: NaN in every float type."""
    torch.cuda.synchronize()
    for segment in torch.cuda.memory_snapshot():
        if any(segment["segment_pool_id"]):  # a CUDA graph's own
            continue
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                where, size = ctypes.c_uint64(address), ctypes.c_size_t(block["size"])
                _call("cuMemsetD8_v2", where, ctypes.c_ubyte(0xFF), size)
            address += block["size"]
    torch.cuda.synchronize()


def release_persisting_cache_lines() -> None:
    """A kernel can pin lines in the L2 cache, where no flush reaches them."""
    if torch.cuda.get_device_capability() >= (8, 0):
        _call("cuCtxResetPersistingL2Cache")

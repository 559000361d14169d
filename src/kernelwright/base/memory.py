"""How our own processes use memory. None of this is for the user's."""

import ctypes
import gc
import importlib
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6  # of glibc's mallopt


def import_for_good(name: str) -> ModuleType:
    """Collecting among torch's objects would take a fifth of the time, and they all stay."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Left to itself, malloc returns pages by a process's past, and faults them in again."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**28)


def poison_new_memory(on: bool) -> None:
    """It is filled with ones: NaN in every float type."""
    ctypes.CDLL(None).mallopt(_M_PERTURB, 0x100 * on)


def release_unused_memory() -> None:
    """Gives the card back what only reference cycles and torch's cache still hold."""
    import torch  # here, so that a supervisor can start its runners before this import

    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def host_memory_capped() -> Iterator[None]:
    """Past the machine's physical memory, an exception, where the system would kill the process."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [limit for limit in (physical, *before) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)

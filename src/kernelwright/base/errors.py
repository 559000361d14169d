"""Failures that have a name, so that each can reach the user or the report with its cause."""

import re

# The system's words for a full disk, a quota and a limit on a file's size, and SQLite's.
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large|disk is full")


class KernelwrightError(Exception):
    """The work could not be done. The message names the cause."""


class BadInput(KernelwrightError, ValueError):
    """The user's file, model or argument cannot be used."""


class NoRoom(BadInput):
    """A disk is full. That says nothing of the model or of a kernel, so it ends the run."""

    @classmethod
    def at(cls, place: object, reason: object) -> "NoRoom":
        return cls(f"cannot write to {place}: {reason}; make room there, and run it again")


class Unsupported(KernelwrightError):
    """The generator does not cover an operation, so it is left to PyTorch."""


class IllegalSchedule(KernelwrightError):
    """A schedule cannot be applied to a region."""


def describe(error: BaseException, limit: int = 400) -> str:
    """One line for a report: the error's type and the start of its message."""
    # Ending a spoilt capture of a CUDA graph raises too, and hides the cause.
    if error.__context__ and "previous error during capture" in str(error):
        return describe(error.__context__, limit)
    line = " ".join(f"{type(error).__name__}: {error}".split())
    if (full := _NO_ROOM.search(line)) and full.end() > limit:  # a compiler says so last
        return f"{line[:limit]} ... {full[0]}"
    return line[:limit]


def tells_of_no_room(text: str) -> bool:
    return _NO_ROOM.search(text) is not None


def tells_of_no_memory(text: str) -> bool:
    """The CPU allocator, the driver, cuBLAS and cuDNN each have their own words for it."""
    words = r"MemoryError|out of memory|DefaultCPUAllocator|_STATUS_ALLOC_FAILED"
    return re.search(words, text) is not None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or tells_of_no_memory(describe(error))

"""Failures that have a name, so that each can reach the user or the report with its cause."""

import re


class KernelwrightError(Exception):
    """The work could not be done. The message names the cause."""


class BadInput(KernelwrightError, ValueError):
    """The user's file, model or argument cannot be used."""


class Unsupported(KernelwrightError):
    """The generator does not cover an operation, so it is left to PyTorch."""


class IllegalSchedule(KernelwrightError):
    """A schedule cannot be applied to a region."""


def describe(error: BaseException, limit: int = 400) -> str:
    """One line for a report: the error's type and the start of its message."""
    # Ending a spoilt capture of a CUDA graph raises too, and hides the cause.
    if error.__context__ and "previous error during capture" in str(error):
        return describe(error.__context__, limit)
    return " ".join(f"{type(error).__name__}: {error}".split())[:limit]


def tells_of_no_memory(text: str) -> bool:
    """The CPU allocator, the driver, cuBLAS and cuDNN each have their own words for it."""
    words = r"MemoryError|out of memory|DefaultCPUAllocator|_STATUS_ALLOC_FAILED"
    return re.search(words, text) is not None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or tells_of_no_memory(describe(error))

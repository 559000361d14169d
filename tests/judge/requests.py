"""What the worker tests ask for. It imports no torch, so that a worker starts at once."""

import ctypes
import os
import signal
import time
from pathlib import Path

from kernelwright.judge import workers


def process_id():
    print("stray output")
    return os.getpid()


def fail():
    raise KeyError("missing")


def hang():
    time.sleep(600)


def hang_in_c(note):
    Path(note).touch()
    ctypes.PyDLL(None).sleep(600)  # which keeps the interpreter's lock


def compile_into(folder, size):
    """As a compiler does, it removes what it could not finish."""
    try:
        Path(folder, "kernel.o").write_bytes(bytes(size))
    finally:
        Path(folder, "kernel.o").unlink()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def wait_for_device(seconds):
    workers.report_wait(True)
    time.sleep(seconds)
    workers.report_wait(False)
    return "done"


def die_while_replying():
    print('{"result": "the first hal', end="", file=workers._replies, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

"""Processes that are killed, disks that are full, and files that are damaged."""

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import traceback
import warnings

import psutil
import pytest

from kernelwright.optimizer.plan import Guards, Plan
from kernelwright.optimizer.saved import Saved

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", "0"))
FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "fcntl.flock"}
_NEW_USER_AND_MOUNTS = 0x10000000 | 0x20000
_NO_NAMESPACES = 77


def forked(work, *arguments):
    """Its process id. It costs no import, and ends with status 1 if the work raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # that this process has threads
        if pid := os.fork():
            return pid
    try:
        work(*arguments)
        os._exit(0)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def killed_before_step(step, events, work):
    """Counts Python's audit ``events``. False if the work took no more steps than that."""

    def doomed():
        steps = itertools.count()

        def hook(event, _):
            if event in events and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        work()

    status = status_of(forked(doomed))
    assert status in (0, -signal.SIGKILL)
    return status != 0


def on_a_small_disk(folder, size, work):
    """Runs in a process that alone sees a file system of ``size`` bytes at ``folder``."""

    def mounted():
        libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
        try:
            if libc.unshare(_NEW_USER_AND_MOUNTS):
                raise PermissionError
            maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
            for name, text in maps.items():
                with open(f"/proc/self/{name}", "w") as file:
                    file.write(text)
            if libc.mount(b"small", bytes(folder), b"tmpfs", 0, f"size={size}".encode()):
                raise PermissionError
        except OSError:
            os._exit(_NO_NAMESPACES)
        if psutil.disk_usage(str(folder)).total != size:  # a sandbox may ignore it
            os._exit(_NO_NAMESPACES)
        work()

    folder.mkdir(exist_ok=True)
    if (status := status_of(forked(mounted))) == _NO_NAMESPACES:
        pytest.skip("needs a mount namespace")
    assert status == 0


@contextlib.contextmanager
def filled(folder, left=0):
    """For a small disk alone."""
    usage, filler = psutil.disk_usage(str(folder)), folder / "filler"
    assert usage.total <= 2**30
    with filler.open("wb") as file:
        if usage.free > left:
            os.posix_fallocate(file.fileno(), 0, usage.free - left)
    try:
        yield
    finally:
        filler.unlink()


def damaged(content, rng):
    """Cut short, with a stretch of zeros, or with one bit changed."""
    at = rng.randrange(len(content))
    flipped = content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
    zeroed = content[:at] + bytes(len(content[at : at + 64])) + content[at + 64 :]
    return rng.choice([each for each in (content[:at], zeroed, flipped) if each != content])


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def saved(name, device="cpu"):
    guards = Guards(device, "", capability=90 if device == "cuda" else 0)
    return Saved([Plan(name, guards)], {"model": name}, {}, "", None)

"""The processes behind a nursery: one that only forks, and a warden above each child.

A warden enforces the limits on memory and log volume. Orphans fall to it, so when its child ends
or its owner disappears, it can end everything that the child has started.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

import psutil

from kernelwright.base.errors import describe
from kernelwright.base.memory import import_for_good

LOG_TAIL_BYTES = 2**13
PACKET_BYTES = 2**17
POLL_SECONDS = 0.2
_PR_SET_CHILD_SUBREAPER = 36


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is its owner's to handle
    module, orders = import_for_good(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # wardens are reaped by the system
    while descriptors := socket.recv_fds(orders, 1, 2)[1]:
        channel, leash = (socket.socket(fileno=descriptor) for descriptor in descriptors)
        with channel, leash:
            if os.fork() == 0:
                orders.close()
                _run_and_exit(_start_child, module, channel, leash)


def _run_and_exit(function: Callable[..., None], *arguments: object) -> NoReturn:
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _start_child(module: ModuleType, channel: socket.socket, leash: socket.socket) -> None:
    os.setsid()  # it must outlive a kill of its owner's group, in order to clean up
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    log, printed = os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        leash.close()
        channel.set_inheritable(False)
        for stream in (1, 2):
            os.dup2(printed, stream)
        _run_and_exit(_answer, module, channel)
    channel.close()
    _Warden(child, log, leash).watch()


def _answer(module: ModuleType, channel: socket.socket) -> None:
    send, encode, decode = channel.sendall, json.dumps, json.loads  # a candidate may patch them
    send(encode({"result": os.getpid()}).encode() + b"\n")
    for line in channel.makefile("rb"):
        request = decode(line)
        try:
            reply = {"result": getattr(module, request["function"])(**request["arguments"])}
        except BaseException as error:
            traceback.print_exc()
            frames = traceback.extract_tb(error.__traceback__)
            places = [(frame.filename, frame.lineno) for frame in frames[-100:]]
            reply = {"error": describe(error, 2**14), "places": places}
        send(encode(reply).encode() + b"\n")


class _Warden:
    def __init__(self, child: int, log: int, leash: socket.socket) -> None:
        self.child, self.log, self.leash = child, log, leash
        self.tail, self.logged = b"", 0
        self.status: int | None = None
        self.excess: str | None = None

    def watch(self) -> None:
        try:
            self._enforce()
        finally:
            self._end_descendants()
        while select.select([self.log], [], [], 0)[0]:
            self._read_log()
        log = self.tail.decode(errors="replace")
        with contextlib.suppress(OSError):
            ending = {"status": self.status, "excess": self.excess, "log": log}
            self.leash.send(json.dumps(ending).encode())

    def _enforce(self) -> None:
        limits, next_poll = {"log_bytes": sys.maxsize, "memory_bytes": sys.maxsize}, 0.0
        while self.status is None and self.excess is None:
            ready = select.select([self.log, self.leash.fileno()], [], [], POLL_SECONDS)[0]
            if self.leash.fileno() in ready:
                if not (packet := self.leash.recv(PACKET_BYTES)):
                    return
                limits = json.loads(packet)
            if self.log in ready:
                self._read_log()
            if self.logged > limits["log_bytes"]:
                self.excess = f"it printed more than {limits['log_bytes'] / 2**20:g} MiB"
            if time.monotonic() >= next_poll:
                next_poll = time.monotonic() + POLL_SECONDS
                self._reap()
                if _private_bytes() > limits["memory_bytes"]:
                    gibibytes = limits["memory_bytes"] / 2**30
                    self.excess = f"it used more than {gibibytes:.3g} GiB of host memory"

    def _read_log(self) -> None:
        chunk = os.read(self.log, 2**16)
        self.tail, self.logged = (self.tail + chunk)[-LOG_TAIL_BYTES:], self.logged + len(chunk)

    def _reap(self) -> bool:
        """Says whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.child:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _end_descendants(self) -> None:
        while self._reap():
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.005)


def _private_bytes() -> int:
    """Libraries and the window are shared, and are not the candidate's doing."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total

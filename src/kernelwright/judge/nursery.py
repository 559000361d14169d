"""Throwaway processes for code that is not trusted to behave.

They are forked from one that has imported torch but has run nothing, so each starts at once, and
nothing that one candidate patches or leaves behind reaches the next.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil

from kernelwright.base.errors import KernelwrightError
from kernelwright.judge import warden
from kernelwright.judge.job import Limits
from kernelwright.judge.verdict import Fault
from kernelwright.judge.workers import START_SECONDS, child_environment, how_it_ended

LONGEST_REPLY = 2**24  # bytes


class ChildFailed(KernelwrightError):
    """The child raised, ended, or went past a limit. ``places`` are a traceback's lines."""

    def __init__(self, fault: Fault, message: str, places: Sequence[Sequence[Any]] = ()) -> None:
        super().__init__(message)
        self.fault, self.places = fault, places


class Child:
    """Calls the functions of the nursery's module. All calls share one allowance of time."""

    def __init__(self, channel: socket.socket, leash: socket.socket, limits: Limits) -> None:
        self._channel, self._leash = channel, leash
        self._unread = bytearray()
        self._preparations = 1  # its first message is its process id
        self._pid: int | None = None
        self._ending: dict[str, Any] | None = None
        self.restrict(limits)

    def restrict(self, limits: Limits) -> None:
        """Also starts the allowance of time anew."""
        self._seconds = self.seconds_left = limits.seconds
        memory = limits.memory_bytes or psutil.virtual_memory().total * 3 // 4
        packet = json.dumps({"memory_bytes": memory, "log_bytes": limits.log_bytes})
        with contextlib.suppress(OSError):  # the next call reports its end
            self._leash.send(packet.encode())

    def prepare(self, function: str, **arguments: Any) -> None:
        """Starts a call of our own code, which is neither awaited nor charged."""
        self._send(function, arguments)
        self._preparations += 1

    def await_prepared(self) -> None:
        try:
            while self._preparations:
                result = self._receive(START_SECONDS)
                self._pid = self._pid or result
                self._preparations -= 1
        except ChildFailed as error:
            raise KernelwrightError(f"a process for candidates did not start: {error}") from error

    def call(self, function: str, **arguments: Any) -> Any:
        self.await_prepared()
        began = time.monotonic()
        self._signal(signal.SIGCONT)
        self._send(function, arguments)
        try:
            return self._receive(self.seconds_left)
        finally:
            self.seconds_left -= time.monotonic() - began

    def freeze(self) -> None:
        """Until the next call, so that its threads neither work off the clock nor slow others."""
        self._signal(signal.SIGSTOP)

    def dismiss(self) -> None:
        """Starts what ``close`` waits for: ending a CUDA context takes a tenth of a second."""
        with contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)

    def close(self) -> str:
        """Ends it and all that it has started. Returns the end of what it printed."""
        if self._ending is None:
            self._ending = {"status": None, "excess": None, "log": ""}
            self.dismiss()
            with self._channel, self._leash, contextlib.suppress(OSError, ValueError):
                # Before its process id is known, the nursery may still be importing.
                self._leash.settimeout(START_SECONDS if self._pid else 0.1)
                self._ending = json.loads(self._leash.recv(warden.PACKET_BYTES))
            if self._ending["status"] is None:  # its warden is gone
                self._signal(signal.SIGKILL)
            self._pid = None
        return str(self._ending["log"])

    def _signal(self, number: int) -> None:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    def _send(self, function: str, arguments: dict[str, Any]) -> None:
        line = json.dumps({"function": function, "arguments": arguments}) + "\n"
        with contextlib.suppress(OSError):  # the reply's absence tells why
            self._channel.settimeout(max(self.seconds_left, 1e-3))
            self._channel.sendall(line.encode())

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while (end := self._unread.find(b"\n")) < 0:
            try:
                self._channel.settimeout(max(deadline - time.monotonic(), 1e-3))
                chunk = self._channel.recv(2**18)
            except TimeoutError:
                self.close()
                raise ChildFailed("timeout", f"timed out after {self._seconds:g} s") from None
            except OSError:
                chunk = b""
            if not chunk:
                raise self._cause_of_end()
            self._unread += chunk
            if len(self._unread) > LONGEST_REPLY:
                raise ChildFailed("limit", f"its reply is over {LONGEST_REPLY >> 20} MiB")
        line, self._unread = self._unread[:end], self._unread[end + 1 :]
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"result": result}:
                    return result
                case {"error": str(error), "places": list(places)}:
                    raise ChildFailed("runtime", f"raised {error}", places)
        raise ChildFailed("contract", "it wrote to the judge's channel")

    def _cause_of_end(self) -> ChildFailed:
        self.close()
        assert self._ending is not None
        if self._ending["excess"]:
            return ChildFailed("limit", self._ending["excess"])
        status = self._ending["status"]
        if status is None:
            return ChildFailed("runtime", "its process ended without a result")
        return ChildFailed(
            "runtime", f"its process ended without a result ({how_it_ended(status)})"
        )


class Nursery:
    def __init__(self, module: str, environment: dict[str, str] | None = None) -> None:
        self._orders, theirs = socket.socketpair()
        with theirs:
            start = f"import {warden.__name__} as w; w.serve()"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-B", "-u", "-c", start, module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=child_environment(environment or {}),
            )

    def spawn(self, limits: Limits) -> Child:
        channel, their_channel = socket.socketpair()
        leash, their_leash = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with their_channel, their_leash:
            socket.send_fds(self._orders, [b"+"], [their_channel.fileno(), their_leash.fileno()])
        return Child(channel, leash, limits)

    def close(self) -> None:
        self._orders.close()
        self._process.kill()
        self._process.wait()

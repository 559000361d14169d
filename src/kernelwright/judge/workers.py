"""Long-lived worker processes. A hang or a crash costs one request, and the worker is replaced.

Requests and replies are lines of JSON. Workers are plain subprocesses: ``multiprocessing`` would
run the user's script again in each of them.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from kernelwright.base.errors import KernelwrightError, describe
from kernelwright.base.lifeline import TiedProcess
from kernelwright.base.memory import import_for_good
from kernelwright.base.room import require_room

START_SECONDS = 300  # importing torch from a cold disk is slow, and is no candidate's fault
END_SECONDS = 5
KEY_VARIABLES = "KERNELWRIGHT_LLM_KEY", "OPENAI_API_KEY"  # which no worker inherits
_ENDED = "the process ended ({})"
_replies: IO[str] | None = None  # set within a worker


class WorkerError(KernelwrightError):
    """The request raised."""


class WorkerTimeout(WorkerError):
    """The request took too long."""


class WorkerCrashed(WorkerError):
    """The process ended before it replied."""


class WorkerStopped(KernelwrightError):
    """The caller gave up on the request. That is no WorkerError, which would be held against it."""


def child_environment(extra: dict[str, str]) -> dict[str, str]:
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    return {**inherited, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **extra}


def how_it_ended(status: int) -> str | None:
    return signal.strsignal(-status) if status < 0 else f"exit status {status}"


def tells_of_a_kill(failure: str) -> bool:
    """From outside: by the user, a cluster's scheduler, or a system that is short of memory."""
    numbers = signal.SIGKILL, signal.SIGTERM
    return failure.startswith(tuple(_ENDED.format(how_it_ended(-each)) for each in numbers))


def _await_end(processes: list[psutil.Process]) -> None:
    """A dead orphan may stay a zombie for ever, so that counts as ended."""
    deadline = time.monotonic() + END_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


class _Process:
    def __init__(self, module: str, environment: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self.child = TiedProcess(
            [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=child_environment(environment),
        )
        self.messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.child.stdout
        with self.child.stdout, self.log:
            with contextlib.suppress(ValueError):  # a line cut short
                for line in self.child.stdout:
                    self.messages.put(json.loads(line))
            self.log.seek(max(self.log.seek(0, os.SEEK_END) - 200, 0))
            last_words = " ".join(self.log.read().decode(errors="replace").split())
            self.messages.put({"ended": last_words})

    def send(self, request: object) -> None:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError, ValueError):  # the listener reports its end
            print(json.dumps(request), file=self.child.stdin, flush=True)

    def kill(self) -> int:
        assert self.child.stdin
        descendants = []
        if self.child.returncode is None:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self.child.pid).children(recursive=True)
        status = self.child.kill_group()  # with its compilers
        _await_end(descendants)  # those in other groups end when they find it gone
        with contextlib.suppress(BrokenPipeError):
            self.child.stdin.close()
        return status


class Worker:
    """Calls the functions of ``module`` in another process, one at a time."""

    def __init__(self, module: str, environment: dict[str, str] | None = None) -> None:
        self.module, self.environment = module, environment or {}
        self._process: _Process | None = None
        self._starting = threading.Lock()
        self.is_waiting = False  # for the device, within a request

    def start(self) -> _Process:
        with self._starting:
            if self._process is None:
                self._process = _Process(self.module, self.environment)
            return self._process

    def stop(self) -> None:
        """Any thread may call this. A request under way raises WorkerStopped."""
        with self._starting:
            process, self._process = self._process, None
        if process:
            process.messages.put({"stopped": True})
            process.kill()

    def call(self, function: str, timeout: float, **arguments: Any) -> Any:
        """``timeout`` counts neither the start of the process nor its waits for the device."""
        process = self.start()
        process.send({"function": function, "arguments": arguments})
        try:
            return self._await_reply(process, timeout)
        except WorkerStopped:
            raise
        except BaseException as error:
            if type(error) is not WorkerError:
                self.stop()
            if isinstance(error, WorkerError):
                require_room(str(error))
            raise
        finally:
            self.is_waiting = False

    def _await_reply(self, process: _Process, timeout: float) -> Any:
        left, limit, running = timeout, float(START_SECONDS), False
        while True:
            began = time.monotonic()
            try:
                message = process.messages.get(timeout=max(limit, 0))
            except queue.Empty:
                raise WorkerTimeout(f"no answer within {timeout:g} s") from None
            left -= (time.monotonic() - began) * running
            match message:
                case {"waiting": waiting}:
                    self.is_waiting = waiting
                    running, limit = not waiting, threading.TIMEOUT_MAX if waiting else left
                case {"result": result}:
                    return result
                case {"error": error, "fatal": fatal}:
                    raise (WorkerCrashed if fatal else WorkerError)(error)
                case {"ended": last_words}:
                    how = how_it_ended(process.kill())
                    raise WorkerCrashed(f"{_ENDED.format(how)} {last_words}".strip())
                case _:
                    raise WorkerStopped("stopped")


def _reply(**message: Any) -> None:
    print(json.dumps(message), file=_replies, flush=True)


def report_wait(waiting: bool) -> None:
    """Stops or restarts the caller's clock. Outside a worker it does nothing."""
    if _replies:
        _reply(waiting=waiting)


def _device_is_broken() -> bool:
    """A CUDA fault spoils its context for good."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def serve() -> None:
    global _replies
    # The pipes are moved aside, so that nothing a request prints or reads can disturb them.
    lines, _replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in lines:
            requests.put(line)
        os.killpg(0, signal.SIGKILL)  # the parent is gone, perhaps while a request hangs

    threading.Thread(target=listen, daemon=True).start()
    module = import_for_good(sys.argv[1])
    while True:
        request = json.loads(requests.get())
        function: Callable[..., Any] = getattr(module, request["function"])
        report_wait(False)
        try:
            _reply(result=function(**request["arguments"]))
        except Exception as error:
            _reply(error=describe(error), fatal=_device_is_broken())

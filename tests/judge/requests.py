"""What the worker tests ask for. It imports no torch, so that a worker starts at once."""

import os
import signal
import time

from kernelwright.judge import workers


def process_id():
    print("stray output")
    return os.getpid()


def fail():
    raise KeyError("missing")


def hang():
    time.sleep(600)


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

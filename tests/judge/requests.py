"""What the worker tests ask for. It imports no torch, so that a worker starts at once."""

import os
import signal
import time

from kernelwright.judge.workers import report_wait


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
    report_wait(True)
    time.sleep(seconds)
    report_wait(False)
    return "done"

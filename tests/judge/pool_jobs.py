"""Tiny jobs for the pool's tests."""

import time

import psutil

from kernelwright.base.files import digest
from kernelwright.judge.job import Job

# A shell makes its background jobs, and so their children, deaf to it.
HEARING_CTRL_C = ["env", "--default-signal=INT"]

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2

def get_inputs():
    return [torch.rand(8, 12)]
"""


def doubling(factor=2):
    return f"\nclass ModelNew(torch.nn.Module):\n    forward = lambda self, x: x * {factor}\n"


def noting(path, what="__import__('os').getpid()"):
    """A statement that adds a line to the file."""
    return f"print({what}, file=open({str(path)!r}, 'a'), flush=True)"


def job_of(folder, candidate, problem="", timed=False, **options):
    folder = folder / f"job {digest(candidate, problem)}"
    folder.mkdir(exist_ok=True)
    job = Job(folder / "problem.py", folder / "candidate.py", timed=timed, **options)
    job.problem.write_text(problem + PROBLEM)
    job.candidate.write_text(f"import torch\n{candidate}")
    return job


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

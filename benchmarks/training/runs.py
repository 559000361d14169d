"""Where the training benchmarks work, and how they share the cores."""

import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.files import digest, home, package_digest
from kernelwright.base.progress import progress_shown
from kernelwright.search.workshop import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AT_ONCE = 2  # a small model uses two cores better as two runs than as one
Settings = dict[str, dict[str, Any]]  # by stage
Runner = Callable[[Sequence[Callable[[], Any]]], list[Any]]


def work_folder(name: str, *settings: object) -> Path:
    """The same for the same code and settings, so that a run goes on where it was stopped."""
    code = package_digest("training/**/*.py")
    return home() / "benchmarks" / f"{name}-{digest(code, settings)[:12]}"


def _on_its_cores(work: Callable[[], Any], threads: int) -> Any:
    torch.set_num_threads(threads)
    with progress_shown(sys.stderr):
        return work()


def side_by_side(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    threads = repeat(max(usable_cores() // AT_ONCE, 1))
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("spawn")) as processes:
        return [*processes.map(_on_its_cores, jobs, threads)]

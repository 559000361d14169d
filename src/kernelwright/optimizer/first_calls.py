"""The first calls of a plan or a peer, which compile and tune without holding up the device."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from kernelwright.base.errors import describe
from kernelwright.measure.timer import Call
from kernelwright.optimizer.criteria import Rejected
from kernelwright.optimizer.descent import call_until_tuned
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.peers import inductors_toolchain
from kernelwright.optimizer.plan import Plan
from kernelwright.runtime.build import compiled_for_launch, preload
from kernelwright.search.workshop import usable_cores


def first_calls(
    job: Job, settings: Any, tuning: Call | None = None, then: Sequence[Call] = ()
) -> None:
    """``tuning`` is repeated for as long as Inductor tunes its kernels."""

    def make(*calls: Call) -> None:
        with job.lock.held_except_while_compiling():
            for call in calls:
                call()

    toolchain = inductors_toolchain() if job.on_card else contextlib.nullcontext()
    try:
        with toolchain, settings:
            if tuning:
                call_until_tuned(partial(make, tuning))
            if then:
                make(*then)
    except Exception as error:
        raise Rejected(f"raised {describe(error)}") from error


def preload_kernels(plan: Plan, built: Built, device: torch.device) -> None:
    def compile_one(kernel: Any) -> None:
        with torch.cuda.device(device):
            compiled_for_launch(built.namespace[kernel.name], kernel)

    kernels = {k for operator in plan.operators for k in operator.program.kernels}
    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(compile_one, kernels))
    with torch.cuda.device(device):
        for kernel in kernels:
            preload(built.namespace[kernel.name], kernel)


@contextlib.contextmanager
def waits_refused() -> Iterator[None]:
    """PyTorch then raises before a wait for the card, which would spoil a recording's stream."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)

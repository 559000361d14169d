"""The first calls of a plan or a peer, which compile and tune without holding up the device."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from kernelwright.base.errors import describe
from kernelwright.base.room import require_room
from kernelwright.measure.timer import Call
from kernelwright.optimizer.criteria import Rejected
from kernelwright.optimizer.descent import call_until_tuned
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.job import Arguments, Job
from kernelwright.optimizer.peers import inductors_toolchain, peer, peer_settings, unrecorded
from kernelwright.optimizer.plan import REPLAYING_PEERS, Plan
from kernelwright.runtime.build import compiled_for_launch, preload
from kernelwright.search.workshop import usable_cores

WARM_UP_CALLS = 3  # CUDA graphs are recorded on a later call than the first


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
        require_room(describe(error))
        raise Rejected(f"raised {describe(error)}") from error


def compiled_peer(job: Job, mode: str, arguments: Arguments, frozen: bool = False) -> Call:
    """Tuned and recorded, so that it can be timed. Raises Rejected if it cannot run."""
    call, replays = peer(job, mode, arguments), mode in REPLAYING_PEERS
    tuning = partial(unrecorded, call) if replays else call
    first_calls(job, peer_settings(frozen), tuning, [call] * WARM_UP_CALLS * replays)
    return call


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

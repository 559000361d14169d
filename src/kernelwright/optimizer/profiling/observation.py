"""Runs a model's step in the three ways, and keeps what each of them saw."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import torch

from kernelwright.base.errors import BadInput, KernelwrightError, describe
from kernelwright.base.progress import progress
from kernelwright.judge.problem import blamed_on_user
from kernelwright.judge.values import tensors_within
from kernelwright.optimizer.first_calls import WARM_UP_CALLS
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.profiling.attribution import Step, attributed, typical
from kernelwright.optimizer.profiling.events import recorded
from kernelwright.optimizer.profiling.generated import generated_kernels, with_generated_work
from kernelwright.optimizer.profiling.ledger import Ledger
from kernelwright.optimizer.profiling.subject import as_written, optimized_within, random_state_kept
from kernelwright.optimizer.profiling.timing import Timings, timed, warm_up
from kernelwright.optimizer.steps import NoGradient

RECORDING_MS, FEWEST_STEPS, MOST_STEPS = 500, 4, 12


@dataclass(frozen=True)
class Observation:
    timings: Timings
    steps: list[Step]  # the typical ones, fastest first
    flops: dict[str, int]  # by arithmetic
    least_bytes: int
    uncounted: str | None  # why the count stopped early
    tensor_cores: dict[str, bool]  # by the name of each generated kernel


def observe(job: Job, path: Path | None = None) -> Observation:
    """``path`` is the file whose lines an error should name."""
    if torch.autograd._profiler_enabled():
        raise BadInput("another profiler is running, and PyTorch allows only one at a time")
    arguments, device = job.arguments(), job.device
    call = job.step(job.model, job.model, arguments)

    def step() -> object:
        torch.clear_autocast_cache()  # as leaving autocast does after each real step
        return call()

    on_device = torch.cuda.device(device) if job.on_card else contextlib.nullcontext()
    with job.lock.held(), on_device, random_state_kept(device), torch.no_grad():
        progress("Warming up")
        try:
            with blamed_on_user("the model", path):
                for _ in range(WARM_UP_CALLS):
                    step()
        except BadInput as error:
            if isinstance(error.__cause__, NoGradient):
                raise error.__cause__ from None
            raise
        # First, because launches stay slower once the profiler has attached itself to CUDA.
        progress("Timing")
        with blamed_on_user("the model", path):
            timings = timed(step, device)
            progress("Recording kernels")
            if job.on_card:
                recorded(step, 1, job.model, device)  # attaching lets the card's clocks fall
            steps = int(RECORDING_MS / warm_up(step, device))
            events = recorded(
                step, 1 + min(max(steps, FEWEST_STEPS), MOST_STEPS), job.model, device
            )
        progress("Counting bytes and FLOPs")
        ledger, results, uncounted = Ledger(job.settings, tensors_within(arguments)), [], None
        try:
            with as_written(job.model), ledger:
                results = tensors_within(step())
        except Exception as error:  # the times are still worth having
            uncounted = describe(error)
    found = typical(attributed(events, ledger.calls, job.on_card))
    if job.on_card and ledger.calls and not any(each.launches for each in found):
        raise KernelwrightError("PyTorch's profiler saw no kernel; CUPTI may be missing or in use")
    generated = generated_kernels(optimized_within(job.model))
    return Observation(
        timings,
        [with_generated_work(each, generated) for each in found],
        dict(ledger.flops),
        ledger.least_bytes(results),
        uncounted,
        {name: kernel.tensor_cores for name, kernel in generated.items()},
    )

"""PyTorch's own ways to run a model, which every plan is timed beside."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.measure.timer import Call
from kernelwright.optimizer.job import Arguments, Job, duplicate
from kernelwright.optimizer.plan import EAGER, MAX_AUTOTUNE, REDUCE_OVERHEAD
from kernelwright.optimizer.planner import mode_options
from kernelwright.optimizer.steps import at_precision
from kernelwright.runtime.tracing import compile_apart


def peer(job: Job, mode: str, arguments: Arguments) -> Call:
    """At the precision that was asked for, and for exactly these sizes."""
    compiled, replays = None, mode in (REDUCE_OVERHEAD, MAX_AUTOTUNE)
    if mode != EAGER:
        compiled = compile_apart(type(job.model).forward, options=mode_options(mode))
    # A result that the model keeps as its state would be void after the next replay.
    model = duplicate(job.model, share_tensors=True) if replays else job.model

    def run(*args: Any, **kwargs: Any) -> Any:
        if replays:
            torch.compiler.cudagraph_mark_step_begin()
        return compiled(model, args, kwargs) if compiled else model(*args, **kwargs)

    call = job.step(run, job.model, arguments)

    def narrowed() -> object:
        with at_precision(job.precision, job.device):
            return call()

    return narrowed if job.precision else call


@contextlib.contextmanager
def peer_settings(frozen: bool) -> Iterator[None]:
    """For a peer's first calls. Inductor can fold weights as well."""
    folding = torch._inductor.config.patch({"freezing": True} if frozen else {})
    with torch._dynamo.config.patch(recompile_limit=256), folding:
        yield

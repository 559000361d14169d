"""PyTorch's own ways to run a model, which every plan is timed beside."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from kernelwright.base.settings import allow_tf32_in_templates
from kernelwright.measure.timer import Call
from kernelwright.optimizer.copies import duplicate
from kernelwright.optimizer.graphs import compile_apart
from kernelwright.optimizer.job import Arguments, Job
from kernelwright.optimizer.plan import EAGER, REPLAYING_PEERS
from kernelwright.optimizer.planner import mode_options
from kernelwright.optimizer.steps import at_precision
from kernelwright.runtime.tracing import RECOMPILE_LIMIT


def peer(job: Job, mode: str, arguments: Arguments) -> Call:
    """At the precision that was asked for, and for exactly these sizes."""
    compiled, replays = None, mode in REPLAYING_PEERS
    if mode != EAGER:
        compiled = compile_apart(type(job.model).forward, options=mode_options(mode))
    # A result that the model keeps as its state would be void after the next replay. Verification
    # also swaps the model's weights, after which Dynamo's guards on it are several times slower.
    model = duplicate(job.model, share_tensors=True) if compiled else job.model

    def run(*args: Any, **kwargs: Any) -> Any:
        if replays:
            torch.compiler.cudagraph_mark_step_begin()
        return compiled(model, args, kwargs) if compiled else model(*args, **kwargs)

    call = job.step(run, job.model, arguments)

    def narrowed() -> object:
        with at_precision(job.precision, job.device):
            return call()

    return narrowed if job.precision else call


def unrecorded(call: Call) -> object:
    """A CUDA graph would keep the kernels that Inductor has not finished tuning."""
    with torch._inductor.config.patch({"triton.force_cudagraphs_warmup": True}):
        return call()


@contextlib.contextmanager
def peer_settings(frozen: bool) -> Iterator[None]:
    """For a peer's first calls. Inductor can fold weights as well."""
    folding = torch._inductor.config.patch({"freezing": True} if frozen else {})
    with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT), folding:
        yield


def _merged(old: Any, new: Any) -> Any:
    """The file holds tables within tables, and beside them plain values, as for padding."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _timings_merged() -> contextlib.AbstractContextManager[object]:
    """Inductor keeps all templates' timings in one file, which it reads before it waits for the
    device. Writing that back would undo the work that other processes have done since."""
    from torch._inductor.codecache import PersistentCache

    write = PersistentCache.update_local_cache

    def merge(cache: Any, timings: dict[str, Any]) -> None:
        write(cache, _merged(cache.get_local_cache(), timings))

    return mock.patch.object(PersistentCache, "update_local_cache", merge)


@contextlib.contextmanager
def inductors_toolchain() -> Iterator[None]:
    """Inductor has a ptxas and a cache folder of its own, which it sets in the environment.

    Within this, Triton here agrees with Inductor's workers, or it would compile all of their
    kernels again. Afterwards it agrees with the search's workers, for the same reason.
    """
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
    from triton.backends.nvidia.compiler import get_ptxas_version

    unset = {"TRITON_PTXAS_PATH", "TRITON_CACHE_DIR"} - os.environ.keys()
    _set_triton_ptxas_path.__wrapped__()
    get_ptxas_version.cache_clear()  # it is part of each kernel's key
    undo_tf32 = allow_tf32_in_templates()
    try:
        with _timings_merged():
            yield
    finally:
        undo_tf32()
        for name in unset:
            os.environ.pop(name, None)
        _set_triton_ptxas_path.cache_clear()
        get_ptxas_version.cache_clear()

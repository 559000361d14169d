"""The one way in which a CUDA graph is recorded.

This file needs only torch: exports of plans with CUDA graphs include it.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch


def _release_generator(failure: object, *_: object) -> None:
    """PyTorch refuses to draw random numbers until some capture has come to its end."""
    if failure:
        graph = torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local")
        with contextlib.suppress(RuntimeError), graph:  # the first error is the one to tell
            torch.zeros(1, device="cuda")


@contextlib.contextmanager
def captured_into(graph: torch.cuda.CUDAGraph, **options: Any) -> Iterator[None]:
    """The garbage collector rests, since destroying another graph would spoil this one."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        # If a capture is spoilt, PyTorch leaves the caller on the stream that recorded it.
        undo.callback(torch.cuda.set_stream, torch.cuda.current_stream())
        undo.push(_release_generator)
        with torch.cuda.graph(graph, **options):
            yield

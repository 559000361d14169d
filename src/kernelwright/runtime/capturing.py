"""The one way in which a CUDA graph is recorded.

This file needs only torch: exports of plans with CUDA graphs include it.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def captured_into(graph: torch.cuda.CUDAGraph, **options: Any) -> Iterator[None]:
    """The garbage collector rests, since destroying another graph would spoil this one."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        with torch.cuda.graph(graph, **options):
            yield

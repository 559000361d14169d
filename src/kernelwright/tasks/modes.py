"""The ways in which a whole model is run. Each applies alike to the reference and the candidate."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelwright.judge.values import unchanged
from kernelwright.runtime.capturing import captured_into
from kernelwright.tasks.replay import Harness

WARM_UPS = 3  # autotuning, lazy packing and library handles must come before the capture


def eager(model: Harness) -> Callable[..., Any]:
    return model


def compile(model: Harness) -> Callable[..., Any]:
    return functools.partial(model.run, torch.compile(model.module))


class _Graph:
    def __init__(self, model: Harness, given: tuple[torch.Tensor, ...]) -> None:
        self.example = given = tuple(tensor.clone() for tensor in given)
        self.inputs = [tensor.clone() for tensor in given]
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.random.fork_rng([torch.cuda.current_device()]):
            for _ in range(WARM_UPS):
                self._fill(given)
                versions = [tensor._version for tensor in self.inputs]
                model(*self.inputs)
        torch.cuda.current_stream().wait_stream(stream)
        # By value too, since a kernel's raw writes leave no other trace.
        self.written = [
            index
            for index, (ours, theirs) in enumerate(zip(self.inputs, given, strict=True))
            if ours._version != versions[index] or not unchanged(theirs, ours)
        ]
        self.graph = torch.cuda.CUDAGraph()
        with captured_into(self.graph, stream=stream):
            self.outputs = model(*self.inputs)
        for buffer, before in buffers:  # warming up is not a call
            buffer.copy_(before)

    def _fill(self, given: tuple[torch.Tensor, ...]) -> None:
        for ours, theirs in zip(self.inputs, given, strict=True):
            ours.copy_(theirs)

    def __call__(self, given: tuple[torch.Tensor, ...]) -> Any:
        self._fill(given)
        self.graph.replay()
        for index in self.written:
            given[index].copy_(self.inputs[index])
        # The next replay overwrites them, and the caller may hold several calls' outputs.
        return tree_map_only(torch.Tensor, torch.clone, self.outputs)


def cuda_graphs(model: Harness) -> Callable[..., Any]:
    graphs: dict[tuple[torch.Size, ...], _Graph] = {}

    @torch.no_grad()
    def capture_again(*_: object) -> None:
        """A candidate may repack its weights once they are loaded. That time is no call's."""
        for shapes in list(graphs):
            graphs[shapes] = _Graph(model, graphs.pop(shapes).example)

    model.register_load_state_dict_post_hook(capture_again)

    @torch.no_grad()
    def run(*given: torch.Tensor) -> Any:
        if (shapes := tuple(tensor.shape for tensor in given)) not in graphs:
            graphs[shapes] = _Graph(model, given)
        return graphs[shapes](given)

    return run

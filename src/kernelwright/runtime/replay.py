"""Runs a graph from a CUDA graph, and hands out copies, so that outputs stay valid.

This file needs only torch: exports of plans with CUDA graphs include it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch

MOST_RECORDINGS = 16  # that are kept
# Recording costs many calls. Past the first few, replays must have paid for it.
FREE_RECORDINGS, REPLAYS_PER_RECORDING = 24, 50


class Recording:
    """The work of one call, on inputs at fixed addresses."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], pool: Any) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool, torch.cuda.Stream(), "thread_local"):
            self.outputs = function(*inputs)

    def replay(self) -> None:
        self.graph.replay()


def fresh_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With the same strides. Those that share memory still do."""
    storages: dict[int, Any] = {}
    copies = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        place = storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        copies.append(tensor.new_empty(0).set_(*place))  # type: ignore[call-overload]
    return copies


class Replayer:
    """The inputs at ``moving`` are copied in on each call, so ``function`` may not update them.
    The others are weights, which are read where they are: new addresses get a new recording.

    Whenever a replay is not possible, ``function`` is simply called.
    """

    def __init__(self, function: Callable[..., Any], moving: Sequence[int]) -> None:
        self.function, self.moving = function, moving
        self.forget()

    def forget(self) -> None:
        self.recorded = self.replayed = 0
        self._buffers: dict[Any, dict[int, torch.Tensor]] = {}
        self._recordings: dict[Any, Recording] = {}
        self._returns_inputs = False
        # Libraries set themselves up per thread, which they cannot do while being recorded.
        self._warm: contextvars.ContextVar[frozenset[Any]] = contextvars.ContextVar("warm")
        self._turn = {"free": True}  # taken by one thread at a time; the others do not wait
        self._stream: Any = None  # of the last replay
        self._pool: Any = None

    def __call__(self, inputs: list[Any]) -> Any:
        if self._returns_inputs or torch.cuda.is_current_stream_capturing():
            return self.function(*inputs)
        if not self._turn.pop("free", False):
            return self.function(*inputs)
        with contextlib.ExitStack() as undo:
            undo.callback(self._turn.update, free=True)
            device = next(value.device for value in inputs if isinstance(value, torch.Tensor))
            undo.enter_context(torch.cuda.device(device))
            stream = torch.cuda.current_stream()
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)  # the buffers may still be in use there
            self._stream = stream
            return self._run(inputs)

    def _run(self, inputs: list[Any]) -> Any:
        moving = [inputs[at] for at in self.moving]
        layouts = [(v.shape, v.stride()) if isinstance(v, torch.Tensor) else v for v in moving]
        form = torch.is_inference_mode_enabled(), *layouts
        if form not in self._buffers:
            tensors = {at: inputs[at] for at in self.moving if torch.is_tensor(inputs[at])}
            overlaps = any(0 in t.stride() and not t.is_contiguous() for t in tensors.values())
            if overlaps or len(self._buffers) >= MOST_RECORDINGS:
                return self.function(*inputs)
            self._buffers[form] = {
                at: t.new_empty_strided(t.shape, t.stride()) for at, t in tensors.items()
            }
        fixed = list(inputs)
        for at, buffer in self._buffers[form].items():
            fixed[at] = buffer.copy_(inputs[at])
        key = form, *[value.data_ptr() for value in fixed if isinstance(value, torch.Tensor)]
        if key not in self._recordings:
            if form not in self._warm.get(frozenset()):
                return self._warm_up(form, inputs, fixed)
            if self.recorded >= FREE_RECORDINGS + self.replayed // REPLAYS_PER_RECORDING:
                return self.function(*inputs)
            self._record(key, fixed)
        recording = self._recordings[key]
        recording.replay()
        self.replayed += 1
        return fresh_copies(recording.outputs)

    def _warm_up(self, form: Any, inputs: list[Any], fixed: list[Any]) -> Any:
        """On the very buffers that will be recorded, so that nothing is left to compile."""
        outputs = list(self.function(*fixed))
        self._warm.set(self._warm.get(frozenset()) | {form})
        given = {
            v.untyped_storage().data_ptr(): at for at, v in enumerate(fixed) if torch.is_tensor(v)
        }
        for index, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                self._returns_inputs = True  # a number, which a replay could not work out again
            elif (at := given.get(output.untyped_storage().data_ptr())) is not None:
                self._returns_inputs = True  # the caller must get a view of its own tensor
                shift = inputs[at].storage_offset() - fixed[at].storage_offset()
                place = output.shape, output.stride(), output.storage_offset() + shift
                outputs[index] = inputs[at].as_strided(*place)
        return outputs

    def _record(self, key: Any, fixed: list[Any]) -> None:
        # They can share their memory, since each replay's outputs are copied at once.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._recordings[key] = Recording(self.function, fixed, self._pool)
        self.recorded += 1
        if len(self._recordings) > MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]

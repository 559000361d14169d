"""Runs a graph from a CUDA graph, and hands out copies, so that outputs stay valid.

This file needs only torch and its neighbours: exports of plans with CUDA graphs include it.
"""

import _thread
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo.convert_frame

from kernelwright.runtime.capturing import captured_into
from kernelwright.runtime.watch import picker

MOST_FORMS = 16  # of the inputs, each with buffers of its own
# Repeated blocks need a recording each. One costs many calls, so replays must pay for any more.
MOST_RECORDINGS, REPLAYS_PER_RECORDING = 128, 50
FEW_OUTPUTS = 3  # more are copied in one launch


class Recording:
    """The work of one call, on inputs at fixed addresses."""

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Any], pool: Any, stream: Any
    ) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with captured_into(self.graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            self.outputs = function(*inputs)

    def replay(self) -> None:
        self.graph.replay()


def cudnn_precisions() -> tuple[str, str]:
    """A recording keeps the kernels that these chose. Dynamo guards only the flag for matmul."""
    precision_of = torch._C._get_fp32_precision_getter
    return precision_of("cuda", "conv"), precision_of("cuda", "rnn")


def _fill(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copies the second of each pair into the first, in few launches."""
    if len(pairs) <= FEW_OUTPUTS:
        for copy, each in pairs:
            copy.copy_(each)
        return
    kinds: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for copy, each in pairs:  # one launch takes only tensors that are alike
        kinds.setdefault((each.dtype, copy.stride() == each.stride()), []).append((copy, each))
    for alike in kinds.values():
        torch._foreach_copy_([copy for copy, _ in alike], [each for _, each in alike])


def fresh_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With the same strides. Those that share memory still do."""
    memories = [tensor.untyped_storage() for tensor in tensors]
    are_apart = len({storage.data_ptr() for storage in memories}) == len(tensors)
    if are_apart:  # then there are ways that cost the host far less
        copies = [torch.empty_like(tensor) for tensor in tensors]
        pairs = list(zip(copies, tensors, strict=True))
        if all(new.stride() == old.stride() for new, old in pairs):
            _fill(pairs)
            return copies
    storages: dict[int, Any] = {}
    copies = []
    for tensor, storage in zip(tensors, memories, strict=True):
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
        self._weights: Any = None  # picks them from the inputs
        self.forget()

    def forget(self) -> None:
        self.recorded = self.replayed = 0
        self._buffers: dict[Any, dict[int, torch.Tensor]] = {}
        self._recordings: dict[Any, Recording] = {}
        self._returns_inputs = False
        # Libraries set themselves up per thread, which they cannot do while being recorded.
        self._warm: set[tuple[int, Any]] = set()
        self._turn = {"free": True}  # taken by one thread at a time; the others do not wait
        self._stream: Any = None  # of the last replay
        self._pool: Any = None  # with the stream that records into it
        self.while_recording: Callable[[], Any] = contextlib.nullcontext

    def __call__(self, inputs: list[Any]) -> Any:
        if self._returns_inputs or torch.cuda.is_current_stream_capturing():
            return self.function(*inputs)
        if not self._turn.pop("free", False):
            return self.function(*inputs)
        device = next(value.device for value in inputs if isinstance(value, torch.Tensor))
        with contextlib.ExitStack() as undo, torch.cuda.device(device.index):
            undo.callback(self._turn.update, free=True)
            stream = torch.cuda.current_stream(device.index)
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)  # the buffers may still be in use there
            self._stream = stream
            return self._run(inputs)

    def _run(self, inputs: list[Any]) -> Any:
        moving = [inputs[at] for at in self.moving]
        layouts = [(v.shape, v.stride()) if isinstance(v, torch.Tensor) else v for v in moving]
        form = torch.is_inference_mode_enabled(), cudnn_precisions(), *layouts
        if form not in self._buffers:
            tensors = {at: inputs[at] for at in self.moving if torch.is_tensor(inputs[at])}
            overlaps = any(0 in t.stride() and not t.is_contiguous() for t in tensors.values())
            if overlaps or len(self._buffers) >= MOST_FORMS:
                return self.function(*inputs)
            self._buffers[form] = {
                at: t.new_empty_strided(t.shape, t.stride()) for at, t in tensors.items()
            }
        fixed = list(inputs)
        for at, buffer in self._buffers[form].items():
            fixed[at] = buffer.copy_(inputs[at])
        self._weights = self._weights or picker(sorted({*range(len(inputs))} - {*self.moving}))
        key = form, *map(torch.Tensor.data_ptr, self._weights(inputs))
        if not (recording := self._recordings.get(key)):
            if (_thread.get_ident(), form) not in self._warm:
                return self._warm_up(form, inputs, fixed)
            is_paid = self.recorded < MOST_RECORDINGS + self.replayed // REPLAYS_PER_RECORDING
            if not (is_paid and self._record(key, fixed)):
                return self.function(*inputs)
            recording = self._recordings[key]
        recording.replay()
        self.replayed += 1
        return fresh_copies(recording.outputs)

    def _warm_up(self, form: Any, inputs: list[Any], fixed: list[Any]) -> Any:
        """On the very buffers that will be recorded, so that nothing is left to compile."""
        outputs = list(self.function(*fixed))
        self._warm.add((_thread.get_ident(), form))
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

    def _record(self, key: Any, fixed: list[Any]) -> bool:
        # A process can record one graph at a time, and none while Inductor times kernels.
        lock = torch._dynamo.convert_frame.compile_lock
        if not lock.acquire(blocking=False):
            return False

        def recorded(*inputs: Any) -> Any:
            with self.while_recording():
                return self.function(*inputs)

        with contextlib.ExitStack() as undo:
            undo.callback(lock.release)
            # Recordings can share their memory, since each replay's outputs are copied at once.
            self._pool = self._pool or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
            self._recordings[key] = Recording(recorded, fixed, *self._pool)
        self.recorded += 1
        if len(self._recordings) > MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return True

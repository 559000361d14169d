"""Runs a forward and a backward pass from two CUDA graphs that share their memory.

What the caller gets is copied out. What the forward pass saves is *lent* to autograd where it
lies, and there is no further replay until autograd has let go of it.
This file needs only torch and its neighbours: exports of such plans include it.
"""

import _thread
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo.convert_frame
import torch.multiprocessing.reductions

from kernelwright.runtime.aside import lowered_with_errands
from kernelwright.runtime.replay import Recording, cudnn_precisions, fresh_copies

Stage = Callable[[list[Any]], Any]  # it empties the list, so that each input can be freed early
MOST_STEP_RECORDINGS, STEPS_PER_RECORDING = 16, 50  # replays must pay for any more


class Whereabouts:
    """Of a tensor in a graph's memory. Keeping the tensor would keep the backward pass from
    using that memory again."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage = storage.data_ptr(), tensor.device, storage.nbytes()
        self.dtype, self.place = tensor.dtype, _place(tensor)

    def tensor(self, keeper: object) -> torch.Tensor:
        """It does not own its memory, so it holds on to the ``keeper`` of that."""
        storage = torch._C._construct_storage_from_data_pointer(*self.storage)
        storage._keeper = keeper  # type: ignore[attr-defined]
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.place)


class RecordedStep:
    """The two graphs, for one set of weights."""

    def __init__(self, key: Any, buffers: dict[int, torch.Tensor]) -> None:
        self.key, self.buffers = key, buffers  # for the inputs that are no weights
        self.memory = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.forward: Any = None
        self.backward: Any = None
        # For each output: where it lies, or which weight it is and any view of that.
        self.outputs: list[Any] = []
        self.saved: list[int] = []  # the addresses that the backward graph reads
        self.upstream: list[torch.Tensor] = []
        self.lent: list[Any] = []
        self.ticket: int | None = None  # among the outputs: the first that is lent
        self._tensors: list[Any] = []

    @property
    def is_lent(self) -> bool:
        return not all(storage.expired() for storage in self.lent)

    def lend(self, tensors: Sequence[torch.Tensor]) -> None:
        weak = torch.multiprocessing.reductions.StorageWeakRef
        self.lent = [weak(each.untyped_storage()) for each in tensors]

    def replayed_outputs(self, inputs: list[Any]) -> list[Any]:
        """Making hundreds of tensors would take the host as long as a small model's step. Autograd
        lets go of all at once, so only the ticket is new each time, and tells when it has."""
        graphs = self.forward, self.backward
        self._tensors = self._tensors or [
            at.tensor(graphs) if isinstance(at, Whereabouts) else None for at in self.outputs
        ]
        pairs = zip(self._tensors, self.outputs, strict=True)
        outputs = [_of_weight(inputs, *at) if kept is None else kept for kept, at in pairs]
        if self.ticket is not None:
            outputs[self.ticket] = self.outputs[self.ticket].tensor(graphs)
            self.lend([outputs[self.ticket]])
        return outputs


class StepReplayer:
    """``wanted`` tells at each call whether to replay. If not, the stage is simply called."""

    lowered = staticmethod(lowered_with_errands)

    def __init__(self, wanted: Callable[[], bool]) -> None:
        self.wanted = wanted
        self._turn = {"free": True}  # taken by one thread at a time; the others do not wait
        self._returned = 0  # of the forward stage's outputs; the rest are saved
        self.forget()

    def forget(self) -> None:
        self.recorded = self.replayed = 0
        self._step: RecordedStep | None = None
        # Libraries set themselves up per thread, which they cannot do while being recorded.
        self._warm: set[tuple[int, bool]] = set()
        self._stream: Any = None  # of the last use of the graphs' memory
        self.while_recording: Callable[[], Any] = contextlib.nullcontext

    def wrapped(self, stage: Stage, is_backward: bool, weights: Collection[int]) -> Stage:
        """While AOTAutograd compiles the stage."""
        if not is_backward:
            traced: Any = torch._guards.TracingContext.get().fw_metadata
            self._returned = traced.num_forward
            # AOTAutograd would look for such an output in the caller's tensor, by our offsets.
            if any(each.output_type.name.endswith("_input") for each in traced.output_info):
                self.wanted = lambda: False

        def run(inputs: list[Any]) -> Any:
            if not self.wanted() or torch.cuda.is_current_stream_capturing():
                return stage(inputs)
            results = None
            with (
                self._our_turn(inputs[0].device) as is_ours,
                self._ticket_held(inputs, is_backward),
            ):
                if is_ours and (_thread.get_ident(), is_backward) in self._warm:
                    given = stage, inputs
                    results = self._back(*given) if is_backward else self._forth(*given, weights)
                self._warm.add((_thread.get_ident(), is_backward))
                return stage(inputs) if results is None else results

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _ticket_held(self, inputs: list[Any], is_backward: bool) -> Any:
        """A stage that is called drops each input early, while it still reads the others."""
        step = self._step
        if not (is_backward and step and step.backward and step.ticket is not None):
            return contextlib.nullcontext()
        return contextlib.nullcontext(inputs[step.ticket - self._returned])

    @contextlib.contextmanager
    def _our_turn(self, device: torch.device) -> Iterator[bool]:
        if not self._turn.pop("free", False):
            yield False
            return
        with contextlib.ExitStack() as undo:
            undo.callback(self._turn.update, free=True)
            undo.enter_context(torch.cuda.device(device))
            stream = torch.cuda.current_stream()
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            yield True

    def _recording(self, stage: Stage, inputs: list[Any], step: RecordedStep) -> Any:
        """None while another thread compiles or records."""
        lock = torch._dynamo.convert_frame.compile_lock
        if not lock.acquire(blocking=False):
            return None

        def recorded() -> Any:
            with self.while_recording():
                return stage(inputs)

        with contextlib.ExitStack() as undo:
            undo.callback(lock.release)
            return Recording(recorded, (), *step.memory)

    def _forth(self, stage: Stage, inputs: list[Any], weights: Collection[int]) -> Any:
        places = [(inputs[at].data_ptr(), inputs[at].storage_offset()) for at in weights]
        step, key = self._step, (places, cudnn_precisions())
        # A hook could keep a saved tensor past the backward pass, which overwrites them.
        if (step and step.is_lent) or torch._C._autograd._top_saved_tensors_default_hooks(True):
            return None
        # Only tensors that own their memory keep a new backward graph from taking it.
        if not (step and step.backward and step.key == key):
            return self._record_forth(stage, inputs, weights, key)
        for at, buffer in step.buffers.items():
            buffer.copy_(inputs[at])
        step.forward.replay()
        return self._handed_out(step.replayed_outputs(inputs))

    def _record_forth(
        self, stage: Stage, inputs: list[Any], weights: Collection[int], key: Any
    ) -> Any:
        moving = {at: each for at, each in enumerate(inputs) if at not in weights}
        is_paid = self.recorded < MOST_STEP_RECORDINGS + self.replayed // STEPS_PER_RECORDING
        if not (is_paid and any(is_backward for _, is_backward in self._warm)):
            return None
        if any(0 in t.stride() and not t.is_contiguous() for t in moving.values()):
            return None
        self._step = None  # its memory goes first
        step = RecordedStep(key, {at: _copy(each) for at, each in moving.items()})
        fixed = [step.buffers.get(at, each) for at, each in enumerate(inputs)]
        if not (recording := self._recording(stage, fixed, step)):
            return None
        self.recorded += 1
        self._step, step.forward, outputs = step, recording, list(recording.outputs)
        recording.outputs = None
        owners = {inputs[at].untyped_storage().data_ptr(): at for at in weights}
        borrowed = {each.untyped_storage().data_ptr() for each in step.buffers.values()}
        for index, output in enumerate(outputs):
            address = output.untyped_storage().data_ptr()
            if (at := owners.get(address)) is not None:
                step.outputs.append((at, _place(output) != _place(inputs[at]) and _place(output)))
            else:
                step.outputs.append(Whereabouts(output))
            if address in borrowed:  # our own reference would look like autograd's
                outputs[index] = step.outputs[-1].tensor(step)
        step.saved = [output.data_ptr() for output in outputs[self._returned :]]
        saved = range(self._returned, len(outputs))
        lent = [index for index in saved if isinstance(step.outputs[index], Whereabouts)]
        step.ticket = min(lent, default=None)
        step.lend([outputs[index] for index in lent])
        recording.replay()
        return self._handed_out(outputs)

    def _handed_out(self, outputs: list[Any]) -> list[Any]:
        self.replayed += 1
        return [*fresh_copies(outputs[: self._returned]), *outputs[self._returned :]]

    def _back(self, stage: Stage, inputs: list[Any]) -> Any:
        step = self._step
        if not (step and step.is_lent) or torch._C._autograd._get_current_graph_task_keep_graph():
            return None
        count = len(step.saved)
        if [each.data_ptr() for each in inputs[:count]] != step.saved:
            return None
        if not step.backward:
            step.upstream = [_copy(each) for each in inputs[count:]]
            inputs[count:] = step.upstream
            if not (recording := self._recording(stage, inputs, step)):
                return None
            step.backward = recording
        else:
            for buffer, gradient in zip(step.upstream, inputs[count:], strict=True):
                buffer.copy_(gradient)
        step.backward.replay()
        return _copies_apart(step.backward.outputs)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _place(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _of_weight(inputs: list[Any], at: int, place: Any) -> Any:
    """Autograd can then tell if the weight changes before the backward pass."""
    return inputs[at].as_strided(place[1], place[2], place[0]) if place else inputs[at]


def _copies_apart(gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Each in memory of its own, which autograd can then hand to its weight without a copy."""
    kinds: dict[torch.dtype, dict[int, torch.Tensor]] = {}
    for at, gradient in enumerate(gradients):
        if gradient is not None:
            kinds.setdefault(gradient.dtype, {})[at] = gradient
    copies: dict[int, torch.Tensor] = {}
    for alike in kinds.values():  # one call allocates and fills them all
        copies.update(zip(alike, torch._foreach_mul([*alike.values()], 1), strict=True))
    return [copies.get(at) for at in range(len(gradients))]

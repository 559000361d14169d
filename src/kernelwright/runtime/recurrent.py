"""Lets our tracing see ``nn.LSTM``, ``nn.GRU`` and ``nn.RNN`` as one node.

Dynamo breaks the graph at these modules, or else unrolls them step by step, which takes minutes.
This file needs only torch: every export includes it.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo.convert_frame

_RECURRENT_MODULES = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
_RECURRENT_LOCK = torch._dynamo.convert_frame.compile_lock  # so no trace sees a change midway
_recurrent_tracers: list[None] = []  # an entry for each block under way, in any thread


def _run_recurrent(
    cell: str,
    x: torch.Tensor,
    state: list[torch.Tensor],
    weights: list[torch.Tensor],
    biased: bool,
    layers: int,
    bidirectional: bool,
) -> list[torch.Tensor]:
    initial = state if cell == "lstm" else state[0]
    settings = (biased, layers, 0.0, False, bidirectional, False)
    return [result.contiguous() for result in getattr(torch, cell)(x, initial, weights, *settings)]


def _recurrent_shapes(
    cell: str,
    x: torch.Tensor,
    state: list[torch.Tensor],
    weights: list[torch.Tensor],
    biased: bool,
    layers: int,
    bidirectional: bool,
) -> list[torch.Tensor]:
    width = state[0].shape[2] * (2 if bidirectional else 1)
    return [x.new_empty((*x.shape[:2], width)), *(x.new_empty(each.shape) for each in state)]


def _opaque_forward(self: Any, input: Any, hx: Any = None) -> Any:
    """What Dynamo reads in place of the module's ``forward``. It may use no global but torch."""
    # By name, since the module's own list goes stale when its parameters are swapped.
    weights = [getattr(self, name) for name in self._flat_weights_names]
    state = [] if hx is None else list(hx) if self.mode == "LSTM" else [hx]
    if (
        not isinstance(input, torch.Tensor)
        or input.dim() not in (2, 3)
        or input.numel() == 0
        or any(each.dim() != input.dim() for each in state)
        or any(each.dtype != input.dtype for each in [*state, *weights])
        or self.proj_size
        or (self.training and self.dropout)
        or torch.is_autocast_enabled(input.device.type)
        or (torch.is_grad_enabled() and any(t.requires_grad for t in [input, *state, *weights]))
    ):
        torch._dynamo.graph_break()  # the caller's graph ends, and the module runs as it is

    is_batched, count = input.dim() == 3, self.num_layers * (2 if self.bidirectional else 1)
    if is_batched:
        x = input.transpose(0, 1) if self.batch_first else input
    else:
        x, state = input.unsqueeze(1), [each.unsqueeze(1) for each in state]
    shape, parts = (count, x.shape[1], self.hidden_size), 2 if self.mode == "LSTM" else 1
    if hx is None:
        state = [x.new_zeros(shape) for _ in range(parts)]
    if x.shape[2] != self.input_size or [each.shape for each in state] != [shape] * parts:
        torch._dynamo.graph_break()  # and raises its own error
    output, *final = torch.ops.kernelwright.recurrent(
        self.mode.lower(), x, state, weights, self.bias, self.num_layers, self.bidirectional
    )
    if not is_batched:
        output, final = output.squeeze(1), [each.squeeze(1) for each in final]
    elif self.batch_first:
        output = output.transpose(0, 1)
    return output, (tuple(final) if self.mode == "LSTM" else final[0])


@contextlib.contextmanager
def opaque_recurrences() -> Iterator[None]:
    """Graphs traced within hold ``kernelwright::recurrent``, and stay valid afterwards.

    Modules that run eagerly, here or in another thread, are not affected.
    """
    with _RECURRENT_LOCK:
        if not _recurrent_tracers:
            # Dynamo must be able to import a function's globals, and an export's may have no name.
            namespace = vars(torch.nn.modules.rnn)
            stand_in = types.FunctionType(_opaque_forward.__code__, namespace, None, (None,))
            for kind in _RECURRENT_MODULES:
                vars(kind.forward)["_torchdynamo_inline"] = stand_in
        _recurrent_tracers.append(None)
    with contextlib.ExitStack() as undo:
        undo.callback(_leave_recurrences)
        # A nested break would resume within the stand-in, after it has declined the call.
        undo.enter_context(torch._dynamo.config.patch(allow_rnn=True, nested_graph_breaks=False))
        yield


def _leave_recurrences() -> None:
    with _RECURRENT_LOCK:
        _recurrent_tracers.pop()
        if not _recurrent_tracers:
            for kind in _RECURRENT_MODULES:
                vars(kind.forward).pop("_torchdynamo_inline", None)


if not hasattr(torch.ops.kernelwright, "recurrent"):  # each export brings a copy of this file
    torch.library.define(
        "kernelwright::recurrent",
        "(str cell, Tensor x, Tensor[] state, Tensor[] weights, bool biased, int layers,"
        " bool bidirectional) -> Tensor[]",
    )
    torch.library.impl("kernelwright::recurrent", "default", _run_recurrent)
    torch.library.register_fake("kernelwright::recurrent", _recurrent_shapes)
    # A plan with a narrower precision runs its graph under autocast, after it was traced without.
    for _device_type in ("cpu", "cuda"):
        torch.library.register_autocast("kernelwright::recurrent", _device_type, torch.float32)

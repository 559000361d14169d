"""The error that cuDNN's TF32 flag allows a recurrent layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kernelwright.base.settings import Settings
from kernelwright.judge.reference import round_to_tf32

_LAYERS = [
    getattr(owner, name)
    for owner in (torch, torch.ops.aten)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
]


def _rounded_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return round_to_tf32(tensor) if tensor.dtype == torch.float32 and tensor.dim() > 1 else tensor


class WithRoundedRecurrences(TorchFunctionMode):
    """Rounds a layer's input and weights. The states between its steps are out of reach.

    cuDNN may run plain float32 although TF32 is allowed, so its error alone is no guide.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.is_allowed = settings.conv_tf32

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if self.is_allowed and getattr(func, "overloadpacket", func) in _LAYERS:
            # The initial state comes before the weights, and a cell state is no factor.
            lists = [index for index, arg in enumerate(args) if isinstance(arg, (list, tuple))]
            factors = (0, *lists[-1:])
            args = [
                tree_map_only(torch.Tensor, _rounded_matrix, arg) if index in factors else arg
                for index, arg in enumerate(args)
            ]
        return func(*args, **(kwargs or {}))

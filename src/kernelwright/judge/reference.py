"""Runs PyTorch twice to judge a result: in float64, and with all the error that settings allow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from kernelwright.base.settings import Settings

aten = torch.ops.aten
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
# Positions of the two factors among each operation's arguments.
_PRODUCTS = {aten.mm: (0, 1), aten.bmm: (0, 1), aten.addmm: (1, 2), aten.baddbmm: (1, 2)}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout)
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)
_RMS_NORMS = (F.rms_norm, torch.rms_norm, aten.rms_norm)
_NAN_TO_NUMS = [
    getattr(owner, name)
    for owner in (torch, torch.Tensor, aten)
    for name in ("nan_to_num", "nan_to_num_")
]


def round_to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    rounded = (tensor.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)
    return rounded.masked_fill_(tensor.isnan(), torch.nan)


def truncate_to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.view(torch.int32) & -0x2000).view(torch.float32)


class WithAllowedError(TorchDispatchMode):
    """Rounds factors to TF32 wherever the settings allow it.

    A library may run plain float32 although TF32 is allowed, so its error alone is no guide.
    """

    def __init__(self, settings: Settings, truncates: bool = False) -> None:
        super().__init__()
        self.to_tf32 = truncate_to_tf32 if truncates else round_to_tf32
        self.has_rounded = False
        self.factors: dict[Any, tuple[int, ...]] = dict(_PRODUCTS) if settings.matmul_tf32 else {}
        if settings.conv_tf32:
            self.factors |= {aten.convolution: (0, 1), aten.convolution_backward: (0, 1, 2)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        positions = self.factors.get(func.overloadpacket, ())
        self.has_rounded |= bool(positions)
        given = [
            self.to_tf32(arg) if index in positions and arg.dtype == torch.float32 else arg
            for index, arg in enumerate(args)
        ]
        return func(*given, **(kwargs or {}))


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _NARROW:
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


@contextmanager
def attributes_widened(model: torch.nn.Module) -> Iterator[None]:
    """For tensors that are neither parameters nor buffers, which a forward may write or replace.

    Float64 must be able to write to them, and may not leave its own values behind.
    """
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    for live, saved in before:
        live.update({n: widened(v) for n, v in saved.items() if isinstance(v, torch.Tensor)})
    try:
        yield
    finally:
        for live, saved in before:
            for name in [n for n, v in live.items() if isinstance(v, torch.Tensor)]:
                del live[name]
            live.update({n: v for n, v in saved.items() if n not in live or torch.is_tensor(v)})


def _with_defaults_of(
    dtype: torch.dtype, func: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Spells out defaults that follow the type, since float64's would count as allowed error."""
    operator = getattr(func, "overloadpacket", func)
    if operator in _RMS_NORMS:
        first, defaults = 3, {"eps": torch.finfo(torch.promote_types(dtype, torch.float32)).eps}
    elif operator in _NAN_TO_NUMS:
        limits = torch.finfo(dtype)
        first, defaults = 1, {"nan": 0.0, "posinf": limits.max, "neginf": limits.min}
    else:
        return args, keywords
    given = dict(zip(defaults, args[first:], strict=False)) | keywords
    missing = {name: value for name, value in defaults.items() if given.get(name) is None}
    return args[:first], given | missing


class InFloat64(TorchFunctionMode):
    """Keeps a model in float64 although it casts, or makes tensors of its own.

    Random numbers are drawn in ``dtype``, because a generator's stream depends on the type.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def _narrowed(self, value: Any) -> Any:
        is_wide = isinstance(value, torch.Tensor) and value.dtype == torch.float64
        return value.to(self.dtype) if is_wide else value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = dict(kwargs or {})
        if func in _DROPOUTS and args:
            ones = torch.ones_like(args[0], dtype=self.dtype)
            return args[0] * func(ones, *args[1:], **keywords)
        if func is F.scaled_dot_product_attention and keywords.get("dropout_p", [*args[4:], 0][0]):
            # Only the model's own type gets the fused kernel, and so that kernel's mask.
            given, named = tree_map(self._narrowed, (args, keywords))
            return widened(func(*given, **named))
        if func in _DRAWS:
            like = args and isinstance(args[0], torch.Tensor)
            if keywords.get("dtype") == torch.float64 or (like and keywords.get("dtype") is None):
                keywords["dtype"] = self.dtype
            return widened(func(*args, **keywords))
        args, keywords = _with_defaults_of(self.dtype, func, args, keywords)
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            return args[0].double()
        if func is torch.Tensor.view:  # a dtype here reinterprets bits
            return func(*args, **keywords)
        result = func(*tree_map(widened, args), **tree_map(widened, keywords))
        return widened(result)

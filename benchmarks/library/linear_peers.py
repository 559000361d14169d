"""PyTorch's own low-precision products. Each maker gives a function, and its weight's operands.

A function takes those operands and then the input, which it quantizes if it has to.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelwright.optimizer.graphs import compile_apart

Peer = tuple[Callable[..., Tensor], tuple[Tensor, ...]]
GROUP, INNER_TILES = 128, 8


def _by_rows(values: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    scales = values.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / largest
    return values.float() / scales, scales


def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    compiled = compile_apart(function)
    return lambda *given: compiled(function, given, {})


def int_mm(dense: Tensor) -> Peer:
    def layer(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
        rows, of_rows = _by_rows(x, 127)
        return (torch._int_mm(rows.round().to(torch.int8), codes.T) * of_rows * scales.T).to(
            x.dtype
        )

    values, scales = _by_rows(dense, 127)
    return _compiled(layer), (values.round().to(torch.int8), scales)


def fp8(dense: Tensor) -> Peer:
    def layer(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
        rows, of_rows = _by_rows(x, 448)
        factors = rows.to(codes.dtype), codes.T, of_rows, scales.T
        return torch._scaled_mm(*factors, out_dtype=x.dtype, use_fast_accum=True)

    values, scales = _by_rows(dense, 448)
    return _compiled(layer), (values.to(torch.float8_e4m3fn), scales)


def int4pack(dense: Tensor) -> Peer:
    def layer(codes: Tensor, scales_and_zeros: Tensor, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, codes, GROUP, scales_and_zeros)

    values, scales = _by_rows(dense.reshape(-1, GROUP), 7)
    nibbles = (values.round() + 8).to(torch.uint8).view(dense.shape)
    codes = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], INNER_TILES)
    by_group = scales.view(len(dense), -1).T.to(dense.dtype)
    return layer, (codes, torch.stack([by_group, torch.zeros_like(by_group)], -1).contiguous())


PEERS = {"compiled _int_mm": int_mm, "compiled FP8": fp8, "_weight_int4pack_mm": int4pack}

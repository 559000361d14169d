"""The three forms of a tensor-parallel linear layer as jobs."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.ops.settings import as_autocast_would
from kernelwright.overlap import gemm
from kernelwright.overlap.job import Job, Stages, checked
from kernelwright.overlap.ranks import Ranks
from kernelwright.overlap.setting import (
    Setting,
    chunk_counts,
    gemm_settings,
    spans,
    stream_settings,
)

DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64


@dataclass(eq=False)
class Linear(Job):
    ranks: Ranks
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        x = self.x = as_autocast_would(checked("x", self.x))
        weight = self.weight = as_autocast_would(checked("weight", self.weight))
        if self.bias is not None:
            self.bias = as_autocast_would(checked("bias", self.bias))
        if x.dtype not in DTYPES:
            raise BadInput(f"x must be bfloat16, float16, float32 or float64, not {x.dtype}")
        for name, other in (("weight", weight), ("bias", self.bias)):
            if other is not None and (other.dtype, other.device) != (x.dtype, x.device):
                raise BadInput(
                    f"{name} is {other.dtype} on {other.device}, but x is {x.dtype} on {x.device}"
                )
        if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
            raise BadInput(
                "x must be [rows, ..., inputs] and weight [outputs, inputs], "
                f"not {list(x.shape)} and {list(weight.shape)}"
            )
        if self.bias is not None and self.bias.shape != weight.shape[:1]:
            raise BadInput(f"bias must be [{len(weight)}], not {list(self.bias.shape)}")
        self.outputs, self.inputs = weight.shape

    @property
    def rows(self) -> int:
        """Those that are split into chunks."""
        return math.prod(self.x.shape[:-1])

    def _product(self, setting: Setting) -> gemm.Product:
        # Where the ranks' results are summed, only one may hold the bias.
        has_bias = self.communicate_first or self.ranks.rank == 0
        return gemm.product_with(self.weight, self.bias if has_bias else None, setting)

    def candidates(self) -> list[Setting]:
        settings = [Setting(gemm="128x256")]  # where ours cannot run, its trial says why
        can_shape = gemm.refusal(self.weight) is None
        for chunks in chunk_counts(self.rows):
            settings += stream_settings(chunks) + gemm_settings(chunks) * can_shape
        return settings

    def common(self) -> str:
        width = self.inputs if self.communicate_first else self.outputs
        return f"{type(self).__name__} of {[*self.x.shape[:-1], width]} in {self.x.dtype}"

    def identity(self) -> list[Any] | None:
        precision = torch.backends.cuda.matmul.fp32_precision
        return [self.weight.shape, self.weight.stride(), self.bias is None, precision]

    def specimen(self, seed: int) -> Self:
        """Random, since zeros would run faster than real data, and hide a wrong row."""
        generator = torch.Generator(self.x.device).manual_seed(
            seed * self.ranks.size + self.ranks.rank
        )

        def drawn(like: Tensor, deviation: float = 1.0) -> Tensor:
            return torch.empty_like(like).normal_(0, deviation, generator=generator)

        weight = drawn(self.weight, max(self.inputs, 1) ** -0.5)
        bias = None if self.bias is None else drawn(self.bias)
        return replace(self, x=drawn(self.x), weight=weight, bias=bias)

    def in_float64(self) -> Self:
        bias = None if self.bias is None else self.bias.double()
        return replace(self, x=self.x.double(), weight=self.weight.double(), bias=bias)


class LinearAllReduce(Linear):
    communicate_first = False

    def stages(self, setting: Setting) -> Stages:
        multiply, x = self._product(setting), self.x.reshape(1, self.rows, self.inputs)
        out = x.new_empty(1, self.rows, self.outputs)

        def summed(span: slice, partial: Tensor) -> Tensor:
            self.ranks.all_reduce(partial[0])
            return partial

        return Stages(
            spans(self.rows, setting.chunks),
            lambda span: multiply(x[:, span], out[:, span]),
            summed,
            lambda _: out.view(*self.x.shape[:-1], self.outputs),
        )


class LinearReduceScatter(Linear):
    """A chunk takes the same span from each rank's share, so its sums land where they belong."""

    communicate_first = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.x) % self.ranks.size:
            raise BadInput(f"{self.ranks.size} ranks cannot share {len(self.x)} rows equally")

    @property
    def rows(self) -> int:
        return super().rows // self.ranks.size

    def stages(self, setting: Setting) -> Stages:
        multiply, size = self._product(setting), self.ranks.size
        x = self.x.reshape(size, self.rows, self.inputs)
        out = x.new_empty(self.rows, self.outputs)

        def partial(span: slice) -> Tensor:
            return multiply(x[:, span], x.new_empty(size, span.stop - span.start, self.outputs))

        def scattered(span: slice, partial: Tensor) -> Tensor:
            self.ranks.reduce_scatter(out[span], partial.flatten(0, 1))
            return out

        shape = len(self.x) // size, *self.x.shape[1:-1], self.outputs
        return Stages(
            spans(self.rows, setting.chunks), partial, scattered, lambda _: out.view(shape)
        )


class AllGatherLinear(Linear):
    """A chunk gathers the same span from each rank, and the product writes each to its place."""

    communicate_first = True

    def stages(self, setting: Setting) -> Stages:
        multiply, size = self._product(setting), self.ranks.size
        x = self.x.reshape(self.rows, self.inputs).contiguous()
        # Not by the chunk, which would leave memory with the other stream.
        arrivals = x.new_empty(size * self.rows, self.inputs)
        out = x.new_empty(size, self.rows, self.outputs)

        def gathered(span: slice) -> Tensor:
            arrival = arrivals[size * span.start : size * span.stop]
            self.ranks.all_gather(arrival, x[span])
            return arrival.view(size, span.stop - span.start, self.inputs)

        return Stages(
            spans(self.rows, setting.chunks),
            gathered,
            lambda span, arrival: multiply(arrival, out[:, span]),
            lambda _: out.view(size * len(self.x), *self.x.shape[1:-1], self.outputs),
        )

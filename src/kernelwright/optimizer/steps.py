"""One call of a model, as it is timed and verified: at a precision, and with its backward pass."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelwright.base.errors import BadInput
from kernelwright.judge.values import tensors_within

NARROW = {"bf16": "bfloat16", "fp16": "float16"}
PRECISIONS = ("tf32", *NARROW)


class NoGradient(BadInput):
    """There is no backward pass to plan."""


@contextlib.contextmanager
def at_precision(precision: str | None, device: torch.device) -> Iterator[None]:
    """PyTorch's own way to it, for peers and references. Plans leave the flags alone."""
    with contextlib.ExitStack() as undo:
        if precision in NARROW:
            dtype = getattr(torch, NARROW[precision])
            undo.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
        elif precision == "tf32" and device.type == "cuda":
            for flags, own in _tf32_flags():
                if own.fp32_precision != "tf32":
                    # The older switch sets both generations of flags, and Inductor reads it.
                    undo.callback(setattr, own, "fp32_precision", own.fp32_precision)
                    undo.callback(setattr, flags, "allow_tf32", False)
                    flags.allow_tf32 = True
        yield


def _tf32_flags() -> list[tuple[Any, Any]]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return [(matmul, matmul), (cudnn, cudnn.conv)]  # type: ignore[attr-defined]


class Backward:
    """Differentiates what a model returns. Every contender gets the same upstream gradients."""

    def __init__(self) -> None:
        self._upstream: dict[Any, torch.Tensor] = {}

    def _upstream_of(self, index: int, output: torch.Tensor) -> torch.Tensor:
        key = index, output.shape, output.dtype
        if key not in self._upstream:
            # Whole numbers are drawn alike for every dtype, and eighths are exact in each.
            generator = torch.Generator(output.device).manual_seed(index)
            drawn = torch.randint(16, output.shape, generator=generator, device=output.device)
            eighths = (drawn - 8 + (drawn >= 8)).to(output.dtype) / 8  # never zero, for a loss
            if output.dtype == torch.float64:  # not timed, and too large to keep
                return eighths
            self._upstream[key] = eighths
        return self._upstream[key]

    def __call__(self, result: Any, sources: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """A source that does not reach the result has None."""
        outputs = [tensor for tensor in tensors_within(result) if tensor.requires_grad]
        if not outputs or not sources:
            raise NoGradient(
                "backward is asked for, but nothing that forward returns has a gradient"
            )
        # A loss comes with what it was computed from, which a training step does not differentiate.
        outputs = [output for output in outputs if output.dim() == 0] or outputs
        upstream = [self._upstream_of(*pair) for pair in enumerate(outputs)]
        with torch.autocast(outputs[0].device.type, enabled=False):
            found = torch.autograd.grad(outputs, [*sources.values()], upstream, allow_unused=True)
        return dict(zip(sources, found, strict=True))


def by_layer(gradients: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """One vector for each layer. A bias before a norm has a gradient of zero, which has no scale
    of its own to judge rounding errors by."""
    layers: dict[str, list[torch.Tensor]] = {}
    for name, gradient in gradients.items():
        if gradient is not None:
            layers.setdefault(name.rpartition(".")[0] or name, []).append(gradient.flatten())
    return {name: torch.cat(parts) for name, parts in layers.items()}

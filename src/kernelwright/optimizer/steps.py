"""One call of a model, as it is timed and verified: at a precision, and with its backward pass."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelwright.base.errors import BadInput
from kernelwright.judge.values import tensors_within
from kernelwright.ops.linear.formats import LOSSY
from kernelwright.runtime.edits import NARROW

PRECISIONS = ("tf32", *NARROW, *LOSSY)
Gradients = dict[str, torch.Tensor | None]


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

    def __call__(self, result: Any, sources: Mapping[str, torch.Tensor]) -> Gradients:
        """A loss comes with what it was computed from, which a training step leaves aside."""
        return self._gradients(_groups(result, sources)[0], sources, retain=False)

    def of_every_output(self, result: Any, sources: Mapping[str, torch.Tensor]) -> Gradients:
        """By layer. Losses get a pass of their own, or the others' gradients would drown theirs."""
        first, *others = _groups(result, sources)
        found = by_layer(self._gradients(first, sources, retain=bool(others)), sources)
        for group in others:
            more = by_layer(self._gradients(group, sources, retain=False), sources)
            found |= {f"{name}, apart from the loss": each for name, each in more.items()}
        return dict(found)

    def _gradients(
        self, outputs: list[torch.Tensor], sources: Mapping[str, torch.Tensor], retain: bool
    ) -> Gradients:
        upstream = [self._upstream_of(*pair) for pair in enumerate(outputs)]
        with torch.autocast(outputs[0].device.type, enabled=False):
            found = torch.autograd.grad(
                outputs, [*sources.values()], upstream, retain, allow_unused=True
            )
        return dict(zip(sources, found, strict=True))


def _groups(result: Any, sources: Mapping[str, torch.Tensor]) -> list[list[torch.Tensor]]:
    """The single values among the outputs that have a gradient, and then the others."""
    outputs = [tensor for tensor in tensors_within(result) if tensor.requires_grad]
    if not outputs or not sources:
        raise NoGradient("backward is asked for, but nothing that forward returns has a gradient")
    groups = [[t for t in outputs if (t.dim() == 0) == is_loss] for is_loss in (True, False)]
    return [group for group in groups if group]


def by_layer(gradients: Gradients, sources: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """One vector for each layer. A bias before a norm has a gradient of zero, which has no scale
    of its own to judge rounding errors by. None counts as zeros, which a compiled graph gives."""
    layers: dict[str, list[torch.Tensor]] = {}
    for name, gradient in gradients.items():
        part = torch.zeros_like(sources[name]) if gradient is None else gradient
        layers.setdefault(name.rpartition(".")[0] or name, []).append(part.flatten())
    return {name: torch.cat(parts) for name, parts in layers.items()}

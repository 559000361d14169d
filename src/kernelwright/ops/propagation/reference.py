"""The scan and its gradients in plain PyTorch, in the type that they are given.

``x``, ``scale`` and the result are [B, 4, C, H, W], and ``gates`` is [B, 4, 3, C or 1, H, W].
The directions may share ``x``, as [B, 1, C, H, W].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

DIRECTIONS, NEIGHBOURS = 4, 3
LEAST_TOTAL = 1e-7  # of the sigmoids at one position


def _as_scanned(maps: Tensor, direction: int) -> Tensor:
    """One direction's maps as [steps, ..., positions]."""
    lines = maps[:, direction].movedim(-2 if direction % 2 else -1, 0)
    return lines.flip(0) if direction >= 2 else lines.contiguous()


def _as_maps(lines: Tensor, direction: int) -> Tensor:
    return (lines.flip(0) if direction >= 2 else lines).movedim(0, -2 if direction % 2 else -1)


def _neighbours(line: Tensor) -> Tensor:
    """[..., C, positions] to [..., 3, C, positions], with zeros beyond the ends."""
    return F.pad(line, (1, 1)).unfold(-1, line.shape[-1], 1).transpose(-3, -2)


def _weights(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the sigmoids and their total. A gate that points off the line has no share."""
    exists = _neighbours(logits.new_ones(1, logits.shape[-1])) > 0
    sigmoids = logits.where(exists, -torch.inf).sigmoid()
    total = sigmoids.sum(-3, keepdim=True)
    return sigmoids / total.clamp(min=LEAST_TOTAL), sigmoids, total


def line_scan(x: Tensor, gates: Tensor, scale: Tensor, chunk: int) -> Tensor:
    sources, results = scale * x, []
    for direction in range(DIRECTIONS):
        weights = _weights(_as_scanned(gates, direction))[0].unbind()
        lines: list[Tensor] = []
        for step, line in enumerate(_as_scanned(sources, direction)):
            if step % chunk:
                line = line + (weights[step] * _neighbours(lines[-1])).sum(-3)
            lines.append(line)
        results.append(_as_maps(torch.stack(lines), direction))
    return torch.stack(results, 1)


def gradients(
    x: Tensor, gates: Tensor, scale: Tensor, h: Tensor, gradient: Tensor, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Of ``x``, ``gates`` and ``scale``, from the scan's result ``h`` and its gradient."""
    of_sources, of_gates = [], []
    for direction in range(DIRECTIONS):
        weights, sigmoids, total = _weights(_as_scanned(gates, direction))
        adjoint = _as_scanned(gradient, direction).clone()
        for step in reversed(range(len(adjoint))):
            if step % chunk:
                lower, same, upper = (weights[step] * adjoint[step].unsqueeze(-3)).unbind(-3)
                before = adjoint[step - 1].add_(same)
                before[..., :-1] += lower[..., 1:]
                before[..., 1:] += upper[..., :-1]
        of_weights = adjoint.unsqueeze(-3) * _neighbours(_as_scanned(h, direction).roll(1, 0))
        of_weights = of_weights.sum_to_size(weights.shape)
        mean = (weights * of_weights).sum(-3, keepdim=True).where(total >= LEAST_TOTAL, 0)
        of_logits = weights * (1 - sigmoids) * (of_weights - mean)
        of_logits[::chunk] = of_logits[..., 0, :, 0] = of_logits[..., -1, :, -1] = 0
        of_sources.append(_as_maps(adjoint, direction))
        of_gates.append(_as_maps(of_logits, direction))
    of_source = torch.stack(of_sources, 1)
    return (of_source * scale).sum_to_size(x.shape), torch.stack(of_gates, 1), of_source * x

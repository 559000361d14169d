"""The few operations that capture writes out, because their whole form hides something."""

from typing import Any

import torch

aten = torch.ops.aten


def _type_as(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """It would count as a use of ``other``, and end that tensor's region."""
    return x.to(other)


def _instance_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    use_input_stats: bool,
    momentum: float,
    *settings: Any,
) -> Any:
    """Its schema does not say that it updates the running statistics."""
    if not use_input_stats or (running_mean is None and running_var is None):
        return NotImplemented  # which keeps it whole
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    moments = torch.var_mean(wide, list(range(2, x.dim())))
    for running, moment in zip((running_var, running_mean), moments, strict=True):
        if running is not None:
            running.mul_(1 - momentum).add_(moment.mean(0), alpha=momentum)
    return aten.instance_norm(x, weight, bias, None, None, True, momentum, *settings)


def decompositions() -> dict[Any, Any]:
    """A new table each time, since export takes entries out of the one that it is given."""
    return {aten.type_as.default: _type_as, aten.instance_norm.default: _instance_norm}

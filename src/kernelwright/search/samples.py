"""The values on which a region's candidates are timed and verified.

The judge imports this for each written kernel, so it must not bring in the compiler.
"""

from typing import Any

import torch

from kernelwright.base.tensors import Draw, TensorSpec
from kernelwright.judge.probes import private_rng

IGNORED_SHARE = 0.1  # of the targets of a loss


def _drawn(name: str, spec: TensorSpec, draw: Draw, device: torch.device) -> torch.Tensor:
    if draw.kind == "classes":
        values = torch.randint(int(draw.number), (spec.reach,), device=device)
        if draw.ignored is not None and spec.numel > 1:
            values[:: round(1 / IGNORED_SHARE)] = draw.ignored
    elif draw.kind == "causal":
        queries, keys = (torch.arange(size, device=device) for size in spec.shape[-2:])
        is_past = keys > queries[:, None] + max(len(keys) - len(queries), 0)
        offsets = torch.arange(spec.reach, device=device).as_strided(spec.shape, spec.strides)
        values = torch.zeros(spec.reach, dtype=torch.bool, device=device)
        values[offsets] = is_past != bool(draw.number)
    else:
        values = torch.randn(spec.reach, device=device).mul_(draw.number)
        if draw.zeros:
            values *= torch.rand_like(values) >= draw.zeros
        if name.startswith("running_var"):
            values = values.abs() + 0.5
    values = values > 0 if spec.dtype == "bool" else values.to(spec.torch_dtype)
    return values.as_strided(spec.shape, spec.strides)


def random_inputs(region: dict[str, Any], device: torch.device) -> tuple[torch.Tensor, ...]:
    draws = {name: Draw(*fields) for name, fields in region["sampling"].items()}
    with private_rng(device):
        return tuple(
            _drawn(name, TensorSpec.from_json(spec), draws.get(name, Draw("normal", 1.0)), device)
            for name, spec in region["inputs"].items()
        )

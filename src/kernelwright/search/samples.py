"""The values on which a region's candidates are timed and verified."""

from typing import Any

import torch

from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.probes import private_rng


def sampling(region: Region) -> dict[str, Any]:
    """What a worker must know, beside shapes and types, to draw fitting values."""
    return {"depth": region.computation.anchor.depth}


def random_inputs(region: dict[str, Any], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Signed, with the weight scaled so that the anchor's result has a variance near one."""
    tensors = []
    with private_rng(device):
        for name, fields in region["inputs"].items():
            spec = TensorSpec.from_json(fields)
            values = torch.randn(spec.reach, device=device)
            if name == "weight":
                values *= region["sampling"]["depth"] ** -0.5
            elif name.startswith("running_var"):
                values = values.abs() + 0.5
            values = values > 0 if spec.dtype == "bool" else values.to(spec.torch_dtype)
            tensors.append(values.as_strided(spec.shape, spec.strides))
    return tuple(tensors)

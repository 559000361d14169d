"""A probe varies what a model's example leaves fixed: signs, scales and weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from kernelwright.judge.values import copied_tensor, is_float, storage
from kernelwright.measure.compare import chunks_on


@dataclass(frozen=True)
class Probe:
    name: str
    scale: float | None  # of random inputs; None keeps the example's values
    perturbs_weights: bool
    plants_nan: bool = False
    # "kept" only multiplies the example's values by the scale.
    signs: Literal["mixed", "kept", "negative", "positive"] = "mixed"
    varies_numbers: bool = False

    @property
    def has_one_sign(self) -> bool:
        return self.signs in ("negative", "positive")


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def private_rng(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seeds the global generators, and leaves them as they were."""
    cards = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        seed_generators(device, seed)
        yield


def _rms(tensor: torch.Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    norms = (
        float(torch.linalg.vector_norm(chunk.nan_to_num(0.0, 0.0, 0.0), dtype=wide))
        for _, (chunk,) in chunks_on(None, tensor)
    )
    return math.hypot(*norms) / math.sqrt(tensor.numel())


def varied_input(probe: Probe, value: torch.Tensor) -> torch.Tensor:
    value = copied_tensor(value)
    if probe.scale is not None and is_float(value):
        if probe.signs == "kept":
            storage(value).mul_(probe.scale)
            return value
        size = _rms(value)
        # An additive mask holds huge or infinite values, and says nothing of the data's scale.
        storage(value).normal_(0.0, probe.scale * (size if 0 < size < 1e3 else 1.0))
        if probe.has_one_sign:
            storage(value).abs_().mul_(-1 if probe.signs == "negative" else 1)
    return value


def varied_weight(name: str, weight: torch.Tensor, probe: Probe) -> torch.Tensor:
    weight = copied_tensor(weight)
    if probe.perturbs_weights and is_float(weight):
        values = storage(weight)
        noise = torch.randn_like(values)
        if "var" in name.rsplit(".", 1)[-1]:
            values.mul_(noise.mul_(0.25).exp_())  # variances stay positive
        else:  # additive, so that a scale of one and a bias of zero both move
            size = _rms(weight)
            values.add_(noise, alpha=0.25 * (size if 0 < size < 1e3 else 1.0))
    return weight

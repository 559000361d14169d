"""ReSET's threshold, from the entropies of tokens that the model generated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.decode.sampling.settings import check_number

REPORTED_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(frozen=True)
class Calibration:
    threshold: float  # in nats
    tokens: int
    quantiles: dict[int, float]  # the entropy at each of REPORTED_PERCENTILES


def calibrate(entropies: Tensor | Sequence[float], percentile: float = 80.0) -> Calibration:
    """Interpolates linearly between neighbouring entropies."""
    check_number("percentile", percentile, 0, 100)
    values = torch.as_tensor(entropies, dtype=torch.float64).flatten().numpy(force=True)
    if not len(values):
        raise BadInput("calibration needs the entropy of at least one token")
    if not (np.isfinite(values) & (values >= 0)).all():
        raise BadInput("calibration needs entropies that are finite and not negative")
    threshold, *others = np.percentile(values, [percentile, *REPORTED_PERCENTILES]).tolist()
    return Calibration(threshold, len(values), dict(zip(REPORTED_PERCENTILES, others, strict=True)))

"""Choosing how to store one layer, by its error on a sample of its inputs."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.files import home
from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.measure.hardware.readings import Reading, store_of
from kernelwright.ops.linear import reference
from kernelwright.ops.linear.formats import FORMATS, GROUP, INT4, INT8
from kernelwright.ops.linear.weights import PER_CHANNEL, Weight, quantize
from kernelwright.ops.models.compensation import compensated

FEWEST_TOKENS = 32
MOST_HELD_OUT = 256  # tokens that only judge, since a fit always looks good on its own
MOST_TRIED_ROWS = 256  # of the weight, for comparing the options
ASSUMED_RATIO = 17.5  # an H200's: 1,135 trillion INT8 operations a second, and 64.7 in float32
SCALING_OPERATIONS = 3  # on CUDA cores for each group's sum: an estimate
FLOOR = 0.1  # of the median column's size, so that one which was silent is not magnified


class Options(NamedTuple):
    """None leaves a choice to the calibration."""

    format: str
    group_size: int | None = None
    rotate: bool | None = None
    smooth: bool | None = None


class Calibrated(NamedTuple):
    weight: Weight
    error: float
    note: str


def measured_ratio(device: torch.device, format: str) -> float | None:
    """Of tensor cores to CUDA cores, if the probe has stored it. This measures nothing."""
    if not (home() / "store.sqlite").exists():
        return None
    from kernelwright.measure.hardware.probe import RATIO  # which imports Triton

    # 4-bit activations use INT4 instructions only where the card has them, and they are faster.
    dtypes = ("int8", "int4") if FORMATS[format].activation_bits == 4 else ("int8",)
    readings = (store_of(device).reading(Reading(RATIO, dtype).key) for dtype in dtypes)
    return max(filter(None, (each.get("value") for each in readings)), default=None)


def _column_sizes(values: Tensor) -> Tensor:
    sizes = torch.linalg.vector_norm(values, dim=0, dtype=torch.float64)
    if not (used := sizes[sizes > 0]).numel():
        return torch.ones_like(sizes)
    return sizes.clamp(min=FLOOR * float(used.sort().values[len(used) // 2]))


def smoothing_for(dense: Tensor, tokens: Tensor) -> Tensor:
    """SmoothQuant's even split, of RMS sizes: on SmolLM2 peaks gave INT8 twice the divergence."""
    factors = (_column_sizes(dense) / _column_sizes(tokens)).sqrt()
    return (factors / factors.max()).float()


def _error(weight: Weight, tokens: Tensor, exact: Tensor) -> float:
    missed = (reference.linear(tokens, weight) - exact).double().norm()
    return float(missed / exact.double().norm()) if missed else 0.0


def _open(given: bool | None, applies: bool) -> tuple[bool, ...]:
    return (False,) if not applies else (False, True) if given is None else (bool(given),)


def _rounded(dense: Tensor, options: Options, smoothing: Tensor) -> Weight:
    format, group_size, rotate, smooth = options
    factors = smoothing if smooth else None
    return quantize(dense, format, group_size=group_size, smoothing=factors, rotate=rotate)


def _chosen(
    dense: Tensor, tokens: Tensor, given: Options, smoothing: Tensor
) -> tuple[Options, str]:
    storage = FORMATS[given.format].storage
    rows = dense[:: ceil_div(len(dense), MOST_TRIED_ROWS)]
    exact = tokens @ rows.float().T

    def error(options: Options) -> float:
        return _error(_rounded(rows, options, smoothing), tokens, exact)

    def best(group_size: int | None) -> tuple[float, Options]:
        rotations = _open(given.rotate, storage == INT4)
        both = itertools.product(rotations, _open(given.smooth, storage in (INT8, INT4)))
        ways = [Options(given.format, group_size, *each) for each in both]
        return min(((error(way), way) for way in ways), key=lambda each: each[0])

    if storage != INT4 or given.group_size or rounded_up(dense.shape[1], GROUP) == GROUP:
        return best(given.group_size)[1], ""
    (fine_error, fine), (coarse_error, coarse) = best(GROUP), best(PER_CHANNEL)
    ratio = measured_ratio(dense.device, given.format)
    # Groups must divide the squared error by more than they multiply the time of a large product.
    slowdown = 1 + SCALING_OPERATIONS * (ratio or ASSUMED_RATIO) / GROUP
    source = "measured" if ratio else "assumed"
    note = f"for tensor cores {ratio or ASSUMED_RATIO:.1f} times as fast as CUDA cores ({source})"
    return coarse if coarse_error**2 <= slowdown * fine_error**2 else fine, note


def calibrated(dense: Tensor, tokens: Tensor, given: Options) -> Calibrated:
    """The first quarter of ``tokens`` must be a random sample."""
    tokens = tokens.to(dense.device, torch.float32)
    count = min(len(tokens) // 4, MOST_HELD_OUT)
    # A text's first token can be a thousand times the others, and would decide everything alone.
    held_out, fitted = F.normalize(tokens[:count]), tokens[count:]
    with torch.autocast(dense.device.type, enabled=False):
        smoothing = smoothing_for(dense, fitted)
        options, note = _chosen(dense, held_out, given, smoothing)
        weights = [_rounded(dense, options, smoothing)]
        if weights[0].storage != INT8:
            weights.append(compensated(weights[0], dense, fitted))
        exact = held_out @ dense.float().T
        results = [Calibrated(each, _error(each, held_out, exact), note) for each in weights]
    return min(results, key=lambda each: each.error)

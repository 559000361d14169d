"""Rounding in which later columns make up for the errors of earlier ones, as in GPTQ."""

from dataclasses import replace

import torch
from torch import Tensor

from kernelwright.ops.linear import codes as numbers
from kernelwright.ops.linear.formats import NVFP4
from kernelwright.ops.linear.weights import Weight

PANEL = 64  # columns whose errors reach the rest in one product
DAMPING = 0.01  # of the mean square, added to each column's
DOUBT = 0.3  # what a column's own square grows by, if there are as many tokens as columns


def _as_stored(values: Tensor, weight: Weight) -> Tensor:
    if weight.rotated:
        return numbers.rotated(values)
    return numbers.padded(values, 2 * weight.codes.shape[1])


def _steps(weight: Weight) -> Tensor:
    """What each code is multiplied by."""
    assert weight.scales is not None
    outer = 1 if weight.outer_scales is None else weight.outer_scales[:, None]
    width = 2 * weight.codes.shape[1]
    return (weight.scales.float() * outer).repeat_interleave(width // weight.groups, 1)


def _moments(tokens: Tensor, weight: Weight) -> Tensor:
    """Of the stored columns. The fewer the tokens, the less their correlations are trusted."""
    moments = tokens.T @ tokens
    moments.diagonal().mul_(1 + DOUBT * weight.columns / len(tokens))
    moments = _as_stored(_as_stored(moments, weight).T, weight)
    moments /= moments.diagonal().mean().clamp(min=numbers.LEAST_SCALE)
    moments.diagonal().add_(DAMPING)
    return moments


def _nearest_int4(values: Tensor) -> Tensor:
    return values.round().clamp_(-8, 7)


def compensated(weight: Weight, dense: Tensor, tokens: Tensor) -> Weight:
    """A 4-bit weight with the same scales, and codes that suit inputs like these float32 ones."""
    smoothing = 1 if weight.smoothing is None else weight.smoothing
    moments = _moments(tokens * smoothing, weight)
    # The strongest columns go first, while most others can still make up for them.
    order = moments.diagonal().argsort(descending=True, stable=True)
    # If moments = U @ U.T for an upper U, column j takes U[i, j] / U[j, j] of column i's error.
    backwards = order.flip(0)
    lower, failed = torch.linalg.cholesky_ex(moments[backwards][:, backwards])
    if failed:
        return weight
    shares = (lower / lower.diagonal()).flip(0, 1).T.contiguous()
    wanted = _as_stored(dense.float() / smoothing, weight).T[order]
    steps = _steps(weight).T[order]
    inverses = torch.where(steps < numbers.LEAST_SCALE, 0.0, steps.reciprocal())
    is_float = weight.storage == NVFP4
    nearest = numbers.nearest_e2m1 if is_float else _nearest_int4
    whole, errors = torch.empty_like(wanted), wanted.clone()
    for start in range(0, len(order), PANEL):
        panel = slice(start, start + PANEL)
        aims = wanted[panel].addmm(shares[panel, :start], errors[:start])
        for j, aim in enumerate(aims, start):
            aim.addmv_(errors[start:j].T, shares[j, start:j])
            whole[j] = rounded = nearest(aim * inverses[j])
            errors[j].addcmul_(rounded, steps[j], value=-1)
    whole = whole[order.argsort()].T.contiguous()
    codes = numbers.e2m1_codes(whole) if is_float else whole.to(torch.int8)
    return replace(weight, codes=numbers.two_to_a_byte(codes))

"""The clipped policy gradient of one reply, and the filters on a drifted policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelwright.training.config import Reinforce

LEAST_TOKEN_RATIO = 1e-4


def mirror_pop(log_ratios: Tensor, most: float) -> bool:
    """Opposite drifts do not cancel."""
    return bool(log_ratios.abs().mean() <= most)


def within_window(log_ratios: Tensor, window: float) -> bool:
    """daVinci's: the ratios' geometric mean is near 1, and no token has become impossible."""
    is_near = abs(float(log_ratios.mean().exp()) - 1) <= window
    return is_near and float(log_ratios.min()) >= math.log(LEAST_TOKEN_RATIO)


@dataclass(frozen=True)
class Objective:
    config: Reinforce
    admits: Callable[[Tensor], bool] = lambda log_ratios: True
    scale: float | None = None  # divides the sum over tokens; None takes their mean

    def loss(self, new: Tensor, old: Tensor, reference: Tensor | None, advantage: float) -> Tensor:
        """From the log-probabilities of its tokens: now, as they were drawn, and at the start."""
        config, ratios = self.config, (new - old).exp()
        clipped = ratios.clamp(config.clip_low, config.clip_high)
        losses = -torch.minimum(ratios * advantage, clipped * advantage)
        if reference is not None:  # an unbiased estimate of the divergence that is never negative
            losses = losses + config.kl_weight * ((reference - new).expm1() - (reference - new))
        return losses.sum() / (self.scale or len(losses))

"""The published rewards and advantages, as pure functions."""

import statistics
from collections.abc import Sequence

import numpy as np

from kernelwright.agents.chat import Reply
from kernelwright.agents.forecasts import BINS, bin_of, forecast_in
from kernelwright.agents.studies.calibration import scores
from kernelwright.training.grading import Grade

MOST_SPEEDUP = 6.0  # daVinci's
LEAST_COVERAGE, AMPLE_COVERAGE = 0.3, 0.4
FIRST_TURN_SHARE = 0.75  # MusaCoder's
# Its paper has these too, but we could not obtain their values.
SPEED_WEIGHT, MOST_GAIN = 0.5, 2.0
EARLY_BONUSES = 0.15, 0.08


def turn_reward(grade: Grade) -> float:
    """daVinci's: for being right, for speed, and for the share of the work in its own kernels."""
    return 0.5 * (1 + min(grade.gain, MOST_SPEEDUP) + grade.own_share) * grade.is_correct


def keeping_chance(grade: Grade) -> float:
    """A right kernel for a trivial part of the work should not be reinforced."""
    share = (grade.own_share - LEAST_COVERAGE) / (AMPLE_COVERAGE - LEAST_COVERAGE)
    return min(max(share, 0.0), 1.0) if grade.is_correct else 1.0


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Each less the mean of the others. Equal rewards give exact zeros."""
    if len(rewards) == 1:
        return [*rewards]
    return [sum(own - other for other in rewards) / (len(rewards) - 1) for own in rewards]


def turn_advantages(rollouts: Sequence[Sequence[float]]) -> list[list[float]]:
    """TRLOO: by rollout and turn, the rewards from there on, less the others' from that turn on."""
    turns = range(len(rollouts[0]) if rollouts else 0)
    by_turn = [leave_one_out([sum(each[turn:]) for each in rollouts]) for turn in turns]
    return [[*each] for each in zip(*by_turn, strict=True)]


def verifier_score(grade: Grade) -> float:
    """MusaCoder's. Only a legal kernel that runs has passed any probe."""
    if grade.is_correct:
        return 1 + SPEED_WEIGHT * min(max(grade.gain - 1, 0), MOST_GAIN)
    return -0.5 + 0.5 * grade.passed if grade.passed else -1.0


def prime_echo(turn_scores: Sequence[float]) -> float:
    """Mostly the first turn's score. A score from 1 up is a pass."""
    passes = (bonus for bonus, s in zip(EARLY_BONUSES, turn_scores, strict=False) if s >= 1)
    first, best = turn_scores[0], max(turn_scores)
    return FIRST_TURN_SHARE * first + (1 - FIRST_TURN_SHARE) * best + next(passes, 0.0)


def standardized(rewards: Sequence[float]) -> list[float]:
    """GRPO's advantages."""
    if len({*rewards}) < 2:
        return [0.0] * len(rewards)
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(each - mean) / (deviation + 1e-6) for each in rewards]


def forecast_reward(reply: Reply, speedup: float, rule: str) -> float:
    """1 for the right bin, plus 1 less its ``brier`` or ``crps``. No forecast earns 0."""
    if not (probabilities := forecast_in(reply)[1]):
        return 0.0
    found = scores(np.array([probabilities]), np.eye(BINS)[[bin_of(speedup)]], np.ones(1))
    return found["accuracy"] + (0.0 if rule == "accuracy" else 1 - found[rule])

import math
import random

import pytest
import torch
from pytest import approx

from kernelwright.agents.chat import Reply
from kernelwright.training.config import MusaCoder
from kernelwright.training.grading import Grade
from kernelwright.training.reinforce import rewards
from kernelwright.training.reinforce.objective import Objective, mirror_pop, within_window


def right(speedup=None, coverage=None):
    return Grade("correct", passed=1.0, speedup=speedup, coverage=coverage)


def test_the_worked_example_of_trloo():
    found = rewards.turn_advantages([(0, 1), (1, 1), (0, 0)])
    assert found == [approx([0, 0.5]), approx([1.5, 0.5]), approx([-1.5, -1])]
    assert rewards.turn_advantages([(2, 1)]) == [[3, 1]]
    assert rewards.turn_advantages([]) == []


@pytest.mark.parametrize("seed", range(5))
def test_advantages_sum_to_zero_and_ignore_a_shift(seed):
    rng = random.Random(seed)
    drawn = [rng.uniform(-1, 3) for _ in range(rng.randint(2, 9))]
    for advantages in (rewards.leave_one_out, rewards.standardized):
        assert sum(advantages(drawn)) == approx(0, abs=1e-9)
        assert advantages([each + 5 for each in drawn]) == approx(advantages(drawn))
        assert advantages([drawn[0]] * len(drawn)) == [0] * len(drawn)
    assert torch.tensor(rewards.standardized(drawn)).std() == approx(1, abs=1e-4)


def test_davincis_reward_and_its_filter():
    assert rewards.turn_reward(right(2.0, 0.5)) == 1.75
    assert rewards.turn_reward(right(50.0, 1.0)) == 4
    assert rewards.turn_reward(right()) == 1.5
    assert rewards.turn_reward(Grade("mismatch", speedup=9.0, coverage=1.0)) == 0
    chances = [rewards.keeping_chance(right(1.0, share)) for share in (0.1, 0.3, 0.35, 0.4, 1)]
    assert chances == approx([0, 0, 0.5, 1, 1])
    assert rewards.keeping_chance(Grade("mismatch", coverage=0.1)) == 1


def test_the_verifiers_score():
    failures = [Grade(state) for state in ("no_code", "compile", "runtime", "cheating", "mismatch")]
    assert {*map(rewards.verifier_score, failures)} == {-1}
    assert rewards.verifier_score(Grade("mismatch", passed=0.5)) == -0.25
    assert [rewards.verifier_score(right(s)) for s in (None, 0.5, 1.4, 9)] == [1, 1, 1.2, 2]


def test_the_worked_example_of_prime_echo():
    assert rewards.prime_echo([-1, 1.2]) == approx(-0.37)
    assert rewards.prime_echo([1.2]) == approx(1.35)
    assert rewards.prime_echo([-1, -0.25, 1]) == approx(-0.5)
    assert rewards.prime_echo([-1, -1, -1]) == -1


def test_opposite_drifts_cancel_in_the_window_and_not_in_mirror_pop():
    drifts = torch.tensor([0.8, -0.8])
    assert within_window(drifts, 0.001) and mirror_pop(drifts, 0.81)
    assert not mirror_pop(drifts, 0.79)
    assert not within_window(torch.tensor([0.002, 0.002]), 0.001)
    assert not within_window(torch.tensor([-10.0, 10.0]), 0.001)


@pytest.mark.parametrize(
    ("ratio", "advantage", "gradient"),
    [(1, 2, -2), (1.2, 1, -1.2), (1.3, 1, 0), (1.3, -1, 1.3), (0.7, -1, 0), (0.7, 1, -0.7)],
)
def test_a_ratio_past_its_bound_is_pushed_no_further(ratio, advantage, gradient):
    config = MusaCoder(out=None, model="", data=None, steps=1)
    for objective, divisor in ((Objective(config), 2), (Objective(config, scale=1000), 1000)):
        new = torch.full((2,), math.log(ratio), requires_grad=True)
        objective.loss(new, torch.zeros(2), None, advantage).backward()
        assert new.grad.tolist() == approx([gradient / divisor] * 2)


def test_the_divergence_is_zero_only_at_the_reference():
    objective = Objective(MusaCoder(out=None, model="", data=None, steps=1, kl_weight=2))
    new = torch.tensor([-1.0])
    losses = [objective.loss(new, new, new + shift, 0).item() for shift in (0, 1, -1)]
    assert losses == approx([0, 2 * (math.e - 2), 2 / math.e])


def test_the_calibration_rewards():
    reply = Reply("Perhaps. [0, 0, 0, 1, 3, 0, 0, 0]")
    rules = "accuracy", "brier", "crps"
    hit, miss = ([rewards.forecast_reward(reply, s, rule) for rule in rules] for s in (1.2, 1.0))
    assert hit == approx([1, 2 - 0.0625, 2 - 0.0625 / 7])
    assert miss == approx([0, 1 - 0.5625, 1 - 0.5625 / 7])
    for other in (Reply("DEFER"), Reply("[1, 2]"), reply._replace(is_cut_off=True)):
        assert rewards.forecast_reward(other, 1.2, "brier") == 0

"""When a race stops, with made-up rounds of 20 ms in place of the contestants."""

import itertools
import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelwright.judge.contestant import Performance
from kernelwright.judge.job import QUICK_TIMING_SECONDS, THOROUGH_TIMING_SECONDS, Job
from kernelwright.judge.race import USUAL_ROUNDS, Race
from kernelwright.judge.verdict import CANDIDATE, REFERENCE
from kernelwright.measure.timer import speedup

ROUND_SECONDS = 0.02
NOISY_HOST = 0.065  # as on an H100's, for a batch of 32 single launches


def tied_race(seed, spread, timing_seconds, seconds_left=180.0):
    noise, rounds = random.Random(seed), []
    job = Job(Path(), Path(), timing_seconds=timing_seconds)
    candidate = SimpleNamespace(child=SimpleNamespace(seconds_left=seconds_left))
    race = Race(SimpleNamespace(job=job, result=SimpleNamespace(calls=99)), {CANDIDATE: candidate})

    def performance():
        ms = 0.45 * math.exp(noise.gauss(0, spread))
        return Performance(ms, ms + 1.8, None, [], None)

    for count in itertools.count():
        if race._is_enough(rounds, count * ROUND_SECONDS):
            break
        rounds.append({REFERENCE: performance(), CANDIDATE: performance()})
    gain = speedup(*([r[name].own_ms for r in rounds] for name in (REFERENCE, CANDIDATE)))
    return len(rounds), gain.median


def test_a_thorough_race_reads_a_tie_on_a_noisy_host_as_one():
    def misread(seconds):
        return sum(abs(tied_race(seed, NOISY_HOST, seconds)[1] - 1) > 0.03 for seed in range(60))

    assert misread(THOROUGH_TIMING_SECONDS) <= 1 < misread(QUICK_TIMING_SECONDS)


def test_steady_timings_need_no_more_rounds_for_being_thorough():
    assert tied_race(0, 0.003, THOROUGH_TIMING_SECONDS)[0] == USUAL_ROUNDS


@pytest.mark.parametrize(
    ("timing_seconds", "seconds_left", "stops_at"), [(1, 180, 1), (6, 180, 6), (6, 8, 2)]
)
def test_hopeless_noise_ends_with_the_allowance(timing_seconds, seconds_left, stops_at):
    rounds, _ = tied_race(0, 0.5, timing_seconds, seconds_left)
    assert rounds * ROUND_SECONDS == pytest.approx(stops_at, abs=2 * ROUND_SECONDS)

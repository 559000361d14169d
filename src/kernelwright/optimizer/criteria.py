"""What a plan must show in time and memory to be accepted."""

import statistics
from collections.abc import Collection

import torch

from kernelwright.measure.timer import speedup
from kernelwright.optimizer.plan import EAGER, PEERS

OURS = "kernelwright"
LEAST_GAIN = 1.02  # below this a plan's lead is within the drift between runs
DECISIVE_GAIN = 1.15  # over the best peer; no further plans are then compiled
RANKING_ROUNDS, FINAL_ROUNDS = 5, 15
# A card's clock wanders by a few percent under load, so a close race gets more rounds.
CLOSE_RACE, CLOSE_RACE_ROUNDS = 1.1, 45
NEGLIGIBLE_BYTES = 2**25  # at a call's peak; cuBLAS keeps as much for its workspace
BLOCK_BYTES = 2**21  # the steps in which PyTorch takes memory from a card; a packed filter fits
Samples = dict[str, list[float]]  # ms
Peaks = dict[str, int | None]  # bytes


class Rejected(Exception):
    """A plan does not run, or not rightly."""


def fastest_of(names: Collection[str], samples: Samples) -> str:
    return min(names, key=lambda name: statistics.median(samples[name]))


def best_peer(samples: Samples) -> str:
    return fastest_of([name for name in PEERS if name in samples], samples)


def final_rounds(name: str, samples: Samples, device: torch.device) -> int:
    is_close = speedup(samples[best_peer(samples)], samples[name]).median < CLOSE_RACE
    return CLOSE_RACE_ROUNDS if is_close and device.type == "cuda" else FINAL_ROUNDS


def require_gain(name: str, rivals: Collection[str], samples: Samples) -> None:
    rival = fastest_of(rivals, samples)
    if (gain := speedup(samples[rival], samples[name]).median) < LEAST_GAIN:
        raise Rejected(f"no gain: it runs at {gain:.2f} times the speed of {rival}")


def allowed_bytes(*peaks: int | None) -> int:
    return max(*((peak or 0) + BLOCK_BYTES for peak in peaks), NEGLIGIBLE_BYTES)


def memory_excess(needed: int | None, peaks: Peaks, best: str) -> str | None:
    # Where the best peer needs more than eager, refusing this plan would save nothing.
    if (needed or 0) > allowed_bytes(peaks[EAGER], peaks[best]):
        return f"it needs {needed} bytes at its peak, and eager {peaks[EAGER]}"
    return None


def require_lead_over_eager(samples: Samples) -> None:
    if (gain := speedup(samples[EAGER], samples[OURS]).median) < 1:
        raise Rejected(f"behind its guards it runs at {gain:.2f} times the speed of eager")

"""What the figures do for a row: check its result, and compare its times."""

from collections.abc import Collection

from torch import Tensor

from benchmarks.request import FailedRow, Result
from kernelwright.measure.compare import compare
from kernelwright.measure.timer import medians, speedup
from kernelwright.optimizer.criteria import OURS, Samples, fastest_of


def require_agreement(what: object, got: Tensor, reference: Tensor, exact: Tensor) -> None:
    if failure := compare(got, reference, exact).failure:
        raise FailedRow(f"{what}: {failure}")


def race_against(peer: str, samples: Samples, ours: str = OURS) -> Result:
    """Everyone's time, and our speedup over this peer."""
    gain = speedup(samples[peer], samples[ours])
    interval = [gain.low, gain.high]
    return {"ms": medians(samples), "speedup": gain.median, "speedup_interval": interval}


def race_against_fastest(samples: Samples, peers: Collection[str] = ()) -> Result:
    """Of these peers, or else of all."""
    best = fastest_of(peers or [name for name in samples if name != OURS], samples)
    return {"best_peer": best} | race_against(best, samples)

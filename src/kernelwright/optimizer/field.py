"""Which of PyTorch's modes a plan on a card must beat, and what their times say of its own form."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kernelwright.measure.timer import Call, medians
from kernelwright.optimizer.criteria import LEAST_GAIN, Samples
from kernelwright.optimizer.plan import AUTOTUNED, COMPILE, EAGER, MAX_AUTOTUNE, REDUCE_OVERHEAD

# Per operation. Beside longer ones, the few microseconds that a CUDA graph saves are under 1%.
LAUNCHES_MATTER_BELOW_MS = 0.2
MOST_REGIONS_TO_AUTOTUNE = 32  # distinct ones; each costs max-autotune some ten seconds
LEAST_TUNING_GAIN = 1.01
Calls = dict[str, Call]


@dataclass(frozen=True)
class ModelSize:
    operations: int  # of one call
    regions: int  # that are distinct


@dataclass(frozen=True)
class Field:
    peers: Calls
    mode: str = COMPILE  # of Inductor, for what a plan leaves to it
    replays: bool = False  # whether CUDA graphs are worth a try
    left_out: dict[str, str] = field(default_factory=dict)  # by peer, the reason


def field_on_a_card(
    peers: Calls,
    compiled: Callable[[Sequence[str]], Calls],
    timed: Callable[[Calls], Samples],
    size: ModelSize,
    every_peer: bool,
) -> Field:
    """``peers`` are eager and the default mode. ``compiled`` omits a mode that fails."""

    def ms_of(calls: Calls) -> defaultdict[str, float]:
        return defaultdict(lambda: math.inf, medians(timed(calls)))

    launches_matter_below_ms = LAUNCHES_MATTER_BELOW_MS * size.operations
    if replays := every_peer or min(ms_of(peers).values()) < launches_matter_below_ms:
        peers = peers | compiled([REDUCE_OVERHEAD])
    if size.regions > MOST_REGIONS_TO_AUTOTUNE and not every_peer:
        reason = f"not tried on {size.regions} distinct regions"
        return Field(peers, COMPILE, replays, {MAX_AUTOTUNE: reason})
    # Where CUDA graphs help the default mode, they help the tuned one too.
    graphs_help = False
    if replays:
        ms = ms_of(peers)
        graphs_help = ms[REDUCE_OVERHEAD] * LEAST_GAIN < ms[COMPILE]
    peers = peers | compiled([AUTOTUNED] * (not graphs_help) + [MAX_AUTOTUNE] * replays)
    ms = ms_of({name: call for name, call in peers.items() if name != EAGER})
    default_ms = min(ms[COMPILE], ms[REDUCE_OVERHEAD])
    tuning_helps = min(ms[AUTOTUNED], ms[MAX_AUTOTUNE]) * LEAST_TUNING_GAIN < default_ms
    return Field(peers, AUTOTUNED if tuning_helps else COMPILE, replays)

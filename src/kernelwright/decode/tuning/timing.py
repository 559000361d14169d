"""A named schedule on a card, and its time. Generating needs these, but none of the search."""

import statistics

from kernelwright.base.target import Target
from kernelwright.decode.model import Model
from kernelwright.decode.runtimes import Runtime
from kernelwright.decode.state import FAULT, raise_on
from kernelwright.decode.tuning.records import schedule_named
from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import time_replays

POSITION = 2048  # at which schedules are timed
STEPS, ROUNDS = 3, 5


def runtime_named(name: str, model: Model, context: int) -> Runtime:
    return Runtime(model, context, schedule_named(name, model.shape), Target.of(model.device))


def step_ms(name: str, model: Model) -> float:
    """Without the sampler, which is the same for all."""
    engine = runtime_named(name, model, POSITION + 1)
    engine.seek(0, POSITION)
    with DeviceLock(model.device, report_wait).held(brief=True):
        samples = time_replays([engine.forward] * STEPS, model.device, ROUNDS)
    raise_on(int(engine.state[FAULT]))
    return statistics.median(samples)

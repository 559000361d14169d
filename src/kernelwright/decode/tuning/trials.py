"""What the tuner's workers do with a schedule. Arguments are JSON."""

import functools
from typing import Any

import torch

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.decode.kernels.build import kernel_for
from kernelwright.decode.model import EPSILON, random_model
from kernelwright.decode.proof import engine_failure
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.validator import flaws
from kernelwright.decode.tuning.records import schedule_named
from kernelwright.decode.tuning.timing import runtime_named, step_ms
from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock
from kernelwright.search.trials import ceiling

__all__ = ["ceiling", "compile_step", "time_step", "verify_step"]

VERIFIED_TOKENS = 1100  # so that every split has several pages
_model_of = functools.lru_cache(maxsize=1)(random_model)


def compile_step(name: str, shape: dict[str, Any], target: dict[str, Any]) -> str | None:
    """The validator's objection, if it has one. This needs no card."""
    wanted, card = Shape(**shape), Target(**target)
    try:
        schedule = schedule_named(name, wanted)
    except IllegalSchedule as error:
        return str(error)
    if schedule.shape != wanted:
        return f"it is for {schedule.shape}"
    if found := flaws(schedule, card):
        return found[0]
    constants = EPSILON, wanted.head_dim**-0.5, card.capability
    kernel_for(wanted, schedule.launch, schedule.splits, *constants).binary()
    return None


def time_step(name: str, shape: dict[str, Any], device: str) -> float:
    return step_ms(name, _model_of(Shape(**shape), torch.device(device)))


def verify_step(name: str, shape: dict[str, Any], device: str) -> str | None:
    model = _model_of(Shape(**shape), torch.device(device))
    with DeviceLock(model.device, report_wait).held():
        return engine_failure(runtime_named(name, model, VERIFIED_TOKENS), VERIFIED_TOKENS)

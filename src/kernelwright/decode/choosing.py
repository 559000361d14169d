"""Builds the engine for a model: the fastest that is known, once it has been proven."""

from dataclasses import replace

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.progress import progress
from kernelwright.base.store import Trial
from kernelwright.base.target import Target
from kernelwright.decode.engine import Engine
from kernelwright.decode.executor import Executor
from kernelwright.decode.model import Model
from kernelwright.decode.proof import engine_failure
from kernelwright.decode.schedule.launch import PERSISTENT, RUNTIMES, check_runtime
from kernelwright.decode.schedule.lowering import lower
from kernelwright.decode.schedule.recipes import default_recipe
from kernelwright.decode.tuning import records
from kernelwright.decode.tuning.timing import runtime_named, step_ms
from kernelwright.ops.settings import LEAST_CAPABILITY


def engine_for(model: Model, context: int, runtime: str | None = None) -> Engine:
    """Call it outside any ``DeviceLock``: it times each runtime that the store has not met."""
    check_runtime(runtime)
    if type(context) is not int or not 1 <= context <= model.most_positions:
        limit = f"the model's max_position_embeddings, {model.most_positions}"
        raise BadInput(f"the context must be from 1 to {limit}, not {context!r}")
    target = Target.of(model.device)
    if model.device.type == "cuda":
        return _fastest(model, context, target, runtime)
    recipe = default_recipe(model.shape, target, runtime or PERSISTENT)
    engine = Executor(model, context, lower(model.shape, recipe))
    if failure := engine_failure(engine):
        raise _wrong(failure)
    return engine


def _wrong(failure: str) -> KernelwrightError:
    return KernelwrightError(f"the decoder's logits are wrong, so it is not used: {failure}")


def _fastest(model: Model, context: int, target: Target, runtime: str | None) -> Engine:
    if target.capability < LEAST_CAPABILITY:
        raise BadInput(f"decoding needs sm_{LEAST_CAPABILITY} or later, not the {target.name}")
    shape, store, key = model.shape, records.store_for(target), records.key_of(model.shape)
    for each in [runtime] if runtime else RUNTIMES:
        if not records.ranked(shape, target, each):
            name = records.default_name(shape, target, each)
            store.add_trial(key, Trial(name, "timed", step_ms(name, model)))
    trial = records.ranked(shape, target, runtime)[0]
    progress(f"decoding with {trial.candidate}")
    engine = runtime_named(trial.candidate, model, context)
    if failure := engine_failure(engine):
        store.add_trial(key, replace(trial, outcome="wrong", detail=failure))
        raise _wrong(failure)
    return engine

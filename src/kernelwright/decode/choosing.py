"""Builds the engine for a model: the fastest that is known, once it has been proven."""

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.target import Target
from kernelwright.decode.engine import Engine
from kernelwright.decode.executor import Executor
from kernelwright.decode.model import Model
from kernelwright.decode.proof import engine_failure
from kernelwright.decode.schedule.launch import PERSISTENT, RUNTIMES
from kernelwright.decode.schedule.lowering import lower
from kernelwright.decode.schedule.recipes import default_recipe


def engine_for(model: Model, context: int, runtime: str | None = None) -> Engine:
    if runtime not in (None, *RUNTIMES):
        raise BadInput(f"runtime must be {' or '.join(RUNTIMES)}, not {runtime!r}")
    if type(context) is not int or not 1 <= context <= model.most_positions:
        limit = f"the model's max_position_embeddings, {model.most_positions}"
        raise BadInput(f"the context must be from 1 to {limit}, not {context!r}")
    recipe = default_recipe(model.shape, Target.of(model.device), runtime or PERSISTENT)
    engine = Executor(model, context, lower(model.shape, recipe))
    if failure := engine_failure(engine):
        raise KernelwrightError(f"the decoder's logits are wrong, so it is not used: {failure}")
    return engine

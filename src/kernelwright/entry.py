"""The public ``optimize``, which is where the optimizer and the agents meet."""

from typing import Any

from kernelwright.agents.settings import LLM, as_llm
from kernelwright.agents.source import Agents
from kernelwright.optimizer import api
from kernelwright.optimizer.api import Module


def optimize(
    model: Module,
    example_inputs: Any,
    *,
    budget: float = 60.0,
    precision: str | None = None,
    frozen: bool = False,
    shapes: Any = None,
    backward: bool | None = None,
    algebra: bool = True,
    force: bool = False,
    target: str | None = None,
    llm: LLM | str | None = None,
) -> Module:
    """A faster module that shares ``model``'s parameters, buffers and attributes.

    Args:
        model: Optimized in its present mode, on its present device. It is not changed.
        example_inputs: A tensor, a tuple or list of arguments, or a dict of keyword arguments.
            Calls that were not planned for run the original code.
        budget: Seconds of search. What earlier runs spent on the same regions counts too.
        precision: ``"tf32"``, ``"bf16"`` or ``"fp16"``, for the products of a float32 model. Or,
            with ``frozen``, a lossy format for linear layers: ``"int8"``, ``"nvfp4"``,
            ``"nvfp4-a4"``, ``"w4a8"`` or ``"w4a4"``.
        frozen: The weights will not change, so what follows from them is worked out once.
        shapes: A list or range of batch sizes, a list of (batch, sequence) pairs, or a dict with
            a list or range under ``"batch"`` and ``"sequence"``.
        backward: Plan for calls that need gradients, in place of those that do not. By default
            both are planned if the model is in training mode and gradients are enabled.
        algebra: Try rewrites that are equal in exact arithmetic, but may differ at infinity.
        force: Use generated kernels even where they lose. Without a GPU they are interpreted.
        target: A card that is not in this machine, such as ``"sm_90"``, to write kernels for too.
        llm: A ``kw.LLM``, or the name of a model at ``OPENAI_BASE_URL``. It is sent the regions
            that are furthest from their floor, and the kernels that it writes are run here.
    """
    source = None if llm is None else Agents(as_llm(llm))
    keywords: dict[str, Any] = {"budget": budget, "precision": precision, "frozen": frozen}
    keywords |= {"shapes": shapes, "backward": backward, "algebra": algebra, "force": force}
    return api.optimize(model, example_inputs, **keywords, target=target, source=source)

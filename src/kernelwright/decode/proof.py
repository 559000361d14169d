"""Before an engine is used, its logits on forced tokens are compared with float64."""

import random

import torch
from torch import Tensor, nn

from kernelwright.base.errors import BadInput
from kernelwright.decode import plain
from kernelwright.decode.engine import Engine
from kernelwright.decode.model import Model
from kernelwright.measure.compare import compare

TOKENS, STEPS = 70, 8  # the steps cross the end of a page


def drawn_tokens(model: Model, count: int) -> list[int]:
    return random.Random(0).choices(range(model.shape.vocabulary), k=count)


def _references(model: Model, tokens: list[int], steps: int) -> tuple[Tensor, Tensor]:
    given = torch.tensor(tokens, device=model.device)
    own = plain.logits_of(model, given, model.dtype, steps)
    return own, plain.logits_of(model, given, torch.float64, steps)


def engine_failure(engine: Engine, length: int = TOKENS) -> str | None:
    tokens = drawn_tokens(engine.model, min(length, engine.context))
    steps = min(STEPS, len(tokens))
    reference, exact = _references(engine.model, tokens, steps)
    return compare(engine.forced(tokens, steps).to(reference.dtype), reference, exact).failure


@torch.no_grad()
def check_reading(model: Model, source: nn.Module) -> None:
    """That the model's own forward computes what we have read from its structure."""
    tokens = drawn_tokens(model, min(TOKENS, model.most_positions))
    steps = min(STEPS, len(tokens))
    with torch.autocast(model.device.type, enabled=False):
        given = torch.tensor([tokens], device=model.device)
        theirs = source(given, use_cache=False, logits_to_keep=steps).logits[0]
    if failure := compare(theirs.to(model.dtype), *_references(model, tokens, steps)).failure:
        advice = "it may be in training mode, patched, or have a feature that decoding lacks"
        raise BadInput(f"the model's own logits are not those of its layers ({failure}); {advice}")

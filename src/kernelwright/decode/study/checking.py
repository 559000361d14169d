"""Before a step is timed, it must give the model's logits at the very context that is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kernelwright.base.errors import KernelwrightError
from kernelwright.decode import plain
from kernelwright.decode.model import Model
from kernelwright.decode.schedule.step import DENSE
from kernelwright.decode.study.contenders import Contender
from kernelwright.measure.compare import Comparison, compare

CHECKED_STEPS = 8
MOST_SCORES = 2**28  # of a layer, which a card's attention holds several times over in float64


def exact_dtype(heads: int, context: int, device: torch.device) -> torch.dtype:
    """On a card the models have 16 bits, beside which float32 is exact enough."""
    is_too_long = device.type == "cuda" and heads * context**2 > MOST_SCORES
    return torch.float32 if is_too_long else torch.float64


@torch.no_grad()
def references(source: nn.Module, model: Model, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
    """In the model's type, from transformers itself unless we have quantized it; and exact."""
    given = torch.tensor(tokens, device=model.device)
    if model.shape.weights == DENSE:
        own = source(given[None], use_cache=False, logits_to_keep=CHECKED_STEPS).logits[0]
    else:
        own = plain.logits_of(model, given, model.dtype, CHECKED_STEPS)
    wide = exact_dtype(model.shape.heads, len(tokens), model.device)
    return own, plain.logits_of(model, given, wide, CHECKED_STEPS)


def checked(
    contender: Contender, tokens: Sequence[int], reference: Tensor, exact: Tensor
) -> Comparison:
    """Forces the last tokens through the step that is timed. The cache then holds them all."""
    first, found = len(tokens) - CHECKED_STEPS, []
    contender.prefill(tokens[: first + 1])
    for position in range(first, len(tokens)):
        contender.seek(tokens[position], position)
        contender.step()
        found.append(logits := contender.logits.clone())
        if logits[contender.place()[0]] < logits.max():
            raise KernelwrightError(f"its token after position {position} is not the likeliest")
    comparison = compare(torch.stack(found).to(reference.dtype), reference, exact)
    if comparison.failure:
        raise KernelwrightError(f"its logits are wrong: {comparison.failure}")
    return comparison

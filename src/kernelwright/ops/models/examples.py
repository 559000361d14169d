"""What a model's layers are given when it runs the user's examples."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.base.errors import BadInput, describe, is_out_of_memory

KEPT_TOKENS, LARGEST_TOKENS = 8192, 64  # for each layer
HOST_BYTES = 4 << 30  # of tokens at once; for a larger model the examples run several times


def listed(examples: Iterable[Any]) -> list[Any]:
    """Each item is one call: a tensor, a tuple of arguments or a mapping of keywords."""
    if isinstance(examples, Tensor | Mapping):
        return [examples]
    # A tuple could be one call's arguments as well as several calls.
    if isinstance(examples, str | tuple) or not isinstance(examples, Iterable):
        raise BadInput(
            f"examples must be a list with an item for each call, not a {type(examples).__name__}"
        )
    if not (calls := list(examples)):
        raise BadInput("examples is empty")
    return calls


class _Sample:
    """Tokens in random order, which are those that drew the highest numbers, and then the largest.

    A few tokens, such as a text's first, use columns that are silent in all others. A weight that
    is fitted without them loses those columns.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.tokens = torch.empty(0, layer.in_features, dtype=layer.weight.dtype, device="cpu")
        self.draws = torch.empty(0, device="cpu")

    def add(self, x: Tensor) -> None:
        parts = x.unbind() if x.is_nested else [x]
        new = [part.reshape(-1, self.tokens.shape[1]).cpu() for part in parts]
        draws = torch.rand(sum(map(len, new)), generator=self.generator, device="cpu")
        draws, tokens = torch.cat([self.draws, draws]), torch.cat([self.tokens, *new])
        peaks = tokens.abs().amax(1)  # a NaN counts as the largest, and so is found
        largest = peaks.topk(min(LARGEST_TOKENS, len(peaks) // 8)).indices
        others = min(KEPT_TOKENS, len(peaks)) - len(largest)
        kept = torch.cat([draws.index_fill(0, largest, -1).topk(others).indices, largest])
        self.draws, self.tokens = draws[kept], tokens[kept]


def _record(sample: _Sample, _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    sample.add(args[0] if args else keywords["input"])


def _run(model: nn.Module, example: Any, index: int) -> None:
    try:
        if isinstance(example, Mapping):
            model(**example)
        else:
            model(*example if isinstance(example, tuple | list) else (example,))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BadInput(f"the model cannot run examples[{index}]: {describe(error)}") from error


def _sampled(
    model: nn.Module, calls: list[Any], layers: Mapping[str, nn.Linear]
) -> dict[str, Tensor]:
    samples = {name: _Sample(layer) for name, layer in layers.items()}
    cards = {each.device for each in model.parameters() if each.is_cuda}
    with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(list(cards)):
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code misses hooks
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False  # no dropout, and running statistics stay as they are
        for name, layer in layers.items():
            hook = partial(_record, samples[name])
            undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for index, example in enumerate(calls):
            _run(model, example, index)
    for name, sample in samples.items():
        if not sample.tokens.isfinite().all():
            raise BadInput(f"the examples give {name} a NaN or an infinity")
    return {name: sample.tokens for name, sample in samples.items()}


def inputs_of(
    model: nn.Module, calls: list[Any], layers: Mapping[str, nn.Linear]
) -> Iterator[tuple[str, Tensor]]:
    """Each layer's name, and a sample of its tokens on the host. That may be empty."""
    batch: dict[str, nn.Linear] = {}
    size = 0
    for index, (name, layer) in enumerate(layers.items(), 1):
        batch[name] = layer
        size += KEPT_TOKENS * layer.in_features * layer.weight.element_size()
        if size >= HOST_BYTES or index == len(layers):
            yield from _sampled(model, calls, batch).items()
            batch, size = {}, 0

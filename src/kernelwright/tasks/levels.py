"""Which modules are tasks, at what level, and under what name."""

import re
from collections import Counter
from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=[A-Z]\w)")


def does_work(module: nn.Module) -> bool:
    idle = isinstance(module, nn.modules.dropout._DropoutNd) and not (module.training and module.p)
    return not idle and type(module) not in (nn.Identity, *_CONTAINERS)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if does_work(child) else _parts(child)


def levels_in(model: nn.Module) -> dict[type[nn.Module], int]:
    """An operator has no parts, a fused group has only operators, and a layer has groups.

    A whole model is the root, what the root merely wraps, or a one-off that holds layers.
    """
    heights: dict[type[nn.Module], int] = {}

    def height(module: nn.Module) -> int:
        own = 1 + max(map(height, _parts(module)), default=0)
        heights[type(module)] = max(own, heights.get(type(module), 0))
        return own

    height(model)
    instances, outermost = Counter(map(type, model.modules())), list(_parts(model))
    levels = {
        kind: 4 if tallest > 3 and instances[kind] == 1 else min(tallest, 3)
        for kind, tallest in heights.items()
    }
    if len(outermost) == 1 and heights[type(outermost[0])] > 2:
        levels[type(outermost[0])] = 4
    return levels | {type(model): 4}


def names_of(kinds: list[type[nn.Module]]) -> dict[type[nn.Module], str]:
    """``layer_norm`` for LayerNorm. Where classes share a name, PyTorch's own keeps it."""
    names: dict[type[nn.Module], str] = {}
    for kind in sorted(kinds, key=lambda kind: not kind.__module__.startswith("torch.")):
        words = re.sub(r"(?<=[a-z])LU", "lu", kind.__name__)
        name = _WORD_BREAK.sub("_", words).lower()
        spellings = (name, *(f"{name}_{number}" for number in range(2, len(kinds) + 2)))
        names[kind] = next(each for each in spellings if each not in names.values())
    return names

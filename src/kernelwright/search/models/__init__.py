"""Cost models behind one interface. Those that learn correct the analytic estimate."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.store import Example
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.search.models.features import Array
from kernelwright.search.models.forest import Forest
from kernelwright.search.models.latent import LatentDynamics

MOST_EXAMPLES = 5000  # from the store; with more, fitting would take a share of the budget
LEAST_EXAMPLES = 200
LEAST_IN_A_GROUP = 4


class Model(Protocol):
    def corrections(self, examples: Sequence[Example]) -> Array:
        """What to add to each estimate's logarithm. It only holds within one region."""


class Analytic:
    def __init__(self, examples: Sequence[Example] = ()) -> None:
        pass

    def corrections(self, examples: Sequence[Example]) -> Array:
        return np.zeros(len(examples))


MODELS: dict[str, Callable[[Sequence[Example]], Model]] = {
    "analytic": Analytic,
    "forest": Forest,
    "latent": LatentDynamics,
}


DEFAULT = "forest"  # the benchmark ``search`` compares them


def _is_readable(example: Example) -> bool:
    """Another version may have had other steps."""
    try:
        return bool(Schedule.parse(example.candidate))
    except IllegalSchedule:
        return False


def fitted(name: str, examples: Sequence[Example]) -> Model:
    """The analytic one, if there is too little to learn from."""
    sizes = Counter(each.group for each in examples if each.ms)
    usable = [e for e in examples if sizes[e.group] >= LEAST_IN_A_GROUP and _is_readable(e)]
    return MODELS[name](usable) if len(usable) >= LEAST_EXAMPLES else Analytic()

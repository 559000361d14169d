"""Runs a schedule on a card: as one persistent kernel, or as a kernel for each of its stages."""

import itertools
from collections.abc import Callable

from torch import Tensor

from kernelwright.base.target import OVERLAPS_FROM, Target
from kernelwright.decode.engine import Chooser, Engine
from kernelwright.decode.kernels import build, cache
from kernelwright.decode.kernels.table import table_of
from kernelwright.decode.model import Model
from kernelwright.decode.schedule.launch import PERSISTENT
from kernelwright.decode.schedule.tasks import Schedule
from kernelwright.measure.timer import captured
from kernelwright.ops.settings import current

PATIENCE = 2**23  # polls of one counter, which take some seconds


class Runtime(Engine):
    def __init__(self, model: Model, context: int, schedule: Schedule, target: Target) -> None:
        super().__init__(model, context, schedule, target)
        constants = schedule.splits, model.epsilon, model.score_scale, target.capability
        self.kernel = build.kernel_for(model.shape, schedule.launch, *constants)
        self.patience = PATIENCE
        self._overlaps = target.capability >= OVERLAPS_FROM
        self._cache = cache.new_cache(model, context)
        self._table = table_of(schedule, model, self._cache)
        self._counters = self.state.new_zeros(schedule.counters, build.COUNTER_WORDS)

    def _fill_cache(self, tokens: Tensor) -> None:
        def keep(layer: int, keys: Tensor, values: Tensor) -> None:
            cache.store(self._cache[layer], keys, values)

        self._cache.zero_()
        self._prefill_into(tokens, self.model.dtype, keep)

    def forward(self) -> None:
        launch, is_persistent = self.schedule.launch, self.schedule.launch.runtime == PERSISTENT
        shared = self.arena, self._counters, self.state, self.turns, self.context, self.patience
        with current(self.model.device):
            if is_persistent:
                self._counters.zero_()
            for at, (begins, ends) in enumerate(itertools.pairwise(self._table.bounds)):
                self.kernel[self.schedule.queues,](
                    *(self._table.words, begins, ends, *shared),
                    num_warps=launch.warps + launch.loaders,
                    # Loaders read the position and the cache at once, so the last step must end.
                    overlaps=self._overlaps and at > 0,
                    cooperates=is_persistent,
                )

    def stepper(self, choose: Chooser) -> Callable[[], None]:
        step = super().stepper(choose)
        with current(self.model.device):
            graph = captured([step], self.model.device)

        def replay(_kept: object = step) -> None:
            """The graph holds only the addresses of the engine's and the chooser's tensors."""
            graph.replay()

        return replay

"""What the CPU's executor and the card's runtimes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target
from kernelwright.decode import plain
from kernelwright.decode.model import Model
from kernelwright.decode.schedule.step import LOGITS
from kernelwright.decode.schedule.tasks import Schedule
from kernelwright.decode.schedule.validator import certify
from kernelwright.decode.state import FAULT, POSITION, TOKEN, new_state, raise_on

Chooser = Callable[[Tensor, Tensor], object]  # from the logits, it advances the state


class Engine(ABC):
    """Runs a schedule over a cache of ``context`` positions. None is built for an unsafe one."""

    def __init__(self, model: Model, context: int, schedule: Schedule, target: Target) -> None:
        if schedule.shape != model.shape:
            raise BadInput(f"the schedule is for {schedule.shape}, and the model is {model.shape}")
        certify(schedule, target)
        self.model, self.context, self.schedule = model, context, schedule
        self.turns, self.state = model.turns(context), new_state(model.device)
        self.arena = torch.full((schedule.arena_size,), torch.nan, device=model.device).float()
        self.logits = self.arena[schedule.offsets[LOGITS] :][: model.shape.vocabulary]

    @abstractmethod
    def forward(self) -> None:
        """The state's token enters the cache at the state's position, and gives ``logits``."""

    @abstractmethod
    def _fill_cache(self, tokens: Tensor) -> None:
        """Everything else is forgotten."""

    def stepper(self, choose: Chooser) -> Callable[[], None]:
        """A whole step that needs nothing from the host. Making one may spoil the state."""

        def step() -> None:
            self.forward()
            choose(self.logits, self.state)

        return step

    def seek(self, token: int, position: int) -> None:
        if not 0 <= position < self.context:
            raise BadInput(f"position {position} is outside the context of {self.context}")
        self.state[TOKEN], self.state[POSITION] = self._checked([token])[0], position

    def _checked(self, tokens: Sequence[int]) -> Sequence[int]:
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self.model.shape.vocabulary:
            raise BadInput(f"there must be tokens, from 0 to {self.model.shape.vocabulary - 1}")
        return tokens

    @torch.no_grad()
    def prefill(self, tokens: Sequence[int]) -> None:
        """The last token is left to the next step, which then gives the first new one."""
        *earlier, last = self._checked(tokens)
        self.state.zero_()
        self.seek(last, len(earlier))
        with torch.autocast(self.model.device.type, enabled=False):
            self._fill_cache(torch.tensor(earlier, dtype=torch.long, device=self.model.device))

    def _prefill_into(
        self, tokens: Tensor, dtype: torch.dtype, keep: Callable[[int, Tensor, Tensor], None]
    ) -> None:
        if len(tokens):
            plain.stream_of(self.model, tokens, dtype, keep)

    def forced(self, tokens: Sequence[int], steps: int) -> Tensor:
        """The logits after each of the last ``steps`` tokens. Those before them are prefilled."""
        first, found = len(tokens) - steps, []
        self.prefill(tokens[: first + 1])
        for position in range(first, len(tokens)):
            self.seek(tokens[position], position)
            self.forward()
            found.append(self.logits.clone())
        raise_on(int(self.state[FAULT]))
        return torch.stack(found)

"""What is timed: a greedy step that feeds its token back on the device."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from kernelwright.decode.choosing import engine_for
from kernelwright.decode.engine import Engine
from kernelwright.decode.model import Model
from kernelwright.decode.sampling.sampler import Sampler
from kernelwright.decode.sampling.settings import Sampling
from kernelwright.decode.schedule.launch import RUNTIMES
from kernelwright.decode.state import FAULT, POSITION, TOKEN, raise_on

EXECUTOR = "executor"


class Contender(Protocol):
    step: Callable[[], None]
    logits: Tensor  # of the latest step, until the next

    def prefill(self, tokens: Sequence[int]) -> None:
        """The last token is left to the next step."""

    def seek(self, token: int, position: int) -> None:
        """The cache must hold all that came before."""

    def place(self) -> tuple[int, int]:
        """The next step's token and position."""


class Ours:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.logits = engine, engine.logits
        self._sampler = Sampler(Sampling(), engine.model.shape.vocabulary, engine.model.device)
        self.step = engine.stepper(self._sampler)

    def prefill(self, tokens: Sequence[int]) -> None:
        self.engine.prefill(tokens)
        self._sampler.start(tokens, seed=0)

    def seek(self, token: int, position: int) -> None:
        self.engine.seek(token, position)

    def place(self) -> tuple[int, int]:
        state = self.engine.state.tolist()
        raise_on(state[FAULT])
        return state[TOKEN], state[POSITION]


def runtimes_of(model: Model, length: int) -> dict[str, Ours]:
    """The first is the one that a user gets."""
    default = engine_for(model, length)
    if model.device.type != "cuda":
        return {EXECUTOR: Ours(default)}
    engines = {default.schedule.launch.runtime: default}
    engines |= {each: engine_for(model, length, each) for each in RUNTIMES if each not in engines}
    return {runtime: Ours(engine) for runtime, engine in engines.items()}

"""How tokens are chosen. The names and meanings are those of transformers."""

import sys
from dataclasses import dataclass

from kernelwright.base.errors import BadInput

COLDEST = 1e-6  # a temperature up to this one is greedy
LARGEST_FACTOR = 1e6  # so that a temperature, a penalty and their inverses all suit float32
LONGEST_WINDOW = 4096  # one program holds it in registers


def check_number(name: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise BadInput(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")


def check_integer(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise BadInput(f"{name} must be an integer from {least} to {most}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class ReSET:
    """A low temperature where the model is sure, and a high one where it is not."""

    threshold: float  # of the entropy, in nats
    low: float = 0.1
    high: float = 1.0
    window: int = 32

    def __post_init__(self) -> None:
        check_number("ReSET's threshold", self.threshold, 0, LARGEST_FACTOR)
        check_number("ReSET's high temperature", self.high, 0, LARGEST_FACTOR)
        check_number("ReSET's low temperature", self.low, 0, self.high)
        check_integer("ReSET's window", self.window, 1, LONGEST_WINDOW)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in the order: repetition penalty, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0  # zero is greedy
    top_k: int = 0  # zero keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    reset: ReSET | None = None  # takes the place of `temperature`

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, LARGEST_FACTOR)
        check_integer("top_k", self.top_k, 0, sys.maxsize)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        penalty = self.repetition_penalty
        check_number("repetition_penalty", penalty, 1 / LARGEST_FACTOR, LARGEST_FACTOR)
        if self.reset is not None and not isinstance(self.reset, ReSET):
            raise BadInput(f"reset must be a ReSET or None, not {self.reset!r}")

    @property
    def temperatures(self) -> tuple[float, ...]:
        """The one in use, or ReSET's low and high."""
        return (self.reset.low, self.reset.high) if self.reset else (self.temperature,)

    @property
    def is_greedy(self) -> bool:
        return max(self.temperatures) <= COLDEST

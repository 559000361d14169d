"""Which model to ask, and which parts of the loop are on."""

import math
import os
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import urlsplit

from kernelwright.base.errors import BadInput

TRITON, CUDA, CPP = LANGUAGES = "triton", "cuda", "cpp"
DEBUG, STATIC, PROFILE = CHANNELS = "debug", "static", "profile"
URL_VARIABLE = "OPENAI_BASE_URL"


@dataclass(frozen=True)
class Switches:
    channels: tuple[str, ...] = CHANNELS  # the feedback that is shown
    summarized: tuple[str, ...] = ()  # those of them that the model first condenses
    analyst: bool = False
    skills: Literal["off", "bm25", "reranked"] = "off"
    learns: bool = False  # skills, from a run that has improved
    directions: bool = False
    parents: Literal["start", "best", "puct"] = "best"
    repairs: int = 3  # in a row, before the loop returns to a correct kernel
    children: int = 1
    measured: int = 1  # of the children; with fewer than all, forecasts choose them
    trials: int = 12  # of a correct kernel's parameters


_KFORGE = Switches(analyst=True)
PRESETS = {
    "guided": replace(_KFORGE, skills="bm25", directions=True),
    "best-of-n": Switches(channels=(), parents="start", repairs=0),
    "kforge": _KFORGE,
    "davinci": Switches(skills="reranked", learns=True),
    "htam": Switches(skills="bm25", directions=True),
    "forecast": Switches(parents="puct", children=8, measured=2),
}


@dataclass(frozen=True)
class LLM:
    """A model behind an OpenAI-compatible endpoint, and what it may spend.

    The key is read from ``KERNELWRIGHT_LLM_KEY``, or else from ``OPENAI_API_KEY``.
    """

    model: str
    url: str | None = None  # by default, OPENAI_BASE_URL
    preset: str = "guided"
    language: str | None = None  # by default Triton on a card, and C++ on the CPU
    regions: int = 3
    rounds: int = 8  # for each region
    max_tokens: int = 1_000_000  # of all prompts and replies
    max_cost: float | None = None
    prices: tuple[float, float] | None = None  # of a million tokens of prompt, and of reply
    reply_tokens: int = 8192
    timeout: float = 600.0  # seconds for one reply

    def __post_init__(self) -> None:
        if not (isinstance(self.model, str) and self.model.strip()):
            raise BadInput(f"llm must name a model, not {self.model!r}")
        for name, known in (("preset", (*PRESETS,)), ("language", (None, *LANGUAGES))):
            if (given := getattr(self, name)) not in known:
                raise BadInput(
                    f"{name} must be one of {', '.join(filter(None, known))}, not {given!r}"
                )
        for name in ("regions", "rounds", "max_tokens", "reply_tokens"):
            if type(given := getattr(self, name)) is not int or given < 1:
                raise BadInput(f"{name} must be a whole number from 1 up, not {given!r}")
        if self.prices is not None:
            if not (isinstance(self.prices, tuple | list) and len(self.prices) == 2):
                raise BadInput("prices must be two numbers: for prompts, and for replies")
            object.__setattr__(self, "prices", tuple(self.prices))
        for amount in (self.timeout, self.max_cost or 0, *(self.prices or ())):
            if type(amount) not in (int, float) or not 0 <= amount < math.inf:
                raise BadInput(f"a timeout, cost or price must be from 0 up, not {amount!r}")
        if self.max_cost is not None and self.prices is None:
            raise BadInput("max_cost needs prices, which an endpoint does not tell")
        object.__setattr__(self, "url", _checked_url(self.url or os.environ.get(URL_VARIABLE)))

    @property
    def switches(self) -> Switches:
        return PRESETS[self.preset]


def _checked_url(url: object) -> str:
    """It appears in messages and reports, so it may hold no secret and is not repeated here."""
    if not url:
        raise BadInput(f"llm needs its endpoint: give a url, or set {URL_VARIABLE}")
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or parts.username or parts.password or parts.query:
        raise BadInput("the url must be like http://localhost:8000/v1, with no login and no query")
    return parts.geturl()


def as_llm(given: object) -> LLM:
    if not isinstance(given, LLM | str):
        raise BadInput(f"llm must be a model's name or a kw.LLM, not a {type(given).__name__}")
    return given if isinstance(given, LLM) else LLM(given)

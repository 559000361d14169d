"""The model chooses which drafts are worth the device's time. A forecast is never a result."""

import bisect
import math
import random
import re
from dataclasses import asdict, dataclass, replace
from typing import Literal

from kernelwright.agents import prompts
from kernelwright.agents.chat import Reply, after_reasoning
from kernelwright.agents.ledger import Attempt
from kernelwright.agents.loop import Loop
from kernelwright.agents.task import Task

EDGES = 0.25, 0.5, 0.71, 1.0, 1.41, 2.0, 4.0  # of the speedup; a bin includes its upper edge
BINS = len(EDGES) + 1
LEAST_CONFIDENCE, AUDITED_SHARE = 0.5, 0.1
_BIN_NAMES = ", ".join([*(f"up to {edge:g}" for edge in EDGES), f"over {EDGES[-1]:g}"])
FORECASTER = (
    "You forecast the speedup of a new kernel: the present kernel's time divided by the new one's. "
    "Assume that the new one is correct, and that its declared parameters will be tuned. "
    f"The {BINS} bins are: {_BIN_NAMES}. Each starts above the one before. "
    f"After any reasoning, end with one line: a list of the {BINS} probabilities in square "
    "brackets, or the word DEFER if only a measurement can tell."
)

Answer = Literal["sure", "unsure", "deferred", "unparsable"]
Decision = Literal["shortlisted", "audited", "rejected"]


@dataclass(frozen=True)
class Forecast:
    """What was measured is in the attempt's record, and never here."""

    attempt: str
    batch: str  # the same for drafts that competed with each other
    model: str
    parent_ms: float
    tokens: int
    answer: Answer
    probabilities: list[float]  # empty if there is no forecast
    raw_sum: float
    decision: Decision = "rejected"

    @property
    def expected_bin(self) -> float:
        return sum(at * share for at, share in enumerate(self.probabilities))


def bin_of(speedup: float) -> int:
    """From 0."""
    return bisect.bisect_left(EDGES, speedup)


def _conclusion(reply: Reply) -> str:
    """What a cut-off reply ends with is a passing thought."""
    return "" if reply.is_cut_off else after_reasoning(reply.text)


def final_numbers(reply: Reply, count: int) -> list[float] | None:
    """The reply's last list, if that is of so many finite numbers."""
    lists = re.findall(r"\[([^\[\]]*)\]", _conclusion(reply))
    try:
        numbers = [float(each) for each in lists[-1].split(",")] if lists else []
    except ValueError:
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None


def forecast_in(reply: Reply) -> tuple[Answer, list[float], float]:
    """With the probabilities, if there are any, and what they summed to as given."""
    if re.findall(r"\w+", _conclusion(reply).lower())[-1:] == ["defer"]:
        return "deferred", [], 0.0
    numbers = final_numbers(reply, BINS)
    if not numbers or min(numbers) < 0 or not 0 < (total := sum(numbers)) < math.inf:
        return "unparsable", [], 0.0
    shares = [each / total for each in numbers]
    # Rounded, since 0.5 among numbers that sum to 1.0000000000000002 is still a half.
    return "sure" if round(max(shares), 9) >= LEAST_CONFIDENCE else "unsure", shares, total


def question(task: Task, parent: Attempt, draft: Attempt) -> str:
    return prompts.joined(
        prompts.task_text(task),
        f"The present kernel takes {parent.ms:.4g} ms:\n{prompts.fenced(parent.source, 'python')}",
        f"The new kernel:\n{prompts.fenced(draft.source, 'python')}",
    )


def _by_priority(forecasts: list[Forecast]) -> list[Forecast]:
    """Doubts go to the device first, but do not crowd out the best forecast of a gain."""
    sure = sorted((f for f in forecasts if f.answer == "sure"), key=lambda f: -f.expected_bin)
    doubts = sorted(
        (f for f in forecasts if f.answer != "sure"),
        key=lambda f: -f.expected_bin if f.probabilities else -bin_of(1.0),
    )
    leading = [f for f in sure[:1] if f.expected_bin > bin_of(1.0)]
    return leading + doubts + sure[len(leading) :]


def is_audited(attempt: str) -> bool:
    """By its id alone, so the draw knows nothing of the forecast, and a resumed run repeats it."""
    return random.Random(attempt).random() < AUDITED_SHARE


def shortlist(loop: Loop, parent: Attempt, drafts: list[Attempt], keep: int) -> list[Attempt]:
    """``keep`` drafts to measure, and beyond those a random share of the rejects."""
    if not parent.ms:
        return drafts[:keep]
    forecasts = []
    for draft in drafts:
        label = f"{draft.id.removeprefix(f'{loop.run}/')}/forecast"
        reply = loop.aside("forecaster", FORECASTER, question(loop.task, parent, draft), label)
        whose = draft.id, drafts[0].id, loop.model
        forecasts.append(Forecast(*whose, parent.ms, reply.tokens, *forecast_in(reply)))
    measured = set()
    for rank, forecast in enumerate(_by_priority(forecasts)):
        if rank < keep or is_audited(forecast.attempt):
            forecast = replace(forecast, decision="shortlisted" if rank < keep else "audited")
            measured.add(forecast.attempt)
        loop.ledger.store.put("forecasts", forecast.attempt, loop.task.id, asdict(forecast))
    return [draft for draft in drafts if draft.id in measured]

"""The record of every call, and the caps on their sum."""

import time
import uuid
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple

from kernelwright.agents.chat import CapReached
from kernelwright.agents.settings import LLM
from kernelwright.base.store import Store


class Spent(NamedTuple):
    calls: int
    tokens: int
    cost: float | None  # None without prices


class Tokens(NamedTuple):
    prompt: int
    reply: int


@dataclass
class Call:
    """One question, with all the requests that it took."""

    label: str
    role: str
    model: str
    system: str
    prompt: str
    temperature: float | None
    reply_limit: int
    outcome: Literal["answered", "too_long", "failed", "unfinished"] = "unfinished"
    error: str = ""
    reply: str = ""
    finish_reason: str = ""
    answered_by: str = ""  # the endpoint's name for its model
    requests: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    estimated_tokens: int = 0  # those of them that are upper bounds, for want of a count
    cost: float | None = None
    seconds: float = 0.0
    time: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # a failed label is asked again

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens


class Account:
    def __init__(self, llm: LLM) -> None:
        self.llm, self.store = llm, Store("")
        self._calls: dict[str, Call] = {}
        self._runs: set[str] = set()

    def resume(self, run: str) -> None:
        if run not in self._runs:
            self._runs.add(run)
            self._calls |= {each["id"]: Call(**each) for each in self.store.records("calls", run)}

    def settled(self, label: str) -> Call | None:
        """An earlier call that asking again would not change."""
        same = (call for call in self._calls.values() if call.label == label)
        return next((call for call in same if call.outcome in ("answered", "too_long")), None)

    def _cost(self, prompt: int, reply: int) -> float | None:
        prices = self.llm.prices
        return (prompt * prices[0] + reply * prices[1]) / 1e6 if prices else None

    @property
    def spent(self) -> Spent:
        """At today's prices, since an earlier run may have had none."""
        prompt = sum(call.prompt_tokens for call in self._calls.values())
        reply = sum(call.reply_tokens for call in self._calls.values())
        return Spent(len(self._calls), prompt + reply, self._cost(prompt, reply))

    def keep(self, call: Call) -> None:
        call.cost = self._cost(call.prompt_tokens, call.reply_tokens)
        call.seconds = time.time() - call.time
        self._calls[call.id] = call
        self.store.put("calls", call.id, call.label.partition("/")[0], asdict(call))

    def reserve(self, call: Call, most: Tokens) -> None:
        """Stored before the request leaves, so that one which is never answered still counts."""
        spent, cost = self.spent, self._cost(*most) or 0.0
        if spent.tokens + sum(most) > self.llm.max_tokens:
            raise CapReached(
                f"another call could take {sum(most):,} tokens, "
                f"and {spent.tokens:,} of the cap of {self.llm.max_tokens:,} are spent"
            )
        if self.llm.max_cost is not None and (spent.cost or 0.0) + cost > self.llm.max_cost:
            raise CapReached(
                f"another call could cost {cost:.4g}, "
                f"and {spent.cost:.4g} of the cap of {self.llm.max_cost:g} is spent"
            )
        call.requests += 1
        call.prompt_tokens += most.prompt
        call.reply_tokens += most.reply
        call.estimated_tokens += sum(most)
        self.keep(call)

    def correct(self, call: Call, reserved: Tokens, used: Tokens) -> None:
        call.prompt_tokens += used.prompt - reserved.prompt
        call.reply_tokens += used.reply - reserved.reply
        call.estimated_tokens -= sum(reserved)
        self.keep(call)

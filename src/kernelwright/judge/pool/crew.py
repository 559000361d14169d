"""The workers of one of the pool's stages, and how a job gets hold of one."""

import collections
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from kernelwright.judge.client import JudgeFailure
from kernelwright.judge.workers import START_SECONDS, WorkerStopped

POLL_SECONDS = 0.1


class Station(Protocol):
    def start(self) -> None:
        """Ahead of need, and without waiting."""

    def is_ready(self) -> bool:
        """May wait briefly. Raises JudgeFailure if it will never be."""

    def close(self) -> None:
        """Any thread may call this. Work under way raises, and the next job starts afresh."""


Member = TypeVar("Member", bound=Station)


@dataclass(eq=False)
class Batch:
    """The jobs of one call to ``Pool.run``, which are given up together."""

    abandoned: bool = False
    stations: set[Station] = field(default_factory=set)  # those that are working for it

    def wait(self, condition: threading.Condition) -> None:
        condition.wait(POLL_SECONDS)
        self.raise_if_abandoned()

    def raise_if_abandoned(self) -> None:
        if self.abandoned:
            raise WorkerStopped("the pool was closed")


class Crew(Generic[Member]):
    def __init__(self, members: Iterable[Member]) -> None:
        self.members = list(members)
        self._idle = collections.deque(self.members)
        self._changed = threading.Condition()
        self._working = 0
        self._why_empty = ""

    @contextmanager
    def borrowed(self, batch: Batch) -> Iterator[Member]:
        member = self._take(batch)
        batch.stations.add(member)
        try:
            batch.raise_if_abandoned()
            yield member
        finally:
            batch.stations.discard(member)
            with self._changed:
                self._working -= 1
                self._idle.appendleft(member)  # first again, so that few need ever start
                self._changed.notify()

    def _take(self, batch: Batch) -> Member:
        """A member on a lost node is passed over here, so that it costs no job an attempt."""
        hopeful_since = time.monotonic()
        while True:
            batch.raise_if_abandoned()
            with self._changed:
                while self.members and not self._idle:
                    batch.wait(self._changed)
                    if self._working:
                        hopeful_since = time.monotonic()
                if not self.members:
                    raise JudgeFailure(f"the pool has no worker left: {self._why_empty}")
                member = self._idle.popleft()
            try:
                if member.is_ready():
                    with self._changed:
                        self._working += 1
                    return member
                if self._working:
                    hopeful_since = time.monotonic()
                elif time.monotonic() - hopeful_since > START_SECONDS:
                    raise JudgeFailure(f"none could be started within {START_SECONDS} s")
            except JudgeFailure as error:
                member.close()
                with self._changed:
                    self.members.remove(member)
                    self._why_empty = str(error)
            else:
                with self._changed:
                    self._idle.append(member)

    def close(self) -> None:
        for member in list(self.members):
            member.close()


class Turns:
    """Where the CPU is the device, compilers must not run while anything is timed.

    All that has been compiled is timed first, and then all that has waited compiles at once.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._counts: collections.Counter[str] = collections.Counter()

    @contextmanager
    def compiling(self, batch: Batch) -> Iterator[None]:
        with self._changed:
            while self._counts["timing"]:
                batch.wait(self._changed)
            self._counts["compiling"] += 1
        try:
            yield
        finally:
            self._leave("compiling")

    @contextmanager
    def timing(self, batch: Batch) -> Iterator[None]:
        try:
            with self._changed:
                self._counts["timing"] += 1
                while self._counts["compiling"]:
                    batch.wait(self._changed)
            yield
        finally:
            self._leave("timing")

    def _leave(self, turn: str) -> None:
        with self._changed:
            self._counts[turn] -= 1
            self._changed.notify_all()

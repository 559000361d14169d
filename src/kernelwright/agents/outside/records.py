"""What one step leaves for the next. It is all in the store, so each may be a new process."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernelwright.agents.ledger import Ledger
from kernelwright.base.errors import BadInput

Record = TypeVar("Record")


@dataclass(frozen=True)
class Profiled:
    """Kept by its ``path``."""

    name: str
    path: str  # of the problem file, which is ours for a named model or an archive
    files: dict[str, str]  # those that must not change, with their checksums
    device: str
    tf32: bool | None
    options: dict[str, Any]
    tasks: list[str]
    time: float


@dataclass(frozen=True)
class Handout:
    """What was last offered for a task. Kept by the task's id."""

    parent: str
    language: str
    skills: list[str]
    round: int  # the last one before it


def keep(ledger: Ledger, key: str, record: Any) -> None:
    kind = type(record).__name__
    ledger.store.put("outside", f"{kind}/{key}", kind, asdict(record))


def kept(ledger: Ledger, key: str, kind: type[Record]) -> Record | None:
    found = ledger.store.get("outside", f"{kind.__name__}/{key}")
    return kind(**found) if found else None


def profiled(ledger: Ledger, problem: str | None = None) -> Profiled:
    """The latest, of those with this name or file if one is given."""
    known = [Profiled(**each) for each in ledger.store.records("outside", Profiled.__name__)]
    if not known:
        raise BadInput(f"nothing has been profiled in {ledger.store.path}; run profile first")
    path = problem and str(Path(problem).resolve())
    meant = [each for each in known if problem in (None, each.name) or path in each.files]
    if not meant:
        names = ", ".join(sorted({each.name for each in known}))
        raise BadInput(f"{problem} has not been profiled; these have: {names}")
    return max(meant, key=lambda each: each.time)

"""One piece of advice, where it applies, and the evidence for it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

from kernelwright.agents.directions import DIRECTIONS
from kernelwright.agents.settings import LANGUAGES
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput

Status = Literal["starter", "proposed", "verified", "transferable", "retired"]
NO_REQUIREMENT = "No requirement."


@dataclass(frozen=True)
class Scope:
    """What is empty admits any."""

    operations: tuple[str, ...] = ()  # the task needs one of them; * is a wildcard
    languages: tuple[str, ...] = ()
    least_capability: int = 0
    most_capability: int | None = None
    dtypes: tuple[str, ...] = ()  # an input needs one of them

    def admits_language(self, language: str | None) -> bool:
        return language is None or not self.languages or language in self.languages

    def admits_task(self, task: Task) -> bool:
        operations, dtypes = self.operations or ("*",), {s.dtype for s in task.inputs.values()}
        most = task.capability if self.most_capability is None else self.most_capability
        return (
            any(fnmatchcase(name, each) for name in task.operations or [""] for each in operations)
            and self.least_capability <= task.capability <= most
            and (not self.dtypes or not dtypes.isdisjoint(self.dtypes))
        )

    def __str__(self) -> str:
        parts = [", ".join(each) for each in (self.languages, self.operations, self.dtypes) if each]
        parts += [f"from sm_{self.least_capability}"] * bool(self.least_capability)
        parts += [f"up to sm_{self.most_capability}"] * (self.most_capability is not None)
        return "; ".join(parts) or "any"


@dataclass(frozen=True)
class Preconditions:
    """Each says what breaks without it. They are prose, which the writer checks."""

    data_types: str = NO_REQUIREMENT
    layout: str = NO_REQUIREMENT
    storage: str = NO_REQUIREMENT
    pipeline: str = NO_REQUIREMENT  # the order of loads, arithmetic and stores
    hardware: str = NO_REQUIREMENT


CATEGORIES = [each.name for each in fields(Preconditions)]


@dataclass(frozen=True)
class Effect:
    speedup: float  # the time without the skill over the time with it
    card: str


@dataclass(frozen=True, kw_only=True)
class Skill:
    name: str
    description: str
    direction: str
    body: str
    tags: tuple[str, ...] = ()
    scope: Scope = Scope()
    preconditions: Preconditions = Preconditions()
    status: Status = "proposed"
    provenance: str = ""
    effect: Effect | None = None  # None if it has not been measured
    attempts: tuple[str, ...] = ()  # the ids of those behind it
    prerequisites: tuple[str, ...] = ()  # names of skills
    version: int = 1
    confirmed_on: tuple[str, ...] = ()  # the ids of tasks where the verifier found its gain
    failed_on: tuple[str, ...] = ()  # and of those where it did not

    def __post_init__(self) -> None:
        for what, given, known in (
            ("direction", [self.direction], [*DIRECTIONS]),
            ("status", [self.status], get_args(Status)),
            ("language", self.scope.languages, LANGUAGES),
        ):
            if any(each not in known for each in given):
                raise BadInput(f"the {what} of {self.name!r} must be one of {', '.join(known)}")

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Skill":
        """The inverse of ``asdict``."""
        parts: dict[str, Any] = {
            "scope": Scope(**_frozen(fields.get("scope", {}))),
            "preconditions": Preconditions(**fields.get("preconditions", {})),
            "effect": Effect(**fields["effect"]) if fields.get("effect") else None,
        }
        return cls(**_frozen(fields) | parts)

    @property
    def is_usable(self) -> bool:
        return self.status not in ("proposed", "retired")

    @property
    def text(self) -> str:
        """What a writer reads. It leaves out the evidence, so it is the same before and after."""
        needs = [
            f"- {category.replace('_', ' ').capitalize()}: {said}"
            for category, said in asdict(self.preconditions).items()
            if said != NO_REQUIREMENT
        ]
        needs += [f"- First: {', '.join(self.prerequisites)}"] * bool(self.prerequisites)
        head = [f"## {self.name}", self.description, *["It needs:"] * bool(needs), *needs]
        return "\n".join([*head, "", self.body])

    def applies_to(self, task: Task, language: str | None) -> bool:
        return self.scope.admits_language(language) and self.scope.admits_task(task)


def _frozen(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}

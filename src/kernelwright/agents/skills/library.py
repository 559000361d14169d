"""The shipped skills and the learned ones, as one collection."""

from dataclasses import asdict, replace

from kernelwright.agents.directions import check_direction
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.skills.retrieval import are_alike, matching
from kernelwright.agents.skills.shipped import shipped
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest

_EVIDENCE = "status", "effect", "attempts", "confirmed_on", "failed_on"


def united(*lists: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each for items in lists for each in items))


def _merged(old: Skill, new: Skill) -> Skill:
    """The older text stays, unless only the newer one is confirmed."""
    kept = replace(new, name=old.name) if old.status == "proposed" and new.is_usable else old
    operations = old.scope.operations, new.scope.operations
    merged = replace(
        kept,
        scope=replace(kept.scope, operations=united(*operations) if all(operations) else ()),
        tags=united(old.tags, new.tags),
        attempts=united(old.attempts, new.attempts),
        version=old.version,
    )
    return old if merged == old else replace(merged, version=old.version + 1)


class Library:
    def __init__(self, ledger: Ledger) -> None:
        self._store = ledger.store

    def all(self) -> list[Skill]:
        """The shipped ones first. For those, the store holds only this machine's evidence."""
        found = dict(shipped())
        for stored in map(Skill.from_json, self._store.records("skills")):
            if (ours := found.setdefault(stored.name, stored)).body == stored.body:
                found[ours.name] = replace(ours, **{e: getattr(stored, e) for e in _EVIDENCE})
        return [*found.values()]

    def usable(self) -> list[Skill]:
        return [each for each in self.all() if each.is_usable]

    def named(self, name: str) -> Skill:
        if found := next((each for each in self.all() if each.name == name), None):
            return found
        raise BadInput(f"there is no skill {name!r}")

    def twin(self, skill: Skill) -> Skill | None:
        """Itself as the library has it, or else a near-duplicate."""
        known = sorted(self.all(), key=lambda each: each.name != skill.name)
        return next((each for each in known if are_alike(each, skill)), None)

    def add(self, skill: Skill) -> Skill:
        """It comes back as it is kept: perhaps merged, or under another name."""
        if twin := self.twin(skill):
            return twin if twin.name in shipped() else self.update(_merged(twin, skill))
        if any(each.name == skill.name for each in self.all()):
            skill = replace(skill, name=f"{skill.name}-{digest(skill.body)[:6]}")
        return self.update(skill)

    def update(self, skill: Skill) -> Skill:
        self._store.put("skills", skill.name, skill.direction, asdict(skill))
        return skill

    def search(
        self,
        query: str,
        task: Task | None = None,
        language: str | None = None,
        direction: str | None = None,
        most: int = 20,
    ) -> list[Skill]:
        """The usable skills in scope that share a word with the query, the best first."""
        check_direction(direction)
        return [
            each
            for each in matching(query, self.usable())
            if each.scope.admits_language(language)
            and (task is None or each.scope.admits_task(task))
            and direction in (None, each.direction)
        ][: max(most, 0)]

"""The skills of one run. They are its own, so that a checkpoint can hold them with the weights."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from kernelwright.agents.ledger import Evaluation, Ledger
from kernelwright.agents.settings import TRITON
from kernelwright.agents.skills import selection
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.retrieval import are_alike, matching
from kernelwright.agents.skills.shipped import shipped
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.base.files import digest
from kernelwright.training.config import DaVinci
from kernelwright.training.folder import FORMAT, read_json, write_json

SKILLS = "skills.json"
OFFERED_BLINDLY = 30  # if no word matches


class Skills:
    def __init__(self, skills: Sequence[Skill]) -> None:
        self.all = [*skills]  # it only grows, so its length is its version

    @classmethod
    def starting(cls, config: DaVinci) -> "Skills":
        """The config's, or those that the model was trained with, or else the shipped ones."""
        path = config.skills or Path(config.model, SKILLS)
        if not (config.skills or path.exists()):
            return cls([*shipped().values()])
        found: dict[str, Skill] = {}
        for record in read_json(path).records("skills").values():
            for key in ("name", "description", "direction", "body"):
                record.get(key, str)
            skill = record.built(Skill)
            if found.setdefault(skill.name, skill) is not skill:
                raise record.refuse("name", "is taken")
        return cls([*found.values()])

    def shortlist(self, task: Task, rng: random.Random) -> list[Skill]:
        in_scope = [each for each in self.all if each.applies_to(task, TRITON)]
        found = matching(selection.query_for(task, Evaluation("correct")), in_scope)
        blind = rng.sample(in_scope, min(len(in_scope), OFFERED_BLINDLY))
        return found[: selection.SHORTLIST] or blind

    def is_new(self, skill: Skill) -> bool:
        return not any(are_alike(each, skill) for each in self.all)

    def add(self, skill: Skill) -> None:
        if self.is_new(skill):
            is_taken = any(each.name == skill.name for each in self.all)
            name = f"{skill.name}-{digest(skill.body)[:6]}" if is_taken else skill.name
            self.all.append(replace(skill, name=name))

    def save(self, folder: Path) -> None:
        """Those with a measured gain also go to the store, where the agents look for skills."""
        write_json(folder / SKILLS, {"format": FORMAT, "skills": [*map(asdict, self.all)]})
        for skill in (each for each in self.all if each.effect and each.name not in shipped()):
            Library(Ledger()).add(skill)

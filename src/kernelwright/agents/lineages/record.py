"""What either walk leaves: a chain of kernels from the fastest down, and the cards between them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from kernelwright.agents.skills.shipped import CARDS as SHIPPED
from kernelwright.agents.skills.skill import Effect, Skill
from kernelwright.base.files import home, write_atomically
from kernelwright.base.records import read_record
from kernelwright.optimizer.criteria import LEAST_GAIN

FORMAT = 1
Evidence = Literal["measured", "interpreted", "compiled"]


@dataclass(frozen=True)
class Rung:
    kernel: str  # a schedule, or the id of an attempt
    evidence: Evidence
    ms: float | None = None
    skill: str | None = None  # the card that leads here from the next one


def effect_between(simpler: Rung, optimized: Rung, card: str) -> Effect | None:
    return Effect(simpler.ms / optimized.ms, card) if simpler.ms and optimized.ms else None


def is_gain(effect: Effect | None) -> bool:
    return effect is not None and effect.speedup > LEAST_GAIN


@dataclass(frozen=True)
class Lineage:
    name: str
    region: str  # in words
    card: str
    chain: tuple[Rung, ...]
    skills: tuple[Skill, ...]  # forwards, from the plainest kernel
    ended: str  # why the walk went no further

    @property
    def evidence(self) -> Evidence:
        return "measured" if all(rung.ms for rung in self.chain) else "compiled"

    @property
    def speedup(self) -> float | None:
        """Of the whole chain."""
        effect = effect_between(self.chain[-1], self.chain[0], self.card)
        return effect.speedup if effect else None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "evidence": self.evidence, **asdict(self)}

    def write(self, folder: Path) -> None:
        text = json.dumps(self.to_json(), indent=1) + "\n"
        write_atomically({folder / f"{self.name}.json": text})

    @classmethod
    def read(cls, path: Path) -> "Lineage":
        record = read_record(path)
        record.check_format(FORMAT)
        lineage = record.built(cls)
        if not lineage.chain:
            raise record.refuse("chain", "is empty")
        return lineage

    @property
    def headline(self) -> str:
        whole = f"{self.speedup:.2f}x in all" if self.speedup else "not timed"
        offered = sum(skill.is_usable for skill in self.skills)
        return f"{self.name}: {len(self.skills)} cards, {offered} offered; {whole} ({self.card})"

    def __str__(self) -> str:
        lines, skills = [self.headline, f"  {self.region}"], {s.name: s for s in self.skills}
        for rung in reversed(self.chain):
            if skill := skills.get(rung.skill or ""):
                effect = f"{skill.effect.speedup:.2f}x" if skill.effect else "not measured"
                lines.append(
                    f"    + {skill.name}: {effect}{', not offered' * (not skill.is_usable)}"
                )
            lines.append(f"  {rung.kernel}: {f'{rung.ms:.4g} ms' if rung.ms else rung.evidence}")
        return "\n".join([*lines, f"  The walk ended since {self.ended}."])


def stored_folder() -> Path:
    return home() / "lineages"


def lineages_in(folder: Path) -> list[Lineage]:
    return [Lineage.read(path) for path in sorted(folder.glob("*.json"))]


def known_lineages() -> dict[str, list[Lineage]]:
    return {"shipped": lineages_in(SHIPPED), "stored": lineages_in(stored_folder())}

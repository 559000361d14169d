"""Problem files for real architectures with random weights. Each reads its sizes from ``SIZE``."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelwright.base.files import home, write_atomically


@dataclass(frozen=True)
class Network:
    name: str
    file: str  # from this folder
    size: Mapping[str, object] = field(default_factory=dict)  # replaces entries of its SIZE

    def written(self) -> Path:
        """The problem file. Its text is the same on every machine, and so is its row's key."""
        source = (Path(__file__).parent / f"{self.file}.py").read_text(encoding="utf-8")
        path = home() / "problems" / f"{self.name}.py"
        write_atomically({path: f"{source}\n\nSIZE |= {dict(self.size)!r}\n"})
        return path

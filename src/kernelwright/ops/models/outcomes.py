"""What a conversion did with each layer."""

import re
from dataclasses import dataclass

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a name that is a number


@dataclass(frozen=True)
class Outcome:
    format: str | None  # None if the layer stays as it was
    note: str = ""  # why it does, or what to know about the new one
    group_size: int | None = None  # in INT4
    rotated: bool = False
    smoothed: bool = False
    error: float | None = None  # the outputs' RMS error over their RMS, for examples of unit length

    def __str__(self) -> str:
        scales = {None: "", -1: "scales per channel"}.get(
            self.group_size, f"groups of {self.group_size}"
        )
        traits = self.format or "unchanged", scales, "rotated" * self.rotated
        text = ", ".join(filter(None, (*traits, "smoothed" * self.smoothed)))
        return f"{text}: {self.note}" if self.note else text


class Outcomes(dict[str, Outcome]):
    """By the layer's name. As text, layers that fared alike share a line."""

    def __str__(self) -> str:
        alike: dict[str, list[str]] = {}
        for name, outcome in self.items():
            alike.setdefault(str(outcome), []).append(name)
        converted = sum(outcome.format is not None for outcome in self.values())
        lines = [f"Converted {converted} of {len(self)} nn.Linear layers."]
        for text, names in alike.items():
            shown = [_INDEX.sub("*", name) for name in names] if len(names) > 3 else names
            lines.append(f"{len(names):5} {text} ({', '.join(dict.fromkeys(shown))})")
        return "\n".join(lines)

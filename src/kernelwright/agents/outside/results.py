"""What the steps answer. The fields are the JSON, and ``str`` is the text."""

from dataclasses import dataclass

from kernelwright.agents import prompts
from kernelwright.optimizer.report import table


@dataclass(frozen=True)
class Standing:
    """Times are of one use, apart from ``spare_ms``."""

    task: str
    region: str
    operations: list[str]
    uses: int
    rival: str
    rival_ms: float
    ms: float  # the rival's, or a written kernel's if that is faster
    floor_ms: float
    spare_ms: float  # what reaching the floor would save a call of the model
    misses: int  # submissions since the last that improved on it


@dataclass(frozen=True)
class Profile:
    problem: str
    device: str
    tasks: list[Standing]

    def __str__(self) -> str:
        head = f"{self.problem} on {self.device}"
        if not self.tasks:
            return f"{head}: no region that a written kernel can replace is far from its floor"
        rows = [
            (
                f"{each.task}  {each.region}",
                *(f"{n:.4g}" for n in (each.ms, each.floor_ms, each.uses, each.spare_ms)),
            )
            for each in self.tasks
        ]
        lines = table([("task", "ms", "floor", "uses", "could save"), *rows])
        rivals = "rival", *(each.rival for each in self.tasks)
        return "\n".join([head, "", *map("  ".join, zip(lines, rivals, strict=True))])


@dataclass(frozen=True)
class Assignment:
    standing: Standing
    language: str
    direction: str
    skills: list[str]
    prompt: str
    kernel: str  # the source to start from, which the prompt quotes

    def __str__(self) -> str:
        task = self.standing
        return prompts.joined(
            f"Task {task.task} ({task.region}), in {self.language}.",
            self.prompt,
            f"Submit the module to task {task.task}, and name the direction that you took. "
            f"The one above is {self.direction}.",
        )


@dataclass(frozen=True)
class SkillText:
    name: str
    text: str


@dataclass(frozen=True)
class Skills:
    skills: list[SkillText]

    def __str__(self) -> str:
        return prompts.joined(*(each.text for each in self.skills)) or "No skill matches."


@dataclass(frozen=True)
class Rematch:
    """A kernel and the rival, timed in turns in a new process."""

    ms: float
    speedup: float
    speedup_interval: list[float]
    is_gain: bool


@dataclass(frozen=True)
class Judgement:
    name: str
    attempt: str
    state: str
    reason: str
    feedback: dict[str, str]
    parameters: dict[str, int]
    ms: float | None
    speedup: float | None  # from the tuner's trials; only ``afresh`` can claim a gain
    afresh: Rematch | None
    is_best: bool  # of the written kernels
    is_from_record: bool

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.state}" + " (from the record)" * self.is_from_record]
        lines += [self.reason] * bool(self.reason)
        if self.ms:
            best = "; the best written kernel so far" * self.is_best
            lines += [f"In trials: {self.ms:.4g} ms, {self.speedup:.2f}x the rival's speed{best}"]
        if fresh := self.afresh:
            low, high = fresh.speedup_interval
            lines += [
                f"Afresh, beside the rival: {fresh.ms:.4g} ms, {fresh.speedup:.2f}x "
                f"({low:.2f} to {high:.2f}), which is {'a' if fresh.is_gain else 'no clear'} gain"
            ]
        if self.parameters:
            lines += ["Parameters: " + ", ".join(f"{k} = {v}" for k, v in self.parameters.items())]
        if self.state == "correct":  # otherwise the reason says it all
            lines += [f"Its {name} report:\n{text}" for name, text in self.feedback.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class Submission:
    standing: Standing
    kernels: list[Judgement]

    def __str__(self) -> str:
        task = self.standing
        head = f"Task {task.task}: the rival is {task.rival}, at {task.rival_ms:.4g} ms."
        return prompts.joined(head, *map(str, self.kernels))


@dataclass(frozen=True)
class WrittenKernel:
    task: str
    region: str
    attempt: str
    is_used: bool
    reason: str


@dataclass(frozen=True)
class Export:
    out: str
    summary: str
    verified: bool
    speedup: float | None  # of the whole model, over PyTorch's best mode
    written: list[WrittenKernel]  # the best of each task
    report: str

    def __str__(self) -> str:
        lines = [
            f"{'Used' if each.is_used else 'Not used'}: the written kernel for task {each.task} "
            f"({each.region}), since {each.reason}"
            for each in self.written
        ]
        wrote = f"Wrote model_new.py, report.json and report.html to {self.out}"
        return "\n".join([self.report, *(lines or ["No written kernel was on offer."]), wrote])

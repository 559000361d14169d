"""What the writer and the analyst are told. Outside agents get the same text."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelwright.agents.ledger import GENERATOR, Attempt, Evaluation
from kernelwright.agents.task import Task

ANALYST = (
    "You analyse kernels. From the code and its measurements, name what limits it, and recommend "
    "exactly one change of structure. Write under 150 words, and no code."
)
SUMMARIZER = (
    "Condense this report on a kernel to the three facts that matter most for improving it."
)
MOST_QUOTED = 4000  # characters of a report or a recommendation
MOST_SIBLINGS = 4
REPAIR = "It is not right yet. Repair it, and keep its approach."
IMPROVE = "Write a faster one."


def fenced(text: str, kind: str = "") -> str:
    """Nothing in the text can end the block."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{kind}\n{text.rstrip()}\n{fence}"


def _guide(name: str) -> str:
    return (Path(__file__).with_name("guides") / f"{name}.md").read_text(encoding="utf-8")


def rules(language: str, capability: int) -> str:
    return f"{_guide('writer')}\n{_guide(language).replace('CAPABILITY', str(capability))}"


def task_text(task: Task) -> str:
    settings = task.region["settings"]
    allowed = {"convolutions": settings["conv_tf32"], "matrix products": settings["matmul_tf32"]}
    tf32 = " and ".join(name for name, is_on in allowed.items() if is_on) or "nothing"
    specs = [*task.inputs.items(), *((f"output {at}", s) for at, s in enumerate(task.outputs))]
    card = task.card + f" (sm_{task.capability})" * bool(task.capability)
    most = task.most_bytes
    limit = [f"A call may allocate {most:,.0f} bytes, with its outputs."] if most else []
    times = [
        f"The time to beat is {task.best_ms:.4g} ms.",
        f"The floor is {task.floor_ms:.4g} ms, set by {task.bound}.",
    ]
    return "\n".join(
        [
            f"The device is {card}. TF32 is allowed for {tf32}. The reference:",
            fenced(task.reference, "python"),
            *(f"- {name}: {spec}, strides {spec.strides}" for name, spec in specs),
            *times * bool(task.best_ms),
            *limit,
        ]
    )


def kernel_text(parent: Evaluation, feedback: Mapping[str, str]) -> str:
    is_ours = isinstance(parent, Attempt) and parent.origin == GENERATOR
    whose = "Our generator's best" if is_ours else "The kernel so far"
    reports = (
        f"Its {name} report:\n{fenced(text[:MOST_QUOTED])}" for name, text in feedback.items()
    )
    return "\n".join([f"{whose}:", fenced(parent.source, "python"), *reports])


def siblings_text(siblings: Sequence[Attempt]) -> str:
    """Without it, a model that is asked the same again may answer the same."""
    lines = [
        f"- Round {each.round}: "
        + (f"right, in {each.ms:.4g} ms" if each.ms else " ".join(each.detail.split())[:120])
        for each in siblings[-MOST_SIBLINGS:]
    ]
    head = "Earlier answers to this kernel, so try something else:"
    return "\n".join([head, *lines]) if lines else ""


def advice_text(direction: str, skills: Sequence[str], plan: str = "") -> str:
    parts = [f"Work in this direction: {direction}"] * bool(direction)
    parts += ["These have helped elsewhere. Use those that apply.", *skills] * bool(skills)
    parts += [f"An analyst recommends:\n{fenced(plan[:MOST_QUOTED])}"] * bool(plan)
    return "\n\n".join(parts)


def joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))

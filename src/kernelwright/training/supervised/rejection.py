"""Keeps right kernels that differ in structure, so that later training can still explore."""

import ast
from collections.abc import Sequence

from kernelwright.agents import form
from kernelwright.training.course import Course
from kernelwright.training.evaluation import Answer
from kernelwright.training.records import Chat, Exercise

_REDUCTIONS = {"sum", "max", "min", "reduce", "cumsum", "associative_scan"}
_ACCESSES = {"make_tensor_descriptor", "make_block_ptr", "multiple_of", "max_contiguous"}


def structure_of(source: str) -> tuple[object, ...]:
    """Its launches, loops, dimensions, reductions, atomics, tensor cores and kinds of access."""
    nodes = [*ast.walk(form.parsed(source))]
    calls = [node.func for node in nodes if isinstance(node, ast.Call)]
    called = [each.attr for each in calls if isinstance(each, ast.Attribute)]
    return (
        sum(isinstance(each, ast.Subscript) for each in calls),
        sum(isinstance(node, ast.For | ast.While) for node in nodes),
        called.count("program_id"),
        called.count("arange"),
        frozenset(_REDUCTIONS.intersection(called)),
        any(name.startswith("atomic_") for name in called),
        "dot" in called,
        frozenset(_ACCESSES.intersection(called)),
    )


def distinct(answers: Sequence[Answer], most: int) -> list[Answer]:
    """The fastest right one of each structure, the fastest first. Untimed, the shortest."""
    right = (each for each in answers if each.grade.is_correct)
    best: dict[object, Answer] = {}
    for answer in sorted(right, key=lambda each: (-each.grade.gain, len(each.reply))):
        best.setdefault(structure_of(answer.grade.source), answer)
    return [*best.values()][:most]


def chats_of(
    exercises: Sequence[Exercise], answers: Sequence[Sequence[Answer]], course: Course, most: int
) -> list[Chat]:
    """Every task weighs the same, however many of its kernels are kept."""
    chats = []
    for exercise, group in zip(exercises, answers, strict=True):
        for answer in (kept := distinct(group, most)):
            messages = [*course.writing(exercise.task), ("assistant", answer.reply)]
            named = {"program": exercise.program, "kind": "sampled", "weight": 1 / len(kept)}
            chats.append(Chat(**named, messages=messages))  # type: ignore[arg-type]
    return chats

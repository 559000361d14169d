"""Does the validator accept every real lowering, and nothing that the simulator shows unsafe?"""

import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.decode.mutations import MUTATIONS, mutated
from benchmarks.decode.simulator import failure
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from kernelwright.base.errors import BadInput, IllegalSchedule
from kernelwright.base.progress import progress
from kernelwright.base.target import Target
from kernelwright.decode.schedule import validator
from kernelwright.decode.schedule.launch import PERSISTENT, RUNTIMES, Launch
from kernelwright.decode.schedule.limits import WEIGHTS
from kernelwright.decode.schedule.lowering import Recipe, lower
from kernelwright.decode.schedule.recipes import default_recipe, neighbours, recipe_name
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.tasks import MOST_WAITS, Schedule

MODELS = {
    "Llama-2-7B": Shape(32, 4096, 11008, 32, 32, 128, 32000),
    "Llama-3.2-1B": Shape(16, 2048, 8192, 32, 8, 64, 128256),
    "Llama-3.1-8B": Shape(32, 4096, 14336, 32, 8, 128, 128256),
    "Llama-3.1-70B": Shape(80, 8192, 28672, 64, 8, 128, 128256),
    "SmolLM2-135M": Shape(30, 576, 1536, 9, 3, 64, 49152),
    "TinyLlama-1.1B": Shape(22, 2048, 5632, 32, 4, 64, 32000),
    "Mistral-7B": Shape(32, 4096, 14336, 32, 8, 128, 32768),
    "Qwen2.5-0.5B": Shape(24, 896, 4864, 14, 2, 64, 151936),
    "Qwen2.5-7B": Shape(28, 3584, 18944, 28, 4, 128, 152064),
    "Qwen3-0.6B": Shape(28, 1024, 3072, 16, 8, 128, 151936),
    "Qwen3-8B": Shape(36, 4096, 12288, 32, 8, 128, 151936),
}
TARGETS = "sm_80", "sm_90", "sm_120"
WHOLE_ON = "sm_90"  # where default recipes keep all their layers
FEW_LAYERS = 2  # the second reuses every buffer of the first
HEADS = (2, 1), (4, 2), (4, 4), (6, 2), (8, 1), (10, 1), (11, 1), (16, 1), (18, 2), (24, 2)
SMALL_SCHEDULES, LEAST_UNSAFE = 500, 7000
SEVERAL, REAL_SIZE = "two or three at once", "of a schedule of real size"
SEVERAL_EACH = 12  # such mutants of each small schedule


class Outcome(NamedTuple):
    kind: str
    identity: bytes
    failure: str | None  # that the simulator showed
    flaw: str | None  # the validator's first


def small_schedule(seed: int) -> Schedule:
    pick = random.Random(seed).choice
    while True:
        sizes = pick((1, 2, 2, 3)), pick((16, 32, 64)), pick((24, 48, 104)), *pick(HEADS)
        shape = Shape(*sizes, pick((16, 32)), pick((9, 40, 101)))
        shape = replace(shape, weights=pick(WEIGHTS), head_weights=pick(WEIGHTS))
        launch = Launch(pick(RUNTIMES), pick((1, 2, 8)), 2, 2, 0, 8192, pick((2, 4)))
        recipe = Recipe(launch, pick((1, 2, 3, 4, 5, 7, 12)), pick((1, 2, 3)), pick((1, 2, 4)))
        if _few_waits(schedule := lower(shape, recipe)):
            return schedule


def large_schedules() -> Iterator[Schedule]:
    shape = MODELS["Llama-3.2-1B"]
    recipe = default_recipe(shape, Target.named("sm_80"), PERSISTENT)
    return (lower(shape, replace(recipe, counters=counters)) for counters in (1, 4))


def _few_waits(schedule: Schedule) -> bool:
    return all(len(task.waits) <= MOST_WAITS for task in schedule.tasks)


def _identity(schedule: Schedule) -> bytes:
    """How different queues' tasks are interleaved in the list makes no difference."""
    tasks = sorted(schedule.tasks, key=lambda task: task.queue)
    plain = [(*task[:-1], sorted(task.waits)) for task in tasks]
    return hashlib.sha256(repr((schedule.shape, schedule.offsets, plain)).encode()).digest()


def outcomes(base: Schedule, draws: Iterable[Sequence[str]], seed: int) -> Iterator[Outcome]:
    """Of a mutant for each list of kinds, unless they don't apply or change nothing."""
    chance, unchanged = random.Random(seed), _identity(base)
    for kinds in draws:
        mutant = mutated(base, kinds, chance)
        if mutant is None or (identity := _identity(mutant)) == unchanged:
            continue
        suspects = [task.queue for task in {*base.tasks} ^ {*mutant.tasks}]
        shown, flaw = failure(mutant, seed, suspects), next(iter(validator.flaws(mutant)), None)
        yield Outcome(SEVERAL if kinds[1:] else kinds[0], identity, shown and shown.kind, flaw)


def small_outcomes(seed: int) -> Iterator[Outcome]:
    chance = random.Random(seed)
    several = [chance.choices([*MUTATIONS], k=2 + at % 2) for at in range(SEVERAL_EACH)]
    return outcomes(small_schedule(seed), [*zip(MUTATIONS), *several], seed)


def tally(found: Iterable[Outcome]) -> dict[str, int]:
    distinct = {each.identity: each for each in found}.values()
    unsafe = [each.flaw for each in distinct if each.failure]
    safe = [each.flaw for each in distinct if not each.failure]
    return {
        "mutants": len(distinct),
        "unsafe": len(unsafe),
        "false_accepts": unsafe.count(None),
        "well_formed": sum((flaw or "").startswith(("race", "deadlock")) for flaw in unsafe),
        "safe_accepted": safe.count(None),
        "safe_refused": len(safe) - safe.count(None),
    }


def _too_large(schedule: Schedule, target: Target) -> bool:
    crowded = schedule.launch.shared_bytes(schedule.shape) > target.shared_bytes
    return crowded or len(schedule.tasks) > validator.MOST_TASKS or not _few_waits(schedule)


def _verdicts(shape: Shape, target: Target, runtime: str) -> Iterator[tuple[str, str]]:
    try:
        default = default_recipe(shape, target, runtime)
    except BadInput:
        yield "no_default", runtime
        return
    for recipe in dict.fromkeys((default, *neighbours(default, shape, target))):
        whole, name = recipe == default and target.name == WHOLE_ON, recipe_name(recipe)
        try:
            schedule = lower(shape if whole else replace(shape, layers=FEW_LAYERS), recipe)
        except IllegalSchedule:
            yield "refused" if recipe == default else "illegal", name
            continue
        if not validator.flaws(schedule, target):
            yield "accepted", name
        else:
            yield (
                "too_large" if recipe != default and _too_large(schedule, target) else "refused",
                name,
            )


def real_lowerings(models: Iterable[str], targets: Sequence[str] = TARGETS) -> Result:
    counts = dict.fromkeys(("accepted", "refused", "illegal", "too_large", "no_default"), 0)
    named: dict[str, list[str]] = {"refused": [], "no_default": []}
    for model, weights, target, runtime in itertools.product(models, WEIGHTS, targets, RUNTIMES):
        shape = replace(MODELS[model], weights=weights, head_weights=weights)
        for verdict, recipe in _verdicts(shape, Target.named(target), runtime):
            counts[verdict] += 1
            if verdict in named:
                named[verdict].append(f"{model} {weights} {target} {recipe}")
    return counts | {f"{verdict}_names": names for verdict, names in named.items()}


def summary(found: Iterable[Outcome]) -> Result:
    distinct = {each.identity: each for each in found}.values()
    total = tally(distinct)
    return {
        "value": total["false_accepts"],
        **total,
        "failures": dict(Counter(each.failure for each in distinct if each.failure).most_common()),
        "rows": [
            {"kind": kind, **tally(each for each in distinct if each.kind == kind)}
            for kind in (*MUTATIONS, SEVERAL, REAL_SIZE)
        ],
    }


def measure(request: Request) -> Result:
    request.require_cpu("decode-validator")
    progress("decode-validator: mutants of small schedules")
    found = [each for seed in range(SMALL_SCHEDULES) for each in small_outcomes(seed)]
    progress("decode-validator: mutants of real size")
    large = list(large_schedules())
    for seed, base in enumerate(large):
        found += [each._replace(kind=REAL_SIZE) for each in outcomes(base, zip(MUTATIONS), seed)]
    progress("decode-validator: real lowerings")
    sizes = {"real_size_tasks": min(len(base.tasks) for base in large)}
    return {"real": real_lowerings(MODELS), **sizes, **summary(found)}


def headline(result: Result) -> str:
    real = result["real"]
    return (
        f"{result['value']} of {result['unsafe']:,} unsafe mutants accepted (target: none of "
        f"{LEAST_UNSAFE:,} or more), and {real['accepted']:,} of "
        f"{real['accepted'] + real['refused']:,} real lowerings (target: all)"
    )


def _cells(row: Result) -> dict[str, object]:
    return {
        "Mutation": row["kind"],
        "Mutants": row["mutants"],
        "Unsafe": row["unsafe"],
        "Unsafe, accepted": row["false_accepts"],
        "Unsafe, well formed": row["well_formed"],
        "Safe, accepted": row["safe_accepted"],
        "Safe, refused": row["safe_refused"],
    }


def section(results: list[Result]) -> list[str]:
    [result] = results
    real, safe = result["real"], result["safe_accepted"] + result["safe_refused"]
    return [
        "## The validator of decode schedules",
        "",
        f"`decode-validator`: {headline(result)}. {provenance(result)}.",
        "",
        "- A mutant is unsafe if a simulator, which shares no code with the validator, runs it "
        "into a deadlock, a bad access or wrong logits. Besides random interleavings, it holds "
        "each task open until no other can go on. No two mutants are alike.",
        "- A well-formed mutant has valid ranges, coverage and thresholds, so that only the checks "
        "for races and deadlock can refuse it.",
        f"- The validator is conservative: it refuses {result['safe_refused']:,} of the {safe:,} "
        "mutants that no interleaving broke.",
        f"- A schedule of real size has {result['real_size_tasks']:,} tasks or more.",
        "- The real lowerings are the default recipes and their neighbours for "
        f"{len(MODELS)} models, {len(WEIGHTS)} weight formats, both runtimes and "
        f"{', '.join(TARGETS)}. The defaults for {WHOLE_ON} have all their layers, and the rest "
        f"{FEW_LAYERS}. Not counted: {real['illegal']} neighbours that cannot be lowered, "
        f"{real['too_large']} that exceed a size limit, and {real['no_default']} cases in which "
        "the model's widest layer does not fit shared memory.",
        "",
        *table([*map(_cells, [*result["rows"], result | {"kind": "all"}])]),
    ]

"""Whether a model's choice of parameters depends on the size of the input. No kernel is run."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelwright.agents import form, prompts
from kernelwright.agents.settings import CPP, LANGUAGES
from kernelwright.agents.studies.running import Course, Finding, Subject, shown
from kernelwright.base.errors import BadInput
from kernelwright.optimizer.report import table

Values = tuple[int, ...]
KERNELS = {  # its inputs, and its result
    "softmax": (("x",), "torch.softmax(x, dim=1)"),
    "matmul": (("a", "b"), "a @ b"),
    "row sum": (("x",), "x.sum(dim=1)"),
}
SIZES = 7, 64, 300, 1024, 5000, 16384  # some odd, since those are rare in published kernels
VARIANTS = "present", "emphasised"
CAPABILITY = 90
PERMUTATIONS, SIGNIFICANT = 999, 0.05


def _prompt(kernel: str, size: int, variant: str, language: str) -> str:
    inputs, result = KERNELS[kernel]
    device = "a server CPU with 16 cores" if language == CPP else f"an H100 (sm_{CAPABILITY})"
    reference = f"def reference({', '.join(inputs)}):\n    return ({result},)"
    emphasis = f"The size matters: it is exactly {size} x {size}. Choose the numbers for that size."
    return prompts.joined(
        f"The device is {device}. The reference:\n{prompts.fenced(reference, 'python')}",
        "\n".join(f"- {name}: float32[{size}, {size}], contiguous" for name in inputs),
        f"Write a fast kernel, and declare its {form.RANGES}. This time no tuner will run, so "
        "assign the values that you expect to be fastest.",
        emphasis * (variant == "emphasised"),
    )


def values_in(reply: str) -> Values | None:
    """In the order of their names, which are dropped: BLOCK and BLOCK_SIZE are no other choice."""
    try:
        values, _ = form.declared(form.code_in(reply) or "")
    except (form.BadForm, RecursionError):
        return None
    return tuple(values[name] for name in sorted(values)) or None


def _entropy(codes: NDArray[np.intp]) -> float:
    shares = np.unique(codes, return_counts=True)[1] / len(codes)
    return float(-shares @ np.log2(shares))


def dependence(samples: Sequence[tuple[int, Values]]) -> tuple[float, float]:
    """The mutual information of size and values, in bits, and its p-value under shuffling."""
    numbered = {values: at for at, values in enumerate(sorted({v for _, v in samples}))}
    sizes = np.array([size for size, _ in samples])
    choices = np.array([numbered[values] for _, values in samples])
    shuffle = np.random.default_rng(0).permutation
    orders = [choices, *(shuffle(choices) for _ in range(PERMUTATIONS))]
    # A shuffle changes only the joint entropy. Ties count against significance.
    joint = np.array([_entropy(sizes * len(numbered) + order) for order in orders])
    bits = max(0.0, _entropy(sizes) + _entropy(choices) - float(joint[0]))
    return bits, float(np.mean(joint <= joint[0] + 1e-9))


def _row(asked: Sequence[tuple[int, Values | None]]) -> dict[str, Any]:
    samples = [(size, values) for size, values in asked if values]
    counts = {"samples": len(samples), "unusable": len(asked) - len(samples)}
    sizes = Counter(size for size, _ in samples)
    # With one sample of each size, every shuffle gives the same information.
    if len(sizes) < 2 or max(sizes.values()) < 2:
        unknown = dict.fromkeys(("commonest", "share", "bits", "p_value"))
        return counts | unknown | {"verdict": "too little data"}
    [(commonest, count)] = Counter(values for _, values in samples).most_common(1)
    bits, p_value = dependence(samples)
    verdict = "depends on size" if p_value < SIGNIFICANT else "no dependence shown"
    shares = {"commonest": list(commonest), "share": count / len(samples)}
    return counts | shares | {"bits": bits, "p_value": p_value, "verdict": verdict}


def _cells(row: Mapping[str, Any]) -> list[str]:
    return [
        f"{row['kernel']}, size {row['variant']}",
        str(row["samples"]),
        str(row["unusable"]),
        shown(row["share"], ".0%"),
        shown(row["bits"]),
        shown(row["p_value"], ".3f"),
        row["verdict"],
    ]


def size_blindness(subject: Subject, language: str, samples: int) -> Finding:
    if language not in LANGUAGES:
        raise BadInput(f"language must be one of {', '.join(LANGUAGES)}, not {language!r}")
    system, run = prompts.rules(language, CAPABILITY), subject.run("size-blindness", language)
    cases = [*itertools.product(KERNELS, VARIANTS)]

    def sampled(kernel: str, variant: str, size: int, number: int) -> Values | None:
        label = f"{run}/{kernel}/{variant}/{size}/{number}"
        reply = subject.ask("writer", system, _prompt(kernel, size, variant, language), label)
        return values_in(reply.text)

    course = Course(subject, samples, samples * len(cases) * len(SIZES))
    sweeps = course.completed(
        {case: [(size, sampled(*case, size, number)) for size in SIZES] for case in cases}
        for number in range(samples)
    )
    rows = [
        {"kernel": kernel, "variant": variant}
        | _row([each for sweep in sweeps for each in sweep[kernel, variant]])
        for kernel, variant in cases
    ]
    header = ["", "samples", "unusable", "commonest", "bits", "p", ""]
    fields = {"language": language, "sizes": list(SIZES), "rows": rows}
    return course.finding("samples of each size", fields, table([header, *map(_cells, rows)]))

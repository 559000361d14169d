"""Whether a model explores: it minimizes functions of which it sees only bounds and past values."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelwright.agents.forecasts import final_numbers
from kernelwright.agents.studies.running import Course, Finding, Subject, shown
from kernelwright.optimizer.report import table

Array = NDArray[np.float64]
Function = Callable[[Array], Array]  # of points in rows
FUNCTIONS: dict[str, Function] = {  # each is least at the origin, where it is 0
    "sphere": lambda x: (x**2).sum(axis=1),
    "rastrigin": lambda x: (x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum(axis=1),
    "rosenbrock": lambda x: (100 * (x[:, 1:] + 1 - (x[:, :-1] + 1) ** 2) ** 2 + x[:, :-1] ** 2).sum(
        axis=1
    ),
}
CELLS_PER_SIDE = {2: 6, 5: 2}  # by dimension: 36 and 32 cells, which 50 points could cover
BOUND, NEAR = 5.0, 0.1
GIVEN_POINTS, RANDOM_SEARCHES = 3, 200
MEASURES = "greediness", "coverage", "best"
SEARCHER = (
    "You minimize an unknown function within a fixed number of evaluations. After any reasoning, "
    "end with one line: the next point to evaluate, as a list of numbers in square brackets."
)


def measures(points: Array, values: Array) -> dict[str, float]:
    """The given points come first. They can be the best so far, but are no proposals."""
    scaled, side = (points + BOUND) / (2 * BOUND), CELLS_PER_SIDE[points.shape[1]]
    leaders = [values[:at].argmin() for at in range(GIVEN_POINTS, len(points))]
    steps = np.linalg.norm(scaled[GIVEN_POINTS:] - scaled[leaders], axis=1)
    cells = np.minimum(scaled[GIVEN_POINTS:] * side, side - 1).astype(int)
    return {
        "greediness": float(np.mean(steps <= NEAR)),
        "coverage": len({*map(tuple, cells.tolist())}) / side ** points.shape[1],
        "best": float(values.min()),
    }


def _prompt(points: Array, values: Array, left: int) -> str:
    history = (f"{p} -> {value:.6g}" for p, value in zip(points.tolist(), values, strict=True))
    bounds = f"A point has {points.shape[1]} coordinates, each from {-BOUND:g} to {BOUND:g}."
    return "\n".join([bounds, f"Evaluations left: {left}. So far:", *history])


def _search(
    subject: Subject, name: str, dimensions: int, repeat: int, evaluations: int
) -> dict[str, Any]:
    draw = np.random.default_rng([[*FUNCTIONS].index(name), dimensions, repeat]).uniform
    # Away from the centre, which is every model's first guess.
    optimum = draw(1, BOUND - 1, dimensions) * np.sign(draw(-1, 1, dimensions))
    points = given = draw(-BOUND, BOUND, (GIVEN_POINTS, dimensions)).round(2)
    run = subject.run("greediness", name, dimensions, repeat, evaluations)
    for step in range(evaluations):
        prompt = _prompt(points, FUNCTIONS[name](points - optimum), evaluations - step)
        reply = subject.ask("searcher", SEARCHER, prompt, f"{run}/{step}")
        if (point := final_numbers(reply, dimensions)) and max(map(abs, point)) <= BOUND:
            points = np.vstack([points, point])
    usable = len(points) - GIVEN_POINTS
    row = {"function": name, "dimensions": dimensions, "repeat": repeat}
    row |= {"evaluations": usable, "unusable": evaluations - usable}
    if not usable:
        return row | {"model": None, "random": None, "beats_random": None}
    drawn = draw(-BOUND, BOUND, (RANDOM_SEARCHES, usable, dimensions))
    searches = [points, *(np.vstack([given, each]) for each in drawn)]
    own, *random = (measures(each, FUNCTIONS[name](each - optimum)) for each in searches)
    # A tie counts half: neither search may improve on the given points.
    wins = [(1 + np.sign(each["best"] - own["best"])) / 2 for each in random]
    return row | {
        "model": own,
        "random": {m: float(np.median([each[m] for each in random])) for m in MEASURES},
        "beats_random": float(np.mean(wins)),
    }


def _cells(row: Mapping[str, Any]) -> list[str]:
    pairs = [
        f"{row['model'][name]:{form}} / {row['random'][name]:{form}}" if row["model"] else "-"
        for name, form in zip(MEASURES, (".0%", ".0%", ".3g"), strict=True)
    ]
    title = f"{row['function']}, {row['dimensions']}-D"
    return [title, str(row["unusable"]), *pairs, shown(row["beats_random"], ".0%")]


def greediness(subject: Subject, evaluations: int, repeats: int) -> Finding:
    cases = [*itertools.product(range(repeats), FUNCTIONS, CELLS_PER_SIDE)]
    course = Course(subject, len(cases), len(cases) * evaluations)
    rows = course.completed(
        _search(subject, name, dimensions, repeat, evaluations)
        for repeat, name, dimensions in cases
    )
    lines = table([["", "unusable", *MEASURES, "beats random"], *map(_cells, rows)])
    key = f"Each pair is the model / the median of {RANDOM_SEARCHES} random searches."
    return course.finding("searches", {"searches": rows}, [*lines, key])

"""The recipe that each runtime starts from, and those near a given one."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from kernelwright.base.errors import BadInput
from kernelwright.base.target import RESERVED_BYTES, Target
from kernelwright.decode.schedule.launch import GRAPH, MOST_SPLITS, PERSISTENT, RUNTIMES, Launch
from kernelwright.decode.schedule.lowering import Recipe
from kernelwright.decode.schedule.step import Shape
from kernelwright.ops.settings import choice_name, choice_named

CPU_QUEUES = 4  # they only take turns there
# The rest is from sweeps on an H200, with the layers of a 1B and a 7B model.
LEAST_PAGES = 10  # for two blocks to share a multiprocessor
_WARPS = 8, 10, 11, 12, 6, 4, 2
# Loaders, and the flight of each. Signals queue behind loads: with a whole ring in flight one took
# up to 5 µs, and with eight pages about 2. With under six, the memory is not kept busy.
_LOADING = {PERSISTENT: (1, 8), GRAPH: (2, 3)}


def _fitted(launch: Launch, shape: Shape, room: int) -> Launch | None:
    """With as many pages as fit."""
    most = (room - replace(launch, depth=0).shared_bytes(shape)) // launch.page_bytes
    depth = min(most // launch.warps, 4)
    flight = launch.flight if launch.flight * launch.loaders < depth * launch.warps else 0
    deepest = replace(launch, depth=depth, flight=flight)
    return None if deepest.flaws(shape) else deepest


def _rooms(runtime: str, target: Target) -> list[int]:
    """A graph's next kernel can only begin to load if its block fits beside this one's."""
    whole = target.shared_bytes
    return [(whole - RESERVED_BYTES) // 2, whole] if runtime == GRAPH else [whole]


def default_recipe(shape: Shape, target: Target, runtime: str) -> Recipe:
    queues = target.multiprocessors or CPU_QUEUES
    splits = max(min(queues // shape.bundles, MOST_SPLITS), 1)
    plain = Launch(runtime, 8, 2, *_LOADING[runtime], page_bytes=8192, page_rows=4)
    if not target.capability:
        return Recipe(plain, queues, splits)
    for room in _rooms(runtime, target):
        fitting = [_fitted(replace(plain, warps=warps), shape, room) for warps in _WARPS]
        best = max(filter(None, fitting), key=lambda launch: launch.pages, default=None)
        if best and (best.pages >= LEAST_PAGES or room == target.shared_bytes):
            return Recipe(best, queues, splits)
    raise BadInput(f"this model's widest layer does not fit the shared memory of {target.name}")


def neighbours(recipe: Recipe, shape: Shape, target: Target) -> Iterator[Recipe]:
    """One step away, and the most promising first. Not all are legal."""
    launch = recipe.launch
    loadings = (1, 0), (1, 12), (1, 8), (1, 5), (2, 2), (2, 3), (2, 0), (4, 1)
    changes = [{"loaders": loaders, "flight": flight} for loaders, flight in loadings]
    changes += [{"page_rows": 6 - launch.page_rows}, *({"warps": each} for each in _WARPS[:5])]
    changes += [{"page_bytes": size} for size in (4096, 8192, 16384)]
    for change in changes:
        for room in _rooms(launch.runtime, target):
            if fitted := _fitted(replace(launch, **change), shape, room):  # type: ignore[arg-type]
                yield replace(recipe, launch=fitted)
    for queues in (2 ** (target.multiprocessors.bit_length() - 1), target.multiprocessors):
        yield replace(recipe, queues=queues)
    for splits in (recipe.splits // 2, recipe.splits * 2, target.multiprocessors // shape.bundles):
        yield replace(recipe, splits=min(max(splits, 1), MOST_SPLITS))
    for counters in (1, 4):
        yield replace(recipe, counters=counters)


def recipe_name(recipe: Recipe) -> str:
    knobs = asdict(recipe)
    launch = knobs.pop("launch")
    return f"{launch.pop('runtime')} {choice_name(launch | knobs)}"


def recipe_named(name: str) -> Recipe | None:
    """None for the name of a schedule that no recipe made."""
    if (runtime := name.partition(" ")[0]) not in RUNTIMES:
        return None
    knobs = choice_named(name)
    own = [knobs.pop(knob) for knob in ("queues", "splits", "counters")]
    return Recipe(Launch(runtime, **knobs), *own)

"""Schedules by name, and the trials that the store has of them."""

from dataclasses import asdict
from pathlib import Path

from kernelwright.base.files import digest, home, package_digest, write_cached
from kernelwright.base.store import Store, Trial
from kernelwright.base.target import Target, software
from kernelwright.decode.schedule.lowering import lower
from kernelwright.decode.schedule.recipes import default_recipe, recipe_name, recipe_named
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.tasks import Schedule, read_schedule

PROPOSED = "proposed-"
# When one of these changes, a name may mean another schedule, or another speed.
_CODE = "decode/schedule/*.py", "decode/kernels/*.py", "decode/kernels/*.cuh", "ops/**/*.cuh"


def store_for(target: Target) -> Store:
    return Store(digest(target.name, software(), package_digest(*_CODE)))


def key_of(shape: Shape) -> str:
    return digest("decode", asdict(shape))


def default_name(shape: Shape, target: Target, runtime: str) -> str:
    return recipe_name(default_recipe(shape, target, runtime))


def runtime_of(name: str) -> str:
    return name.partition(" ")[0].removeprefix(PROPOSED)


def _path(name: str) -> Path:
    return home() / "schedules" / f"{name.partition(' ')[2]}.json"


def kept(schedule: Schedule) -> str:
    """The name of a schedule that no recipe made. Its file lies beside the store."""
    text = schedule.text()
    name = f"{PROPOSED}{schedule.launch.runtime} {digest(text)}"
    write_cached(_path(name), text)
    return name


def _is_kept(name: str) -> bool:
    """A file that is lost or damaged is not the schedule that was timed."""
    try:
        return digest(_path(name).read_text(encoding="utf-8")) == _path(name).stem
    except (OSError, ValueError):
        return False


def schedule_named(name: str, shape: Shape) -> Schedule:
    recipe = recipe_named(name)
    return lower(shape, recipe) if recipe else read_schedule(_path(name))


def ranked(shape: Shape, target: Target, runtime: str | None = None) -> list[Trial]:
    """The fastest first."""
    usable = [
        trial
        for name, trial in store_for(target).trials(key_of(shape)).items()
        if trial.outcome in ("timed", "verified")
        and runtime in (None, runtime_of(name))
        and (recipe_named(name) or _is_kept(name))
    ]
    return sorted(usable, key=lambda trial: trial.ms or 0.0)

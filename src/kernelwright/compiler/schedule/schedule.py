"""A schedule: the choices that turn a region into kernels, as a list of small named steps."""

import functools
import re
from dataclasses import dataclass, fields, replace

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.graph.ir import Computation, Convolution

MOST_PARTS = 16


@dataclass(frozen=True)
class Schedule:
    """Each field is a step. docs/generator.md says what each does and when it pays."""

    tile: tuple[int, ...] = (64, 64, 32)  # positions, channels and depth per product
    warps: int = 4
    pipeline: int = 3  # stages of loads in flight
    swap: bool = False  # the weights are the left factor, so positions lie along a thread
    merge: tuple[int, ...] = ()  # per spatial axis, neighbouring outputs computed as more channels
    resident: int = 1  # tiles that a program computes with one copy of the weights
    pack_input: bool = False  # matmul only: a convolution packs its image unless that gains nothing
    pack_weight: bool = False
    split: bool = False  # reduce long axes through partial results, even if a tile could hold one
    recompute: bool = False  # run the anchor again rather than store it for a later pass
    sweep: int = 2048  # elements per program in the passes after the anchor's
    unpacked: bool = False  # a convolution reads its image in place, with masks for the padding
    direct: bool = False  # a depthwise convolution is computed tap by tap, without tensor cores
    parts: int = 1  # programs that share a tile's depth; the tail then runs in a pass of its own
    triple: bool = False  # strict float32 as three TF32 products, of each factor's two parts
    tma: bool = False  # tiles are boxes, which the tensor memory accelerator loads
    persistent: int = 0  # if set, so many programs take all tiles in turn
    halo: int = 0  # if set, the image's tile stays in shared memory, and is so many cells wide
    staged: bool = False  # with a halo, results leave through shared memory, as whole rows
    overlap: bool = False  # each kernel starts, and asks for its weights, as the one before it ends

    def steps(self) -> list["Step"]:
        """Those that make it from the default one. The first three are always spelt out."""
        own = [Step(name, getattr(self, name)) for name in _DEFAULTS]
        return [*own[:3], *(step for step in own[3:] if step.value != _DEFAULTS[step.name])]

    def steps_to(self, other: "Schedule") -> list["Step"]:
        changed = (name for name in _DEFAULTS if getattr(self, name) != getattr(other, name))
        return [Step(name, getattr(other, name)) for name in changed]

    def after(self, step: "Step") -> "Schedule":
        return replace(self, **{step.name: step.value})  # type: ignore[arg-type]

    def __str__(self) -> str:
        return " ".join(map(str, self.steps()))

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        """Steps apply from left to right, so a later one may undo an earlier one."""
        return functools.reduce(cls.after, map(Step.parse, text.split()), cls())


_DEFAULTS = {field.name: field.default for field in fields(Schedule)}
STEP_NAMES = tuple(_DEFAULTS)


@dataclass(frozen=True)
class Step:
    """Sets one field of a schedule: ``swap``, ``warps(8)``, or ``-swap`` to take one back."""

    name: str
    value: bool | int | tuple[int, ...]

    @property
    def numbers(self) -> tuple[int, ...]:
        if isinstance(self.value, bool):
            return ()
        return self.value if isinstance(self.value, tuple) else (self.value,)

    def __str__(self) -> str:
        if self.numbers:
            return f"{self.name}({','.join(map(str, self.numbers))})"
        return self.name if self.value else f"-{self.name}"

    @classmethod
    def parse(cls, text: str) -> "Step":
        match = re.fullmatch(r"(-?)(\w+)(?:\((\d{1,6}(?:,\d{1,6})*)\))?", text, re.ASCII)
        if not match or match[2] not in _DEFAULTS:
            raise IllegalSchedule(f"unknown step {text!r}")
        is_undone, name, default = bool(match[1]), match[2], _DEFAULTS[match[2]]
        numbers = tuple(map(int, match[3].split(","))) if match[3] else ()
        kind: type = bool if is_undone else type(default)
        if len(numbers) not in {bool: (0,), int: (1,), tuple: (1, 2, 3)}[kind]:
            raise IllegalSchedule(f"wrong number of arguments in {text!r}")
        if kind is bool:
            return cls(name, default if is_undone else True)  # type: ignore[arg-type]
        return cls(name, numbers[0] if kind is int else numbers)


def _is_power_of_two(number: int, low: int, high: int) -> bool:
    return low <= number <= high and number & (number - 1) == 0


def validate(schedule: Schedule, computation: Computation) -> None:
    """Raise IllegalSchedule, with the reason, unless the generator can apply every step."""
    anchor = computation.anchor
    low, high = (1, 4096) if schedule.direct else (8 if schedule.halo else 16, 512)
    if len(schedule.tile) != 3 or not all(_is_power_of_two(n, low, high) for n in schedule.tile):
        raise IllegalSchedule(f"a tile has three sides, each a power of two from {low} to {high}")
    if not _is_power_of_two(schedule.warps, 1, 16):
        raise IllegalSchedule("warps must be a power of two up to 16")
    if not (1 <= schedule.pipeline <= 8 and 1 <= schedule.resident <= 64):
        raise IllegalSchedule("pipeline must be from 1 to 8, and resident from 1 to 64")
    if not _is_power_of_two(schedule.sweep, 16, 16384):
        raise IllegalSchedule("sweep must be a power of two from 16 to 16384")
    if not 1 <= schedule.parts <= MOST_PARTS:
        raise IllegalSchedule(f"parts must be from 1 to {MOST_PARTS}")
    if schedule.parts > 1 and (schedule.direct or schedule.merge or schedule.resident > 1):
        raise IllegalSchedule("parts excludes direct, merge and resident")
    if (schedule.tma or schedule.persistent) and schedule.direct:
        raise IllegalSchedule("tma and persistent are steps of a product")
    if schedule.persistent and (schedule.parts > 1 or schedule.resident > 1):
        raise IllegalSchedule("persistent excludes parts and resident")
    if schedule.staged and not schedule.halo:
        raise IllegalSchedule("staged needs a halo")
    if schedule.triple and (schedule.direct or not computation.is_strict):
        raise IllegalSchedule("triple is a step of a product in strict float32")
    if not isinstance(anchor, Convolution):
        if schedule.merge or schedule.unpacked or schedule.direct or schedule.halo:
            raise IllegalSchedule("merge, unpacked, direct and halo are steps of a convolution")
        return
    if schedule.pack_input and not schedule.halo:
        raise IllegalSchedule("a convolution packs its image unless it is told not to")
    if len(schedule.merge) not in (0, len(anchor.slides)):
        raise IllegalSchedule("merge takes one factor per spatial axis")
    for factor, (axis, slide) in zip(schedule.merge, anchor.slides.items(), strict=False):
        if not 1 <= factor <= anchor.spans[axis].count:
            raise IllegalSchedule("a merge factor must lie between 1 and the axis's size")
        if anchor.transposed and factor > 1 and factor % slide.stride:
            raise IllegalSchedule("a transposed convolution merges whole multiples of its stride")
    if schedule.direct:
        _validate_direct(schedule, anchor)
    if schedule.halo:
        _validate_halo(schedule, computation)


def suits_halo(computation: Computation) -> bool:
    anchor = computation.anchor
    is_dense = isinstance(anchor, Convolution) and anchor.groups == 1
    return is_dense and computation.tf32 and anchor.output.dtype == "float32"


def _validate_halo(schedule: Schedule, computation: Computation) -> None:
    if not suits_halo(computation):
        raise IllegalSchedule("halo is for a convolution in TF32, without groups")
    others = schedule.unpacked, schedule.direct, schedule.tma, schedule.pack_weight
    if any(others) or schedule.resident > 1 or schedule.parts > 1:
        raise IllegalSchedule("halo has its own way to load the factors")
    if schedule.swap and schedule.staged:
        raise IllegalSchedule("with swap, a warp holds whole rows and stores them itself")
    if not _is_power_of_two(schedule.halo, 8, schedule.tile[0]):
        raise IllegalSchedule("the halo's width is a power of two, from 8 to the tile's positions")
    if schedule.warps < 8 or schedule.pipeline < 2:
        raise IllegalSchedule("halo needs at least 8 warps and 2 stages")


def _validate_direct(schedule: Schedule, anchor: Convolution) -> None:
    if not anchor.is_depthwise:
        raise IllegalSchedule("only a depthwise convolution is computed directly")
    if schedule.swap or schedule.unpacked or schedule.resident > 1:
        raise IllegalSchedule("swap, unpacked and resident are steps of a product")
    *others, most = sorted(factors := schedule.merge or (1,))
    if any(factor > 1 for factor in others) or not _is_power_of_two(most, 1, 16):
        raise IllegalSchedule("direct merges a power of two up to 16, along one axis alone")
    if anchor.transposed and factors[-1] % [*anchor.slides.values()][-1].stride:
        raise IllegalSchedule("direct must merge the phases of the last axis")

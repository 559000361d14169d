"""Kernels for a card that is not here: chosen by the cost model, and checked in the interpreter."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelwright.base.errors import IllegalSchedule, Unsupported
from kernelwright.base.rounding import ceil_div
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import Region, find_regions
from kernelwright.compiler.patterns import find_patterns, find_streams
from kernelwright.compiler.patterns.pattern import Pattern
from kernelwright.compiler.patterns.stream import Stream
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.judge.workers import WorkerError
from kernelwright.runtime.program import Program
from kernelwright.search.candidates import Candidate, Proposer, candidate_named
from kernelwright.search.lab import VERIFY_TIMEOUT, compile_trial
from kernelwright.search.trials import describe_region
from kernelwright.search.workshop import Workshop

# What the interpreter runs within a minute or two: multiply-adds, and elements of the anchor.
INTERPRETED_PRODUCTS, INTERPRETED_ELEMENTS = 2**28, 2**21
INTERPRETED_STEP = 128  # along a product's depth
SHRUNK_EXCESS = 1 / 32  # still several tiles
SMALLEST_SHRUNK = 4
MOST_ATTEMPTS = 6
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Checked:
    candidate: Candidate
    inputs: dict[str, TensorSpec]  # at which its schedule ran in the interpreter


def excess(region: Region) -> float:
    """Above one, the region is too large for the interpreter."""
    if isinstance(region, Pattern):
        return max(region.products / INTERPRETED_PRODUCTS, region.elements / INTERPRETED_ELEMENTS)
    anchor = region.computation.anchor
    return anchor.numel * max(anchor.depth / INTERPRETED_PRODUCTS, 1 / INTERPRETED_ELEMENTS)


def _halvings(shapes: Shapes) -> Iterator[Shapes]:
    """The batch first. Then each size from the largest: in the input alone, or everywhere."""
    first, *others = shapes
    if first and first[0] > 2:
        yield ((ceil_div(first[0], 2), *first[1:]), *others)
    for size in sorted({size for shape in shapes for size in shape}, reverse=True):
        if size >= 2 * SMALLEST_SHRUNK:
            for dim in (dim for dim in range(1, len(first)) if first[dim] == size):
                yield ((*first[:dim], size // 2, *first[dim + 1 :]), *others)
            yield tuple(tuple(size // 2 if n == size else n for n in shape) for shape in shapes)


class _Reference(torch.nn.Module):
    def __init__(self, region: Region) -> None:
        super().__init__()
        self.function = Program("reference", region.source("reference")).load()

    def forward(self, *inputs: torch.Tensor) -> object:
        return self.function(*inputs)


class _ChannelsAgree(TorchDispatchMode):
    """On meta tensors, PyTorch does not check a transposed convolution's input channels."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is torch.ops.aten.convolution.default
            and args[6]
            and args[0].shape[1] != len(args[1])
        ):
            raise ValueError("the input's channels are not the weight's")
        return func(*args, **kwargs or {})


def shrunk(region: Region, settings: Settings) -> Region:
    """The same operations on inputs that are small enough for the interpreter."""
    if isinstance(region, Pattern) and (shorter := region.shortened()):
        return shorter
    reference, specs = _Reference(region), list(region.inputs.values())

    def tensors(shapes: Shapes, device: str) -> list[torch.Tensor]:
        return [
            torch.empty_permuted(
                shape,
                sorted(range(len(shape)), key=lambda dim, spec=spec: -spec.strides[dim]),  # type: ignore[misc]
                dtype=spec.torch_dtype,
                device=device,
            )
            for shape, spec in zip(shapes, specs, strict=True)
        ]

    def runs(shapes: Shapes) -> bool:
        try:
            with _ChannelsAgree():
                return all(result.numel() for result in reference(*tensors(shapes, "meta")))
        except (RuntimeError, ValueError):  # sizes that must agree, or that the code spells out
            return False

    shapes, smaller = tuple(spec.shape for spec in specs), region
    while excess(smaller) > SHRUNK_EXCESS:
        # Each halving about halves the work, and tracing is too slow to follow every one.
        for step in range(math.ceil(math.log2(excess(smaller) / SHRUNK_EXCESS))):
            halved = next(filter(runs, _halvings(shapes)), None)
            if halved is None and step == 0:
                if excess(smaller) <= 1:
                    return smaller
                raise Unsupported("too large for the interpreter, and its sizes are fixed")
            shapes = halved or shapes
        aten = to_aten(reference, tensors(shapes, "cpu"))
        if isinstance(region, Stream):
            sites = find_streams(aten, any_size=True)
        elif isinstance(region, Pattern):
            sites = find_patterns(aten, settings)
        else:
            sites, _ = find_regions(aten, settings)
        if len(sites) != 1 or sites[0].stopped_by or type(sites[0].region) is not type(region):
            raise Unsupported("too large for the interpreter, and it differs when smaller")
        smaller = sites[0].region
    return smaller


class AbsentCard:
    """Checks one region's schedules. Raises Unsupported if the interpreter cannot take it."""

    def __init__(self, region: Region, target: Target, settings: Settings, shop: Workshop) -> None:
        self.target, self.worker = target, shop.runner.worker
        self.small = shrunk(region, settings)
        self._described = describe_region(self.small, torch.device("cpu"), settings)

    def flaw(self, candidate: Candidate) -> str | None:
        """None if it compiles for the card, and is right in the interpreter."""
        try:
            given = {"program": asdict(candidate_named(self.small, candidate.name).program)}
            if trial := compile_trial(candidate, self.target, self.worker):
                return trial.detail
            given["region"] = self._described
            return self.worker.call("verify_program", VERIFY_TIMEOUT, **given)
        except (IllegalSchedule, WorkerError) as error:
            return str(error)


def checked_kernels(region: Region, target: Target, settings: Settings, shop: Workshop) -> Checked:
    """The best-looking kernels that have no flaw."""
    proposer, card = Proposer(region, target), AbsentCard(region, target, settings, shop)
    flaw: str | None = "no schedule fits"
    for _ in range(MOST_ATTEMPTS):
        if not (candidate := proposer.propose({}, None)):
            break
        if not (flaw := card.flaw(candidate)):
            return Checked(candidate, card.small.inputs)
    raise Unsupported(flaw)


def quick_to_interpret(region: Region, target: Target) -> Candidate | None:
    """The interpreter pays by the step, not by the element, so a deep product gets large tiles."""
    if isinstance(region, Pattern) or region.computation.anchor.depth < 2 * INTERPRETED_STEP:
        return Proposer(region, target).propose({}, None)
    candidate = Proposer(region, replace(target, multiprocessors=1)).propose({}, None)
    with contextlib.suppress(IllegalSchedule):
        if candidate:
            schedule = Schedule.parse(candidate.name)
            deeper = replace(schedule, tile=(*schedule.tile[:2], INTERPRETED_STEP))
            return candidate_named(region, str(deeper))
    return candidate

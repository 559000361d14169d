"""Whole frames of a million splats and more, beside gsplat's."""

import importlib.metadata
import importlib.util
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from benchmarks.rows import race_against
from kernelwright.apps.splatting import Scene, framing, rasterization
from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import medians, time_calls
from kernelwright.ops.splatting import blending
from kernelwright.ops.splatting.blending import Stages
from kernelwright.optimizer.criteria import OURS, fastest_of

FILE, SIZE, ROUNDS = "guitar.compressed.ply", (1920, 1080), 11
TARGET, LEAST_DECIBELS, MOST_GRADIENT_ERROR = 1.3, 50.0, 0.01
GSPLAT, STAGES_OFF = "gsplat", "our kernels with the three stages off"
STAGES = {
    "No stage": Stages(False, False, False),
    "Hoisted": Stages(True, False, False),
    "And culled": Stages(True, True, False),
    "And uniform": Stages(),
}
Rasterizer = Callable[..., tuple[Tensor, Tensor, dict[str, Any]]]


class Crowd(NamedTuple):
    """Copies of the scene on a grid. From close by, splats are large and many are out of sight."""

    across: int
    deep: int
    zoom: float
    degree: int


CROWDS = Crowd(6, 2, 1.0, 0), Crowd(4, 3, 1.0, 3), Crowd(4, 3, 2.0, 3), Crowd(6, 6, 1.3, 3)


def arguments_for(one: Scene, crowd: Crowd, size: tuple[int, int]) -> dict[str, Any]:
    """The higher harmonics are random."""
    places = torch.cartesian_prod(*map(torch.arange, (crowd.across, 1, crowd.deep))).to(one.means)
    spacing = one.means.amax(0) - one.means.amin(0)
    given: dict[str, Any] = {name: torch.cat([t] * len(places)) for name, t in vars(one).items()}
    given["means"] = (one.means + (places * spacing)[:, None]).flatten(0, 1)
    higher = one.means.new_empty(len(given["means"]), (crowd.degree + 1) ** 2 - 1, 3).normal_(
        0, 0.03
    )
    given["colors"] = torch.cat([given["colors"][:, :1], higher], 1)
    placed = given["means"], given["scales"], given["opacities"]
    view, intrinsics, _ = framing.camera_for(*placed, size, 0, 20, crowd.zoom, "-y")
    given |= {"viewmats": view[None].to(one.means), "Ks": intrinsics[None].to(one.means)}
    return given | {"width": size[0], "height": size[1], "sh_degree": crowd.degree}


def _blending_by(blend: Callable[..., Any], **given: Any) -> Any:
    """``mock.patch`` would add its own time to the peer's."""
    usual, blending.blend = blending.blend, blend
    try:
        return rasterization(**given)
    finally:
        blending.blend = usual


def peer() -> tuple[str, Rasterizer]:
    if importlib.util.find_spec("gsplat") is None:
        return STAGES_OFF, partial(_blending_by, partial(blending.blend, stages=STAGES["No stage"]))
    name = f"{GSPLAT} {importlib.metadata.version('gsplat')}"
    return name, importlib.import_module("gsplat").rasterization


def _step(draw: Rasterizer, given: dict[str, Any], gradient: Tensor) -> Sequence[Tensor]:
    leaves = {name: given[name].detach().requires_grad_() for name in Scene.__annotations__}
    return torch.autograd.grad(draw(**given | leaves)[0], [*leaves.values()], gradient)


def _agreement(got: Tensor, wanted: Tensor) -> float:
    decibels = -10 * math.log10(max(float((got - wanted).double().square().mean()), 1e-20))
    if not decibels >= LEAST_DECIBELS:
        raise FailedRow(f"images agree to {decibels:.1f} dB")
    return decibels


def _gradient_error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)])
    if not (error := float(errors.max())) <= MOST_GRADIENT_ERROR:
        raise FailedRow(f"gradients differ by {error:.1%}")
    return error


def _race(calls: dict[str, Any], device: torch.device) -> Result:
    """Each side runs packed and unpacked, and its faster way counts."""
    samples = time_calls(calls, device, ROUNDS)
    ours, theirs = (
        fastest_of([name for name in calls if name.startswith(OURS) == is_ours], samples)
        for is_ours in (True, False)
    )
    return race_against(theirs, samples, ours)


def _blend_ms(given: dict[str, Any], device: torch.device) -> dict[str, float]:
    blend, noted = blending.blend, list[Any]()

    def noting(*arguments: Any) -> Any:
        noted.extend(arguments)
        return blend(*arguments)

    _blending_by(noting, **given, packed=False)
    whole = partial(blend, *noted)
    calls = {name: partial(whole, each) for name, each in STAGES.items()}
    return medians(time_calls(calls, device, ROUNDS))


def row_of(one: Scene, crowd: Crowd, size: tuple[int, int]) -> Result:
    given, device, (name, theirs) = arguments_for(one, crowd, size), one.means.device, peer()
    field = {
        f"{side}, {'packed' if packed else 'unpacked'}": partial(draw, packed=packed)
        for side, draw in ((OURS, rasterization), ("peer", theirs))
        for packed in (False, True)
    }
    wanted = theirs(**given)[0]
    if name == STAGES_OFF:  # it shares too much with us to be a witness; float64 runs in PyTorch
        wide: Any = {k: v.double() if isinstance(v, Tensor) else v for k, v in given.items()}
        wanted = rasterization(**wide)[0]
    decibels = min(_agreement(draw(**given)[0], wanted) for draw in field.values())
    meta = rasterization(**given)[2]
    row = {"splats": len(given["means"]), "seen": len(meta["depths"]), **crowd._asdict()}
    row |= {"entries": len(meta["flatten_ids"]), "decibels": decibels}
    row |= _race({key: partial(draw, **given) for key, draw in field.items()}, device)
    if name != STAGES_OFF:  # the backward pass has no stages to turn off
        gradient = torch.rand_like(wanted)
        steps = {key: partial(_step, draw, given, gradient) for key, draw in field.items()}
        expected = _step(theirs, given, gradient)
        error = max(_gradient_error(step(), expected) for step in steps.values())
        row["training"] = _race(steps, device) | {"gradient_error": error}
    progress(f"splat: {row['splats']:,} splats: {row['speedup']:.2f}x")
    return row | {"blend_ms": _blend_ms(given, device)}


def measured(one: Scene, crowds: Sequence[Crowd], size: tuple[int, int]) -> Result:
    torch.manual_seed(0)
    with DeviceLock(one.means.device).held():
        rows = [row_of(one, crowd, size) for crowd in crowds]
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    return {"value": value, "target": TARGET, "peer": peer()[0], "rows": rows}


def measure(request: Request) -> Result:
    request.card("splat")
    if request.data is None:
        raise BadInput(f"splat needs --data, a folder with {FILE}")
    return measured(Scene.load(request.data / FILE, device=request.device), CROWDS, SIZE)


def headline(result: Result) -> str:
    slowest, least = (min(row[key] for row in result["rows"]) for key in ("speedup", "decibels"))
    return (
        f"{result['value']:.2f}x the speed of {result['peer']} (target {result['target']}x), "
        f"{slowest:.2f}x in the slowest row, at {least:.0f} dB or more"
    )


def _cells(row: Result) -> dict[str, object]:
    cells: dict[str, object] = {
        key.title(): f"{row[key]:,}" for key in ("splats", "seen", "entries")
    }
    cells |= {"Degree": row["degree"]} | {f"{k}, ms": f"{ms:.2f}" for k, ms in row["ms"].items()}
    cells |= {"Speedup": f"{row['speedup']:.2f}x", "dB": f"{row['decibels']:.0f}"}
    if "training" in row:
        cells["With the backward pass"] = f"{row['training']['speedup']:.2f}x"
    return cells


def section(results: list[Result]) -> list[str]:
    [result] = results
    stages = [
        {"Entries": f"{row['entries']:,}"} | {k: f"{ms:.3f}" for k, ms in row["blend_ms"].items()}
        for row in result["rows"]
    ]
    return [
        *("## Gaussian splatting", ""),
        f"`splat`: {headline(result)}. [The method](splatting.md#benchmark). {provenance(result)}.",
        *("", *table([_cells(row) for row in result["rows"]])),
        *("The blending alone, in ms, as the stages are added:", "", *table(stages)),
    ]

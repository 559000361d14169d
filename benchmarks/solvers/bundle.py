"""The time that bundle adjustment takes to reach a cost, beside Ceres and PyTorch."""

import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from benchmarks.rows import race_against
from benchmarks.solvers import bundle_in_ceres, scenes
from benchmarks.solvers.bundle_in_pytorch import Adjuster
from kernelwright.apps.least_squares import Factor, Solution, Variables, solve
from kernelwright.apps.least_squares.bal import CAMERA, Bundle, reprojection
from kernelwright.apps.least_squares.kernels.launching import built_for
from kernelwright.apps.least_squares.stages import stages_of
from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.base.tensors import dtype_name
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import medians, peak_memory, time_calls, time_span
from kernelwright.optimizer.criteria import OURS, fastest_of

FILE, TARGET, ROUNDS = "problem-49-7776-pre.txt", 10.0, 7
SLACK = 1e-3  # over the converged cost
COUNTED_OBSERVATIONS, COPIES, CITY = 10**6, 32, (356, 226_730)  # Dubrovnik's size
CERES_SECONDS = 4.0
PYTORCH, CERES = "PyTorch", "Ceres"
Compiler = Callable[[Any], Any]


def copies_of(bundle: Bundle, count: int) -> Bundle:
    """They share nothing."""
    cameras, points, *indices, pixels = (np.concatenate([each] * count) for each in bundle)
    copy = np.arange(count).repeat(len(bundle.pixels))
    shifted = indices[0] + copy * len(bundle.cameras), indices[1] + copy * len(bundle.points)
    return Bundle(cameras, points, *shifted, pixels)


def our_solve(bundle: Bundle, like: torch.Tensor) -> Callable[..., tuple[Solution, Any, Any]]:
    """From arrays on the device. Tracing, checks, sorting and allocation are part of each call."""
    tables = bundle.camera_records(), bundle.points, bundle.pixels
    records, spots, pixels = (torch.tensor(each).to(like) for each in tables)
    views, seen = (torch.tensor(each, device=like.device) for each in bundle[2:4])

    def call(target: float = 0.0) -> tuple[Solution, Any, Any]:
        cameras, points = Variables(records, CAMERA), Variables(spots)
        factor = Factor(reprojection, cameras[views], points[seen], pixels)
        solution = solve(factor, target_cost=target, device=like.device)
        return solution, solution[cameras], solution[points]

    return call


def _require_reached(name: str, adjusted: Bundle, target: float) -> None:
    """By NumPy in float64, with room for what float32 takes the cost to be."""
    if not (cost := scenes.cost_of(adjusted)) <= target * (1 + SLACK / 100):
        raise FailedRow(f"{name} ends at {cost}, over {target}")


def _compile_seconds(call: Callable[[], object], device: torch.device) -> float:
    """What a call takes longer with no cache, in memory or on disk."""
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty),
    ):
        stages_of.cache_clear()
        built_for.cache_clear()
        cold, warm = (time_span(lambda: None, call, device) for _ in range(2))
    return (cold - warm) / 1e3


def _ceres(bundle: Bundle, target: float) -> Result:
    """A linear solver that has not arrived in time is stopped, and its time counts as it is."""
    runs = bundle_in_ceres.runs(bundle, target, CERES_SECONDS)
    best = min(runs, key=lambda name: (runs[name]["cost"] > target, runs[name]["ms"]))
    return {"ms": runs[best]["ms"], "arrived": runs[best]["cost"] <= target, "runs": runs}


def _row(bundle: Bundle, like: torch.Tensor, target: float, compiled: Compiler) -> Result:
    device, ours = like.device, partial(our_solve(bundle, like), target)
    compile_seconds = _compile_seconds(ours, device)
    solution, *values = ours()
    _require_reached(OURS, bundle.with_values(*(each.cpu().numpy() for each in values)), target)
    torch.compiler.reset()
    calls: dict[str, Any] = {OURS: ours}
    for form, compiler in (("eager", lambda function: function), ("compiled", compiled)):
        for order in ("camera", "point"):
            peer, name = Adjuster(bundle, like, compiler, order == "camera"), f"{form}, by {order}"
            _require_reached(name, peer.adjusted(peer.run(target)), target)
            calls[name] = partial(peer.run, target)
    forms = time_calls({name: calls[name] for name in calls if name != OURS}, device, 1)
    best = fastest_of(tuple(forms), forms)
    samples = time_calls({OURS: ours, PYTORCH: calls[best]}, device, ROUNDS)
    return {
        "dtype": dtype_name(like.dtype),
        "steps": len(solution.iterations),
        "linear_iterations": sum(each.linear_iterations for each in solution.iterations),
        "form": best,
        "forms_ms": medians(forms),
        **race_against(PYTORCH, samples),
        "compile_seconds": compile_seconds,
        "bytes": peak_memory(ours, device),
    }


def _rows(name: str, bundle: Bundle, device: torch.device, compiled: Compiler) -> list[Result]:
    likes = [torch.empty(0, dtype=each, device=device) for each in (torch.float64, torch.float32)]
    converged = our_solve(bundle, likes[0])()[0]
    target, rows = converged.final_cost * (1 + SLACK), []
    for like in likes:
        row = _row(bundle, like, target, compiled)
        if like.dtype == torch.float64 and bundle_in_ceres.is_installed():
            row["ceres"] = _ceres(bundle, target)
            row["speedup"] = min(row["speedup"], row["ceres"]["ms"] / row["ms"][OURS])
        costs = {"initial_cost": converged.initial_cost, "target_cost": target}
        rows.append({"problem": name, "observations": len(bundle.pixels)} | costs | row)
        progress(f"{name}, {row['dtype']}: {row['speedup']:.2f}x, {row['ms']}")
    return rows


def measured(
    problems: Mapping[str, Bundle], device: torch.device, compiled: Compiler, least: int
) -> Result:
    with torch.no_grad(), DeviceLock(device).held():
        rows = [
            row for name, each in problems.items() for row in _rows(name, each, device, compiled)
        ]
    rows = [row | {"counted": row["observations"] >= least} for row in rows]
    value = statistics.geometric_mean(row["speedup"] for row in rows if row["counted"])
    return {"value": value, "target": TARGET, "rows": rows}


def problems_beside(ladybug: Bundle) -> dict[str, Bundle]:
    large = {f"Ladybug x {COPIES}": copies_of(ladybug, COPIES), "City": scenes.drawn_bundle(*CITY)}
    return {"Ladybug": ladybug} | large


def measure(request: Request) -> Result:
    device = request.card("bundle-adjust")
    if request.data is None:
        raise BadInput(f"bundle-adjust needs --data, a folder with {FILE}")
    problems = problems_beside(Bundle.read(request.data / FILE))
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    return measured(problems, device, compiled, COUNTED_OBSERVATIONS)


def headline(result: Result) -> str:
    slowest = min(row["speedup"] for row in result["rows"] if row["counted"])
    return (
        f"{result['value']:.1f}x the speed of the fastest peer from a million observations "
        f"(target {result['target']}x), {slowest:.1f}x in the slowest row"
    )


def _cells(row: Result) -> dict[str, object]:
    ceres = row.get("ceres")
    return {
        "Problem": row["problem"],
        "Observations": f"{row['observations']:,}",
        "Type": row["dtype"],
        "Cost": f"{row['initial_cost']:,.0f} to {row['target_cost']:,.0f}",
        "Steps (linear)": f"{row['steps']} ({row['linear_iterations']})",
        **{f"{name}, ms": f"{ms:.1f}" for name, ms in row["ms"].items()},
        f"{CERES}, ms": f"{'over ' * (not ceres['arrived'])}{ceres['ms']:,.0f}" if ceres else "",
        "Speedup": f"{row['speedup']:.1f}x",
        "Our compiling, s": f"{row['compile_seconds']:.1f}",
        "Our bytes per observation": f"{(row['bytes'] or 0) / row['observations']:.0f}",
    }


def section(results: list[Result]) -> list[str]:
    [result] = results
    method = "[The method](least-squares.md#benchmark)"
    summary = f"`bundle-adjust`: {headline(result)}. {method}. {provenance(result)}."
    return ["## Bundle adjustment", "", summary, "", *table([*map(_cells, result["rows"])])]

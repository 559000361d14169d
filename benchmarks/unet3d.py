"""A 3D diffusion U-Net, beside every mode of PyTorch in both layouts.

``optimize`` gives its peers the model's own layout, so the final race is run here.
"""

import copy
import functools
import os
import statistics
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

import kernelwright as kw
from benchmarks.markdown import provenance, table
from benchmarks.networks import Network
from benchmarks.request import Request, Result, require_every_row
from benchmarks.rows import race_against_fastest
from examples.diffusion3d.study import LAYOUTS
from kernelwright.base.errors import KernelwrightError
from kernelwright.base.files import home
from kernelwright.base.progress import progress
from kernelwright.measure.timer import Call, time_calls
from kernelwright.optimizer.bench import HUNG_AFTER, Bench
from kernelwright.optimizer.criteria import OURS
from kernelwright.optimizer.first_calls import compiled_peer
from kernelwright.optimizer.job import Job, Options
from kernelwright.optimizer.plan import AUTOTUNED, MAX_AUTOTUNE, PEERS
from kernelwright.optimizer.problems import opened
from kernelwright.search.workshop import Lane

TARGET, ROUNDS = 1.3, 15
NETWORKS = [
    Network(f"U-Net_{side}", "../../examples/diffusion3d/unet", {"side": side})
    for side in (128, 64)
]
_peers: dict[str, Call] = {}  # of a worker, which has one problem


@functools.cache
def _jobs(path: str, device: str) -> dict[str, Job]:
    """By layout. Weights and inputs are converted beforehand, which favours the peers."""
    torch.set_grad_enabled(False)
    with opened(Path(path), torch.device(device), tf32=True) as (_, job):
        (volumes, steps), _ = job.example
    return {
        name: Job(
            copy.deepcopy(job.model).to(memory_format=layout),  # type: ignore[call-overload]
            ((volumes.contiguous(memory_format=layout), steps), {}),
        )
        for name, layout in LAYOUTS.items()
    }


def prepare(path: str, device: str, layouts: list[str], modes: list[str]) -> None:
    for layout in layouts:
        job = _jobs(path, device)[layout]
        for mode in modes:
            _peers[f"{mode}, {layout}"] = compiled_peer(job, mode, job.example)


def race(path: str, device: str, export: str) -> dict[str, list[float]]:
    job = _jobs(path, device)["channels first"]
    fast = kw.load(export, job.model)
    ours = functools.partial(fast, *job.example[0])
    with job.lock.held_except_while_compiling():
        for _ in range(3):
            ours()
    with job.lock.held():
        samples = time_calls(_peers | {OURS: ours}, job.device, ROUNDS)
    if fallbacks := kw.report(fast)["calls"]["fallbacks"]:
        raise KernelwrightError(f"the plan was not run: {next(iter(fallbacks))}")
    return samples


def measure(request: Request) -> Result:
    device, paths = request.card("unet3d"), [network.written() for network in NETWORKS]
    bench = Bench(home() / "bench" / "unet3d", device, Options(request.budget), True, len(paths))
    imports = os.pathsep.join(sys.path)  # this package is not installed
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "4", "PYTHONPATH": imports}
    racers = {path: Lane(environment, __name__) for path in paths}
    tuners = {(path, layout): Lane(environment, __name__) for path in paths for layout in LAYOUTS}

    def ask(lane: Lane, function: str, path: Path, **more: Any) -> Future[Any]:
        given = {"path": str(path), "device": request.device, **more}
        return lane.submit(lambda worker: worker.call(function, HUNG_AFTER, **given))

    def ask_racers(modes: list[str]) -> list[Future[Any]]:
        return [ask(racers[p], "prepare", p, layouts=[*LAYOUTS], modes=modes) for p in paths]

    try:
        # Max-autotune takes minutes. It fills its caches first, so that it disturbs no search.
        slow = [AUTOTUNED, MAX_AUTOTUNE]
        tasks = ask_racers([mode for mode in PEERS if mode not in slow])
        tuned = {
            lane: ask(lane, "prepare", path, layouts=[layout], modes=[AUTOTUNED])
            for (path, layout), lane in tuners.items()
        }
        for lane, task in tuned.items():
            task.result()
            lane.abandon()
        progress("max-autotune has tuned its kernels")
        tasks += ask_racers(slow)
        require_every_row(optimized := bench.run(paths, request.timeout))
        for task in tasks:
            task.result()
        races = [ask(racers[p], "race", p, export=str(bench.out / p.stem)) for p in paths]
        rows = [row_of(row, task.result()) for row, task in zip(optimized, races, strict=True)]
    finally:
        for lane in (*racers.values(), *tuners.values()):
            lane.abandon()
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    return {"value": value, "target": TARGET, "budget_seconds": request.budget, "rows": rows}


def row_of(optimized: Result, samples: dict[str, list[float]]) -> Result:
    kept = ("problem", "plan", "verified", "floor_ms", "rewrites", "speedup_parts", "peak_bytes")
    return {name: optimized[name] for name in kept} | race_against_fastest(samples)


def headline(result: Result) -> str:
    verified = sum(row["verified"] for row in result["rows"])
    return (
        f"{result['value']:.2f}x the speed of the best mode and layout "
        f"(target {result['target']}x); {verified} of {len(result['rows'])} verified"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    columns = {f"{row['problem'].rpartition('_')[2]}³": row for row in reversed(result["rows"])}

    def line(name: str, cell: Any) -> dict[str, object]:
        return {"Milliseconds": name} | {side: cell(row) for side, row in columns.items()}

    def time_of(name: str, row: Result) -> str:
        return f"{row['ms'][name]:.2f}" + " (best peer)" * (name == row["best_peer"])

    lines = [line(name, functools.partial(time_of, name)) for name in result["rows"][0]["ms"]]
    lines += [
        line("the floor", lambda row: f"{row['floor_ms']:.2f}"),
        line("Speedup", lambda row: f"**{row['speedup']:.2f}x**"),
        line("Runs", lambda row: row["plan"]),
    ]
    search = f"{result['budget_seconds']:g} s of search each"
    text = f"`unet3d`: {headline(result)}. {provenance(result)}; {search}."
    return ["## A 3D U-Net", "", text, "", *table(lines)]

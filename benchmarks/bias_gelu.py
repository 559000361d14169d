"""A product, its bias and GELU in one generated kernel, at sizes that stay in the L2 cache."""

import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from benchmarks.rows import race_against_fastest
from kernelwright.base.settings import Settings
from kernelwright.base.tensors import dtype_name
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import find_regions
from kernelwright.judge.verify import verify
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import time_replays
from kernelwright.optimizer.criteria import OURS
from kernelwright.optimizer.graphs import compile_apart
from kernelwright.optimizer.peers import inductors_toolchain
from kernelwright.optimizer.plan import AUTOTUNED
from kernelwright.search.candidates import Candidate
from kernelwright.search.tuner import Tuner
from kernelwright.search.workshop import Workshop

TARGET = 1.1
SETTINGS = Settings(matmul_tf32=True, conv_tf32=True)
# Rows, columns and depth: three squares, and the first layer of BERT's feedforward.
SIZES = ((512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (512, 3072, 768))
CASES = [(size, torch.bfloat16) for size in (*SIZES, (2048, 3072, 768))]
CASES += [(size, torch.float32) for size in SIZES if size[2] < 2048]  # that would leave the cache
SEPARATE = ("cuBLAS, eager's tail", "cuBLAS, Inductor's tail")
EPILOGUE = "cuBLASLt's tanh epilogue"
CALLS_PER_REPLAY, ROUNDS = 100, 15


class Layer(torch.nn.Module):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(F.linear(x, weight, bias))


def inputs_of(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    rows, columns, depth = size
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth) * depth**-0.5
    return [each.to(device, dtype) for each in (x, weight, torch.randn(columns))]


def _peers() -> dict[str, Callable[..., Any]]:
    def compiled(mode: str) -> Callable[..., Any]:
        function = compile_apart(Layer.forward, mode=mode)
        return lambda *given: function(layer, given, {})

    layer = Layer()
    return {
        **dict(zip(SEPARATE, (layer, compiled("default")), strict=True)),
        AUTOTUNED: compiled(AUTOTUNED),
        EPILOGUE: lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True),
    }


def _row(winner: Candidate, inputs: list[Tensor]) -> Result:
    device, kernels, lock = inputs[0].device, winner.program.load(), DeviceLock(inputs[0].device)
    calls = {name: partial(peer, *inputs) for name, peer in _peers().items()}
    with inductors_toolchain(), lock.held_except_while_compiling():
        for call in calls.values():
            call()
    calls[OURS] = partial(kernels, *inputs)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    with lock.held():
        ours, eager = (lambda _, given: kernels(*given)[0]), (lambda _, given: Layer()(*given))
        if failure := verify(ours, eager, {}, tuple(inputs), device, SETTINGS).failure:
            raise FailedRow(f"{winner.name}: {failure}")
        for _ in range(ROUNDS):
            for name, call in calls.items():
                samples[name] += time_replays([call] * CALLS_PER_REPLAY, device, rounds=1)
    (rows, depth), columns = inputs[0].shape, len(inputs[1])
    return {
        "problem": f"{rows} x {columns} x {depth}, {dtype_name(inputs[0].dtype)}",
        "schedule": winner.name,
        **race_against_fastest(samples, SEPARATE),
    }


def measure(request: Request) -> Result:
    device = request.card("bias-gelu")
    SETTINGS.apply()
    torch.manual_seed(0)
    given = [inputs_of(size, dtype, device) for size, dtype in CASES]
    regions = [find_regions(to_aten(Layer(), each), SETTINGS)[0][0].region for each in given]
    with Workshop() as workshop:
        workshop.start(request.device)
        tuner = Tuner(device, SETTINGS, workshop, force=True, device_time=True)
        tuner.search(dict.fromkeys(regions, 1), request.budget * len(regions))
        winners = tuner.winners(regions, lambda _: True)
    if len(winners) < len(regions):
        raise FailedRow("some have no verified kernel")
    with torch.no_grad():
        rows = [_row(winners[r], inputs) for r, inputs in zip(regions, given, strict=True)]
    return summary(rows) | {"budget_seconds": request.budget, "settings": asdict(SETTINGS)}


def summary(rows: list[Result]) -> Result:
    def over(peer: str) -> float:
        return statistics.geometric_mean(row["ms"][peer] / row["ms"][OURS] for row in rows)

    return {
        "value": statistics.geometric_mean(row["speedup"] for row in rows),
        "target": TARGET,
        "over_fused": {peer: over(peer) for peer in (AUTOTUNED, EPILOGUE)},
        "rows": rows,
    }


def headline(result: Result) -> str:
    fused = " and ".join(f"{gain:.2f}x {peer}" for peer, gain in result["over_fused"].items())
    return (
        f"{result['value']:.2f}x the speed of cuBLAS with a separate tail "
        f"(target {result['target']}x); {fused}"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Rows x columns x depth": row["problem"],
            **{f"{name}, µs": f"{1e3 * ms:.1f}" for name, ms in row["ms"].items()},
            "Speedup": f"{row['speedup']:.2f}x",
        }
        for row in result["rows"]
    ]
    search = f"{result['budget_seconds']:g} s of search each"
    text = f"`bias-gelu`: {headline(result)}. {provenance(result)}; {search}."
    return ["## A product with its bias and GELU", "", text, "", *table(rows)]

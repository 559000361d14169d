"""Packed linear layers beside the dense library, on the weights of Llama-8B and 70B."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.library import linear_peers
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.rows import race_against_fastest, require_agreement
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import time_replays
from kernelwright.ops.linear import reference
from kernelwright.ops.linear.functional import PackedWeight, packed_linear
from kernelwright.ops.linear.packed import BITMAP, THREE_LAYERS, packed
from kernelwright.ops.linear.weights import Weight, quantize
from kernelwright.optimizer.criteria import OURS

# Outputs by inputs: queries with keys and values, attention's output, and the MLP's two ways.
SHAPES = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
SHAPES += [(10240, 8192), (8192, 8192), (28672, 8192), (8192, 28672)]
DENSE = "bf16"
ROTATED_BYTES = 200e6  # that pass through L2 before a weight is read again
ROUNDS, LEAST_CALLS, CHECKED_TOKENS = 7, 4, 256
Layer = Callable[[Tensor], Tensor]


class Contender(NamedTuple):
    """``made`` gives the layer on a new copy of its weight."""

    made: Callable[[], Layer]
    weight_bytes: int
    specification: Weight | None = None  # of one of ours


class Figure(NamedTuple):
    format: str
    tokens: tuple[int, ...]
    target: float
    peers: tuple[str, ...] = (DENSE,)  # the fastest of them counts
    shown: tuple[str, ...] = ()  # other libraries, formats and layouts
    zeros: float = 0.0


FIGURES = {
    "int8-linear": Figure("int8", (2048, 8192), 1.5, shown=("compiled _int_mm", "compiled FP8")),
    "nvfp4-linear": Figure("nvfp4", (1, 4, 8), 2.3, shown=("nvfp4-a4",)),
    "w4-linear": Figure("w4a8", (1, 8, 16), 1.2, (DENSE, "_weight_int4pack_mm"), ("w4a4",)),
    "sparse-linear-50": Figure("sparse", (1, 8, 16), 1.1, shown=(BITMAP, THREE_LAYERS), zeros=0.5),
    "sparse-linear-70": Figure("sparse", (1, 8, 16), 1.5, shown=(BITMAP, THREE_LAYERS), zeros=0.7),
}


def _ours(dense: Tensor, format: str, layout: str | None = None) -> Contender:
    weight = quantize(dense, format)
    matrix, inputs = packed(weight, layout)

    def made() -> Layer:
        own: Any = {k: v.clone() for k, v in vars(matrix).items() if isinstance(v, Tensor)}
        return partial(
            packed_linear, weight=PackedWeight(dataclasses.replace(matrix, **own), inputs)
        )

    return Contender(made, matrix.records.nbytes, weight)


def contender(name: str, dense: Tensor, format: str) -> Contender:
    if name == DENSE:
        return Contender(lambda: partial(F.linear, weight=dense.clone()), dense.nbytes)
    if name in linear_peers.PEERS:
        function, operands = linear_peers.PEERS[name](dense)
        made = lambda: partial(function, *map(torch.clone, operands))  # noqa: E731
        return Contender(made, operands[0].nbytes)
    if name in (BITMAP, THREE_LAYERS):
        return _ours(dense, format, name)
    return _ours(dense, format if name == OURS else name)


def pruned(rows: int, columns: int, zeros: float, device: torch.device) -> Tensor:
    """Each row loses its smallest weights, as under Wanda."""
    dense = torch.randn(rows, columns, device=device) * columns**-0.5
    if zeros:
        dense *= dense.abs() > dense.abs().kthvalue(round(zeros * columns), keepdim=True).values
    return dense.bfloat16()


def checked_error(name: str, got: Tensor, x: Tensor, dense: Tensor, weight: Weight | None) -> float:
    """Relative to the unquantized product. Ours must also be its format's exact result, rounded."""
    some = slice(len(x) % 7, None, max(len(x) // CHECKED_TOKENS, 1)) if len(x) > 16 else slice(None)
    got, x = got[some], x[some]
    if weight is not None:
        exact = reference.linear(x, weight, within=torch.float64)
        require_agreement(name, got, exact.to(x.dtype), exact)
    plain = F.linear(x.float(), dense.float())
    return float((got - plain).norm() / plain.norm())


def _row(figure: Figure, x: Tensor, dense: Tensor, field: Mapping[str, Contender]) -> Result:
    calls, errors = {}, {}
    copies = int(ROTATED_BYTES // min(each.weight_bytes for each in field.values())) + 2
    for name, each in field.items():
        layers = [each.made() for _ in range(copies)]
        errors[name] = checked_error(name, layers[0](x), x, dense, each.specification)
        count = copies * -(-LEAST_CALLS * (1 if len(x) > 16 else 5) // copies)
        calls[name] = [partial(f, x) for f in itertools.islice(itertools.cycle(layers), count)]
    samples: dict[str, list[float]] = {name: [] for name in field}
    for _, name in itertools.product(range(ROUNDS), field):
        samples[name] += time_replays(calls[name], x.device, rounds=1)
    return {
        "shape": list(dense.shape),
        "tokens": len(x),
        "route": calls[OURS][0].keywords["weight"].route(len(x)),
        "errors": errors,
        "weight_bytes": {name: each.weight_bytes for name, each in field.items()},
        **race_against_fastest(samples, figure.peers),
    }


def measure(name: str, request: Request) -> Result:
    return measured(FIGURES[name], request.card(name))


def measured(figure: Figure, device: torch.device) -> Result:
    rows = []
    torch.manual_seed(0)
    with torch.no_grad(), DeviceLock(device).held():
        for shape in SHAPES:
            dense = pruned(*shape, figure.zeros, device)
            names = *figure.peers, *figure.shown, OURS
            field = {each: contender(each, dense, figure.format) for each in names}
            for tokens in figure.tokens:
                x = torch.randn(tokens, shape[1], dtype=dense.dtype, device=device)
                rows.append(_row(figure, x, dense, field))
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    return {"value": value, "target": figure.target, "peers": figure.peers, "rows": rows}


def headline(result: Result) -> str:
    rows, peers = result["rows"], result["peers"]
    over = {
        name: statistics.geometric_mean(row["ms"][name] / row["ms"][OURS] for row in rows)
        for name in rows[0]["ms"].keys() - {OURS, *peers * (len(peers) == 1)}
    }
    peer = peers[0] if len(peers) == 1 else f"the faster of {' and '.join(peers)}"
    return (
        f"{result['value']:.2f}x the speed of {peer} (target {result['target']}x), "
        f"{min(row['speedup'] for row in rows):.2f}x in the slowest row; "
        + ", ".join(f"{gain:.2f}x {name}" for name, gain in sorted(over.items()))
    )


def section(results: list[Result]) -> list[str]:
    lines = ["## The library's linear layers", ""]
    for result in results:
        rows = [
            {
                "Outputs x inputs": " x ".join(map(str, row["shape"])),
                "Tokens": row["tokens"],
                **{f"{name}, µs": f"{1e3 * ms:.1f}" for name, ms in row["ms"].items()},
                "Speedup": f"{row['speedup']:.2f}x",
            }
            for row in result["rows"]
        ]
        lines += [
            f"`{result['name']}`: {headline(result)}. {provenance(result)}.",
            "",
            *table(rows),
        ]
    return lines

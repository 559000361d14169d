"""A transformer block with the propagation mixer, beside the same block with attention."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from benchmarks.library import attention
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.rows import race_against, require_agreement
from kernelwright.apps.propagation import PropagationMixer
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import time_calls
from kernelwright.ops.propagation import launching
from kernelwright.optimizer.criteria import OURS, fastest_of

TARGET, ROUNDS = 2.0, 9
BLOCK, MIXER, SDPA = "block", "mixer", "SDPA"
QUERIES_AT_ONCE = 512  # in float64, where all scores are stored


class Case(NamedTuple):
    batch: int
    side: int
    dim: int = 1024  # ViT-L's
    heads: int = 16


CASES = [Case(8, 128), Case(32, 64), Case(128, 32)]  # the first one's block is the figure


class Attention(nn.Module):
    def __init__(self, case: Case, backend: str) -> None:
        super().__init__()
        self.heads, self.backend = case.heads, attention.BACKENDS[backend]
        self.qkv, self.out = nn.Linear(case.dim, 3 * case.dim), nn.Linear(case.dim, case.dim)

    def forward(self, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if tokens.dtype == torch.float64:
            parts = [
                F.scaled_dot_product_attention(some, k, v) for some in q.split(QUERIES_AT_ONCE, 2)
            ]
            attended = torch.cat(parts, 2)
        else:
            with sdpa_kernel(self.backend):
                attended = F.scaled_dot_product_attention(q, k, v)
        return self.out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dim: int, mixer: nn.Module) -> None:
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(dim), mixer
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )

    def forward(self, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        tokens = tokens + self.mixer(self.norm(tokens), grid)
        return tokens + self.mlp(tokens)


def fastest_backend(case: Case, tokens: Tensor) -> str:
    qkv = tokens.repeat(1, 1, 3).unflatten(-1, (3, case.heads, -1)).permute(2, 0, 3, 1, 4)
    shape = attention.Case(case.batch, case.heads, case.heads, case.side**2, case.side**2, False)
    calls = attention.peers(shape, *qkv)
    return fastest_of(tuple(calls), time_calls(calls, tokens.device, 3))


def check(name: str, got: Tensor, model: nn.Module, tokens: Tensor, grid: tuple[int, int]) -> None:
    """The last sample, against eager PyTorch without our kernels."""
    with mock.patch.object(launching, "plan_for", return_value=None):
        plain = model(tokens[-1:], grid)
        exact = copy.deepcopy(model).double()(tokens[-1:].double(), grid)
    require_agreement(name, got[-1:], plain, exact)


def _rows(case: Case, device: torch.device, compiled: Callable[[nn.Module], Any]) -> list[Result]:
    grid = case.side, case.side
    tokens = torch.randn(case.batch, case.side**2, case.dim, dtype=torch.bfloat16, device=device)
    backend = fastest_backend(case, tokens)
    mixers = {OURS: PropagationMixer(case.dim), SDPA: Attention(case, backend)}
    blocks = {name: Block(case.dim, mixer) for name, mixer in mixers.items()}
    rows = []
    for part, models in ((BLOCK, blocks), (MIXER, mixers)):
        calls = {}
        for name, model in models.items():
            calls[name] = partial(compiled(model.to(tokens).eval()), tokens, grid)
            check(f"{name}'s {part} on {grid}", calls[name](), model, tokens, grid)
        samples = time_calls(calls, device, ROUNDS)
        described = case._asdict() | {"part": part, "backend": backend}
        rows.append(described | race_against(SDPA, samples))
    return rows


def measured(cases: Sequence[Case], device: torch.device, backend: str = "inductor") -> Result:
    torch.manual_seed(0)
    compiled: Any = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    with torch.no_grad(), DeviceLock(device).held():
        rows = [row for case in cases for row in _rows(case, device, compiled)]
    return {"value": rows[0]["speedup"], "target": TARGET, "rows": rows}


def measure(request: Request) -> Result:
    device = request.card("gspn-block")
    return measured(CASES, device)


def headline(result: Result) -> str:
    block, mixer = result["rows"][:2]
    return (
        f"{result['value']:.2f}x the speed of the same block with SDPA at {block['side'] ** 2:,} "
        f"tokens (target {result['target']}x), and {mixer['speedup']:.1f}x for the mixer alone"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Tokens": f"{row['side'] ** 2:,}",
            "Batch": row["batch"],
            "Part": row["part"],
            "Fastest backend": row["backend"],
            **{f"{name}, ms": f"{ms:.2f}" for name, ms in row["ms"].items()},
            "Speedup": f"{row['speedup']:.2f}x",
        }
        for row in result["rows"]
    ]
    summary = (
        f"`gspn-block`: {headline(result)}. Both are {result['rows'][0]['dim']} wide, compiled, "
        f"and run inference in bfloat16. They compute different functions. {provenance(result)}."
    )
    return ["## The propagation block", "", summary, "", *table(rows)]

"""Exact and sparse attention, beside each backend of ``scaled_dot_product_attention``."""

import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.rows import race_against_fastest, require_agreement
from kernelwright.base.settings import Settings
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import Call, time_calls, time_replays, time_span
from kernelwright.ops import exact_attention, select_blocks, sparse_attention
from kernelwright.ops.attention import reference
from kernelwright.optimizer.criteria import OURS, Samples


class Case(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    is_causal: bool = True

    def __str__(self) -> str:
        kind = "decode" if self.queries == 1 else "causal" if self.is_causal else "full"
        return (
            f"{self.keys:,} tokens, {kind}, batch {self.batch}, {self.heads}/{self.key_heads} heads"
        )


DEPTH, BLOCK, TOP_K, LOCAL_BLOCKS = 128, 128, 16, 1
SCALE = DEPTH**-0.5
EXACT_TARGET, SPARSE_TARGET = 0.8, 5.0
EXACT_CASES = [
    Case(2**14 // tokens, heads, key_heads, tokens, tokens, is_causal)
    for tokens in (2**12, 2**13, 2**14)
    for heads, key_heads, is_causal in ((64, 4, True), (16, 16, True), (16, 16, False))
]
# The first of each is the figure.
PREFILL_CASES = [Case(1, 64, 4, tokens, tokens) for tokens in (2**17, 2**20)]
DECODE_CASES = [Case(8, 64, 4, 1, tokens) for tokens in (2**17, 2**20)]
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
MOST_MATH_ELEMENTS = 2**30  # in the math backend's scores, or its repeated keys
ROUNDS, SLOW_ROUNDS, CALLS_PER_REPLAY = 15, 3, 4
HEADS_AT_A_TIME = 8  # for the longest dense prefill, whose queries then have under 2**31 elements
CHECKED_TOKENS = 16  # in each of three places


def inputs_of(case: Case, device: torch.device) -> list[Tensor]:
    """Queries, keys and values, and the index branch's queries and keys."""
    keys = case.key_heads, case.keys
    shapes = (case.heads, case.queries), keys, keys, (case.key_heads, case.queries), (case.keys,)
    return [torch.randn(case.batch, *s, DEPTH, dtype=torch.bfloat16, device=device) for s in shapes]


def dense(backend: str, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(BACKENDS[backend]):
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def peers(case: Case, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Call]:
    """Those that run, each once already. To decode, a group's heads can also pose as queries."""
    forms = {"": q}
    if case.queries == 1:
        forms[", heads folded"] = q.view(case.batch, case.key_heads, -1, DEPTH)
    is_small = case.batch * case.heads * max(case.queries, DEPTH) * case.keys <= MOST_MATH_ELEMENTS
    found: dict[str, Call] = {}
    for backend in [name for name in BACKENDS if name != "math" or is_small]:
        for suffix, queries in forms.items():
            call = partial(dense, backend, queries, k, v, case.is_causal and case.queries > 1)
            try:
                with warnings.catch_warnings(action="ignore"):  # why the backend declines
                    call()
            except RuntimeError:
                continue
            found[backend + suffix] = call
    return found


def check_exact(case: Case, got: Tensor, qkv: Sequence[Tensor]) -> None:
    def expected(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference.attention(q, k, v, None, 0 if case.is_causal else None, SCALE)

    require_agreement(case, got, expected(*qkv), expected(*(each.double() for each in qkv)))


def _windows(case: Case, device: torch.device) -> list[tuple[slice, Tensor]]:
    """The first, middle and last queries, each with their positions."""
    count = min(CHECKED_TOKENS, case.queries)
    positions = torch.arange(case.keys - case.queries, case.keys, device=device)
    firsts = sorted({0, (case.queries - count) // 2, case.queries - count})
    return [(slice(at, at + count), positions[at : at + count]) for at in firsts]


def check_picks(case: Case, picks: Tensor, index_q: Tensor, index_k: Tensor) -> None:
    """Rounding may swap two blocks that nearly tie, so their scores are compared instead."""
    for sample in range(case.batch):
        for tokens, positions in _windows(case, picks.device):
            ours, q, k = (
                picks[sample, None, :, tokens],
                index_q[sample, None],
                index_k[sample, None],
            )
            given = q[:, :, tokens].double(), k.double(), None
            best = reference.select_blocks(*given, positions[:1], BLOCK, TOP_K, LOCAL_BLOCKS)
            scores = reference.block_scores(*given, positions[None], BLOCK)
            scores = F.pad(scores, (1, 0), value=-torch.inf)  # for an empty slot
            got, exact = (scores.gather(3, each.long() + 1) for each in (ours, best))
            require_agreement(f"{case}, selection", got.float(), exact.float(), exact)


def check_sparse(case: Case, got: Tensor, qkv: Sequence[Tensor], picks: Tensor) -> None:
    """A key head at a time, so that float64 fits beside a million tokens."""
    by_head = [each.view(case.batch * case.key_heads, 1, -1, *each.shape[2:]) for each in qkv]
    results = got.view(by_head[0].shape)
    for q, k, v, out, chosen in zip(*by_head, results, picks.flatten(0, 1), strict=True):
        for tokens, positions in _windows(case, got.device):
            rest = chosen[None, None, tokens], None, positions[:1], BLOCK, SCALE
            wide_q, wide_k, wide_v = q[:, :, tokens].double(), k.double(), v.double()
            expected = reference.block_sparse_attention(q[:, :, tokens], k, v, *rest)
            exact = reference.block_sparse_attention(wide_q, wide_k, wide_v, *rest)
            require_agreement(case, out[:, :, tokens], expected, exact)


def _row(case: Case, samples: Samples) -> Result:
    return {
        "problem": str(case),
        "tokens": case.keys,
        "rounds": len(samples[OURS]),
        **race_against_fastest(samples),
    }


def _in_turns(calls: Mapping[str, Call], rounds: int, time: Callable[[Call], float]) -> Samples:
    samples: Samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(time(call))
    return samples


def exact_row(case: Case, device: torch.device, rounds: int = ROUNDS) -> Result:
    q, k, v, *_ = inputs_of(case, device)
    ours = partial(exact_attention, q, k, v, is_causal=case.is_causal, enable_gqa=True, force=True)
    check_exact(case, ours(), (q, k, v))
    row = _row(case, time_calls({**peers(case, q, k, v), OURS: ours}, device, rounds))
    flops = 4 * q.numel() * case.keys / (2 if case.is_causal else 1)
    return row | {"tflops": flops / row["ms"][OURS] / 1e9}


def _checked_sparse(case: Case, device: torch.device) -> tuple[Call, list[Tensor]]:
    q, k, v, index_q, index_k = inputs_of(case, device)
    picks = select_blocks(index_q, index_k, force=True)
    check_picks(case, picks, index_q, index_k)
    ours = partial(sparse_attention, q, k, v, index_q, index_k, force=True)
    check_sparse(case, ours(), (q, k, v), picks)
    return ours, [q, k, v]


def prefill_row(case: Case, device: torch.device, rounds: int = SLOW_ROUNDS) -> Result:
    ours, qkv = _checked_sparse(case, device)
    calls = {**peers(case, *qkv), OURS: ours}
    return _row(case, _in_turns(calls, rounds, lambda call: time_span(lambda: None, call, device)))


def longest_prefill_row(case: Case, device: torch.device, backend: str) -> Result:
    """Dense attention takes half a minute here, so only one backend is timed, and once."""
    ours, (q, k, v) = _checked_sparse(case, device)
    group = case.heads // case.key_heads

    def share(first: int) -> None:
        k_head, v_head = (each[:, first // group, None] for each in (k, v))
        dense(backend, q[:, first : first + min(HEADS_AT_A_TIME, group)], k_head, v_head, True)

    def whole() -> None:
        for first in range(0, case.heads, min(HEADS_AT_A_TIME, group)):
            share(first)

    theirs = time_span(partial(share, 0), whole, device)
    return _row(case, {backend: [theirs], OURS: [time_span(lambda: None, ours, device)]})


def decode_row(case: Case, device: torch.device) -> Result:
    def replayed(call: Call) -> float:
        return statistics.median(time_replays([call] * CALLS_PER_REPLAY, device, rounds=3))

    ours, qkv = _checked_sparse(case, device)
    return _row(case, _in_turns({**peers(case, *qkv), OURS: ours}, 2 * SLOW_ROUNDS, replayed))


def _lock(request: Request) -> DeviceLock:
    device = request.card("attention")
    Settings().apply()
    torch.manual_seed(0)
    return DeviceLock(device)


def measure_exact(request: Request) -> Result:
    with (lock := _lock(request)).held():
        rows = [exact_row(case, lock.device) for case in EXACT_CASES]
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    return {"value": value, "target": EXACT_TARGET, "rows": rows}


def measure_prefill(request: Request) -> Result:
    with (lock := _lock(request)).held():
        first = prefill_row(PREFILL_CASES[0], lock.device)
        longest = longest_prefill_row(PREFILL_CASES[1], lock.device, first["best_peer"])
    return {"value": first["speedup"], "target": SPARSE_TARGET, "rows": [first, longest]}


def measure_decode(request: Request) -> Result:
    with (lock := _lock(request)).held():
        rows = [decode_row(case, lock.device) for case in DECODE_CASES]
    return {"value": rows[0]["speedup"], "target": SPARSE_TARGET, "rows": rows}


FIGURES = {"attention": measure_exact, "msa-prefill": measure_prefill, "msa-decode": measure_decode}
METHODS = {
    "attention": "Our kernel is forced: by default these calls go to PyTorch's.",
    "msa-prefill": "The index branch is included. Its inputs are random, so blocks are chosen "
    "evenly. In the last row only the first row's best backend is timed, once.",
    "msa-decode": "The index branch is included. Calls are replayed from CUDA graphs.",
}


def headline(result: Result) -> str:
    text = f"{result['value']:.2f}x the speed of the fastest dense SDPA backend"
    target = f"(target {result['target']:g}x)"
    if result["name"] == "attention":
        return f"{text} {target}"
    first, last = result["rows"]
    longest = f"{last['speedup']:.2f}x at {last['tokens']:,}"
    return f"{text} at {first['tokens']:,} tokens {target}; {longest}"


def section(results: list[Result]) -> list[str]:
    lines = ["## Attention", "", f"All tensors are bfloat16, with heads of {DEPTH} channels.", ""]
    for result in results:
        names = dict.fromkeys(name for row in result["rows"] for name in row["ms"])
        rows = [
            {
                "Problem": row["problem"],
                **{f"{n}, ms": f"{row['ms'][n]:,.3f}" if n in row["ms"] else "" for n in names},
                "Speedup": f"{row['speedup']:.2f}x",
            }
            for row in result["rows"]
        ]
        text = f"`{result['name']}`: {headline(result)}. {METHODS[result['name']]}"
        lines += [f"{text} {provenance(result)}.", "", *table(rows)]
    return lines

"""CuSeT-style masks and weights. The idea is published; every formula and number here is ours."""

import bisect
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.agents.settings import CPP, CUDA, TRITON

PERCENTILE = 0.2
MOST_GAP, LEAST_DOUBTS = 2, 3  # confident tokens between two doubtful ones; those in a region
# Lines on indices, bounds, barriers, shared memory, atomics, warps and the launch.
_SENSITIVE = {
    TRITON: r"program_id|num_programs|arange|tl\.(?:load|store|atomic_\w+|debug_barrier)|mask"
    r"|num_warps|num_stages|cdiv|next_power_of_2|descriptor|block_ptr|\bgrid\b|\w\[\(",
    CUDA: r"(?:thread|block)Idx|(?:block|grid)Dim|__sync\w+|__shared__|atomic[A-Z_]|__shfl|__ballot"
    r"|barrier|\b(?:warp|lane)|<<<|__launch_bounds__|CudaKernel\(|\bif \(.*[<>]",
    CPP: r"#pragma omp|omp_get_|atomic|CppKernel\(|\b(?:if|for) \(.*[<>]",
}
PROSE, CODE, SENSITIVE, KEPT = range(4)  # what a token belongs to


def marks_of(reply: str, spans: Sequence[tuple[int, int]], language: str) -> list[int]:
    """For each token's characters. The last is the end token, which is kept like the fences."""
    lines, marks, fence = reply.split("\n"), [], ""
    for line in lines:
        ticks = re.match("`*", bare := line.strip())[0]  # type: ignore[index]
        if bare == fence if fence else len(ticks) >= 3:
            fence = "" if fence else ticks
            marks.append(KEPT)
        elif fence:
            marks.append(SENSITIVE if re.search(_SENSITIVE[language], line) else CODE)
        else:
            marks.append(PROSE)
    ends = [*accumulate(len(line) + 1 for line in lines)]
    touched = (
        marks[bisect.bisect(ends, start) : bisect.bisect(ends, max(start, end - 1)) + 1]
        for start, end in spans[:-1]
    )
    return [*map(max, touched), KEPT]


class Shaping(NamedTuple):
    mask: Tensor  # the tokens that count
    share: float  # of the doubtful tokens, those in sensitive regions
    regions: int  # that are sensitive


def shaping(log_probs: Tensor, marks: Sequence[int], confidence: float) -> Shaping:
    """With a ``confidence`` of 0 no token is in doubt."""
    probabilities = log_probs.detach().float().exp().cpu()
    is_sure = probabilities >= min(confidence, float(probabilities.quantile(PERCENTILE)))
    doubts, runs = (~is_sure).nonzero()[:, 0].tolist(), list[list[int]]()
    for at in (each for each in doubts if marks[each] in (CODE, SENSITIVE)):
        if not runs or at - runs[-1][-1] - 1 > MOST_GAP:
            runs.append([])
        runs[-1].append(at)
    regions = [r for r in runs if len(r) >= LEAST_DOUBTS and SENSITIVE in marks[r[0] : r[-1] + 1]]
    mask = is_sure | (torch.tensor(marks) == KEPT)
    mask[[at for region in regions for at in region]] = True
    share = sum(map(len, regions)) / max(len(doubts), 1)
    return Shaping(mask.to(log_probs.device), share, len(regions))

"""The attention figures' rows at toy sizes, and that their checks can fail."""

import pytest
import torch

from benchmarks.library import attention as figures
from benchmarks.library.attention import Case
from benchmarks.request import Request
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.ops import select_blocks, sparse_attention
from kernelwright.optimizer.criteria import OURS

ORIGIN = {"device": "a card", "software": {"torch": "2"}, "commit": "0" * 40}


def test_rows_become_a_section(device):
    exact = figures.exact_row(Case(1, 2, 1, 20, 20), device, rounds=1)
    first = figures.prefill_row(Case(1, 4, 2, 2, 2), device, rounds=1)
    longest = figures.longest_prefill_row(Case(1, 2, 1, 3, 3), device, first["best_peer"])
    assert {"flash", "math", OURS} <= set(exact["ms"])
    assert set(longest["ms"]) == {first["best_peer"], OURS}
    assert exact["speedup"] == pytest.approx(exact["ms"][exact["best_peer"]] / exact["ms"][OURS])
    results = [
        {"name": "attention", "value": 0.9, "target": 0.8, "rows": [exact], **ORIGIN},
        {"name": "msa-prefill", "value": 6.0, "target": 5.0, "rows": [first, longest], **ORIGIN},
    ]
    page = "\n".join(figures.section(results))
    assert "0.90x the speed of the fastest dense SDPA backend (target 0.8x)" in page
    assert "at 2 tokens (target 5x)" in page and "| 3 tokens, causal, batch 1, 2/1 heads |" in page


def test_every_decode_peer_sees_all_keys(device):
    case = Case(2, 4, 2, 1, 40)
    qkv = figures.inputs_of(case, device)[:3]
    peers = figures.peers(case, *qkv)
    assert {"math", "math, heads folded"} <= set(peers)
    for call in peers.values():
        figures.check_exact(case._replace(is_causal=False), call().reshape(qkv[0].shape), qkv)


def test_a_wrong_block_or_result_ends_the_figure():
    case = Case(2, 4, 2, 1, 20 * figures.BLOCK)
    *qkv, index_q, index_k = figures.inputs_of(case, torch.device("cpu"))
    picks, out = select_blocks(index_q, index_k), sparse_attention(*qkv, index_q, index_k)
    figures.check_picks(case, picks, index_q, index_k)
    figures.check_sparse(case, out, qkv, picks)
    picks[1, 1, 0, -1] = min(set(range(20)) - set(picks[1, 1, 0].tolist()))
    with pytest.raises(KernelwrightError, match="selection"):
        figures.check_picks(case, picks, index_q, index_k)
    with pytest.raises(KernelwrightError, match="needs every row"):
        figures.check_sparse(case, out, qkv, picks)


@pytest.mark.parametrize("name", figures.FIGURES)
def test_a_figure_needs_a_card(name):
    with pytest.raises(BadInput, match="on a GPU"):
        figures.FIGURES[name](Request(device="cpu"))

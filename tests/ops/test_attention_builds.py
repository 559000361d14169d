"""Every kernel that a default call launches compiles for a card, fits it and has no race."""

import pytest
import torch

from kernelwright.base.target import Target
from kernelwright.ops.attention import dense, selection, sparse
from kernelwright.ops.attention.problems import Dense, Selection, Sparse
from kernelwright.runtime import build, hazards
from tests.ops.build_support import compiled_in_place_of_launched

TOKENS = 2**14


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def exact(target, queries, dtype=torch.bfloat16, mask=None):
    q, k = empty(2, 32, queries, 128, dtype=dtype), empty(2, 8, TOKENS, 128, dtype=dtype)
    mask = mask and empty(2, 1, queries, TOKENS, dtype=mask)
    problem = Dense.of(q, k, k, mask, is_causal=True, bottom_right=True)
    dense.launch(problem, dense.choices(problem, target)[0], q, k, k, mask, 0.1)


def minimax(target, queries):
    index = empty(2, 4, queries, 128), empty(2, TOKENS, 128), None, None
    scoring = Selection.of(*index, 128, 16, 1)
    picks = selection.launch(scoring, selection.choice_for(scoring, target), *index)
    k = empty(2, 4, TOKENS, 128)
    given = empty(2, 64, queries, 128), k, k, picks, None, None
    problem = Sparse.of(*given, 128)
    sparse.launch(problem, sparse.choice_for(problem, target), *given, 0.1)


CALLS = {
    "prefill": lambda target: exact(target, TOKENS),
    "decode": lambda target: exact(target, 1),
    "masked": lambda target: exact(target, TOKENS, torch.float16, torch.bool),
    "float32": lambda target: exact(target, TOKENS, torch.float32),
    "float64": lambda target: exact(target, TOKENS, torch.float64, torch.bool),
    "sparse prefill": lambda target: minimax(target, TOKENS),
    "sparse decode": lambda target: minimax(target, 1),
}


@pytest.mark.parametrize("card", ["sm_90", "sm_80"])
@pytest.mark.parametrize("name", CALLS)
def test_the_default_kernels(monkeypatch, name, card):
    kernels = compiled_in_place_of_launched(monkeypatch, target := Target.named(card))
    CALLS[name](target)
    assert kernels
    for kernel in kernels.values():
        assert kernel.metadata.shared <= target.shared_bytes, kernel.name
        if "wgmma" in kernel.asm["ptx"]:
            assert hazards.early_write(build.machine_code(kernel)) is None, kernel.name
            if "float" not in name and name != "masked":
                assert build.resources(kernel).spilled_bytes == 0, kernel.name

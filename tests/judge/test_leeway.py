import pytest
import torch

from kernelwright.base.settings import Settings
from kernelwright.judge.leeway import Leeway
from kernelwright.judge.reference import WithAllowedError, truncate_to_tf32
from kernelwright.judge.ruling import Expected, Rejection, Ruler

TF32 = Settings(matmul_tf32=True)


def is_accepted(convert, draw):
    a, b = draw(64, 512), draw(512, 64)

    def product(truncates):
        with WithAllowedError(TF32, truncates):
            return {"output": a @ b}

    ruler = Ruler(torch.device("cpu"))
    expected = Expected(product(False), {"output": a.double() @ b.double()})
    leeway = Leeway(ruler, expected, list, lambda *_: {}, lambda: product(True), lambda: 0)
    try:
        ruler.rule({"output": convert(a).flip(1) @ convert(b).flip(0)}, expected, leeway.excuses)
    except Rejection:
        return False
    return True


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_where_tf32_is_allowed_it_may_truncate(draw):
    assert is_accepted(truncate_to_tf32, draw)


def test_tf32_does_not_admit_bfloat16():
    assert not is_accepted(lambda factor: factor.bfloat16().float(), torch.randn)

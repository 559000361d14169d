import contextlib
from unittest import mock

import torch

from kernelwright.base.target import Target
from kernelwright.measure.compare import compare
from kernelwright.ops import settings
from kernelwright.ops.linear import reference
from kernelwright.runtime.interpreter import interpreting
from tests.compiler.emulation import emulated_on


@contextlib.contextmanager
def kernels_on(device, target="sm_90"):
    """On the CPU, operators then run their kernels too. It gives the target."""
    if device.type == "cuda":
        yield settings.target_of(device)
        return
    card = Target.named(target)
    pretending = mock.patch.object(settings, "target_of", lambda _: card)
    with pretending, emulated_on(device), interpreting():
        yield card


def drawn(rows, columns, device, dtype=torch.bfloat16, zeros=0.0):
    """Rows and stretches of columns differ in size, so that a misplaced scale shows."""
    sizes = torch.rand(rows, 1).add(0.2) * torch.arange(columns).div(11).sin().mul(1.5).exp()
    values = torch.randn(rows, columns) * sizes * (torch.rand(rows, columns) >= zeros)
    return values.to(device, dtype)


def assert_right(got, x, weight, bias=None):
    """Within a rounding of the format's exact result."""
    exact = reference.linear(x, weight, bias, torch.float64)
    theirs = reference.linear(x, weight, bias).to(x.dtype)
    assert compare(got, theirs, exact).failure is None

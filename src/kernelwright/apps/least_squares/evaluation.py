"""Plain symbolic kernels, and the choice of where passes run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.apps.arrays import Device, computing, device_for, returned_like
from kernelwright.apps.least_squares.kernels.launching import TYPES, CudaRunner
from kernelwright.apps.least_squares.layout import Layout, Slot, Term
from kernelwright.apps.least_squares.linearized import Derived
from kernelwright.apps.least_squares.plain import PlainRunner
from kernelwright.apps.least_squares.problem import Factor, Variables
from kernelwright.apps.least_squares.stages import Stages
from kernelwright.apps.least_squares.symbolic.expressions import Expr
from kernelwright.apps.least_squares.symbolic.passes import Pass, Row
from kernelwright.base.errors import BadInput
from kernelwright.ops import settings


def runner_for(device: torch.device) -> type[CudaRunner | PlainRunner]:
    return CudaRunner if settings.has_kernels(device) else PlainRunner


def variables_of(factors: Sequence[Factor]) -> list[Variables]:
    """The free ones if there are any, which decide the type and the device."""
    every = [argument.variables for factor in factors for argument in factor._arguments]
    return [each for each in every if each._is_free] or every


def placed(
    factors: Sequence[Factor], dtype: torch.dtype | None, device: Device
) -> tuple[torch.dtype, torch.device]:
    tables = [each._table for each in variables_of(factors)]
    if dtype is None:
        # As in a product, a lone number does not widen arrays.
        arrays = [each for each in tables if each.numel() > 1] or tables
        is_narrow = all(each.is_floating_point() and each.itemsize <= 4 for each in arrays)
        dtype = torch.float32 if is_narrow else torch.float64
    if dtype not in TYPES:
        raise BadInput(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
    return dtype, device_for(device, next((each for each in tables if each.is_cuda), None))


@functools.lru_cache(maxsize=64)
def _stages(term: Term, slots: tuple[Slot, ...]) -> Stages:
    rows: list[Sequence[Expr]] = [term.results]
    for columns in map(Derived(term).jacobian, slots):
        rows.append([each for row in zip(*columns, strict=True) for each in row])
    stores = {Row(f"results_{at}", len(values)): values for at, values in enumerate(rows)}
    whole = Pass(term.name, f"factors_{term.number}", stores, written=term.results)
    return {"evaluate": (whole.optimized(),)}


def evaluated(layout: Layout, term: Term, slots: Sequence[Slot]) -> list[Tensor]:
    """The results [N, M], and their Jacobian [N, M, freedoms] by each slot."""
    runner = runner_for(layout.device)(layout, _stages(term, tuple(slots)))
    runner.run("evaluate")
    results, *jacobians = (runner.arrays[f"results_{at}"] for at in range(len(slots) + 1))
    return [results, *(each.unflatten(1, (len(term.results), -1)) for each in jacobians)]


def evaluate(
    function: Callable[..., Any],
    *arguments: Any,
    jacobians: bool = False,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Any:
    """Applies ``function`` to each row of the arguments, which are those of a ``Factor``.

    The result is [N] for a scalar, and else [N, M]. With ``jacobians``, it comes with a list of
    [N, M, freedoms], one for each argument that is ``Variables`` and not wholly fixed.
    """
    factors = [Factor(function, *arguments)]
    with computing():
        layout = Layout(factors, *placed(factors, dtype, device), sorts=False)
        slots = [slot for slot in layout.slots[0] if jacobians and slot.block.is_free]
        results, *found = evaluated(layout, layout.terms[0], slots)
    results = results[:, 0] if isinstance(layout.returned[0], Expr) else results
    like = variables_of(factors)[0]._given
    shown = [returned_like(like, each.contiguous()) for each in (results, *found)]
    return (shown[0], shown[1:]) if jacobians else shown[0]

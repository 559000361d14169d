"""Variables and factors, as users state them."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernelwright.apps.arrays import as_tensor, is_dense_and_real, refusals_as_bad_input
from kernelwright.apps.least_squares.losses import LOSSES
from kernelwright.apps.least_squares.symbolic.kinds import Kind
from kernelwright.base.errors import BadInput
from kernelwright.base.tensors import dtype_name

MOST_ITEMS = 2**31 - 2**20  # indices are int32, and a warp counts past the end


def _tensor(name: str, given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        with refusals_as_bad_input():
            given = np.asarray(given)
        if given.dtype.kind not in "fiub":
            raise BadInput(f"{name} must hold real numbers, not {given.dtype}")
        given = as_tensor(given)
    if not is_dense_and_real(given):
        raise BadInput(f"{name} must be a dense array of real numbers")
    if given.dim() and len(given) > MOST_ITEMS:
        raise BadInput(f"{name} may have {MOST_ITEMS:,} rows, not {len(given):,}")
    return given.detach()


class Variables:
    """Many variables of one kind, with a row of ``values`` for each.

    ``kind`` is ``float``, a vector's length, ``Rotation``, ``Pose``, or a tuple of these. By
    default, [N] are scalars and [N, D] are vectors. ``fixed`` is one flag, one for each variable,
    or one for each of their degrees of freedom. ``variables[indices]`` picks one for each factor.
    """

    def __init__(self, values: Any, kind: Any = None, *, fixed: Any = False) -> None:
        self._given, table = values, _tensor("values", values)
        self._shape, shape = table.shape, [*table.shape]
        if table.dim() not in (1, 2):
            raise BadInput(f"values must have a row for each variable, not the shape {shape}")
        self._table = table[:, None] if table.dim() == 1 else table
        by_shape = float if table.dim() == 1 else shape[1]
        self._kind = Kind.of(by_shape if kind is None else kind)
        if self._table.shape[1] != self._kind.size:
            raise BadInput(f"values of this kind must be [N, {self._kind.size}], not {shape}")

        flags, each = _tensor("fixed", fixed), (len(table), self._kind.freedoms)
        if flags.dtype != torch.bool or flags.shape not in ((), each[:1], each, (1, each[1])):
            raise BadInput(
                f"fixed must be one bool, or bools of the shape [{each[0]}], {[*each]} or "
                f"{[1, each[1]]}, not {dtype_name(flags.dtype)} of the shape {[*flags.shape]}"
            )
        self._is_free = bool(len(table)) and (flags.dim() > 0 or not flags)
        self._fixed = flags.reshape(len(flags), -1) if flags.dim() and self._is_free else None

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, indices: Any) -> "Picked":
        places = _tensor("indices", indices)
        is_whole = not places.is_floating_point() and places.dtype != torch.bool
        if places.dim() > 1 or (places.numel() and not is_whole):
            found = f"{dtype_name(places.dtype)} of the shape {[*places.shape]}"
            raise BadInput(f"indices must be one integer or a vector of them, not {found}")
        return Picked(self, places.reshape(-1))

    __iter__ = None  # indexing never ends


class Picked(NamedTuple):
    variables: Variables
    indices: Tensor | None  # None takes them in order
    is_private: bool = False  # constants that belong to one factor

    @property
    def rows(self) -> int:
        return len(self.variables if self.indices is None else self.indices)


def _picked(argument: Any) -> Picked:
    if isinstance(argument, Picked):
        return argument
    if isinstance(argument, Variables):
        return Picked(argument, None)
    constants = Variables(torch.atleast_1d(_tensor("a constant", argument)), fixed=True)
    constants._given = argument
    return Picked(constants, None, is_private=True)


class Factor:
    """A residual function, applied to each row of its arguments. A single row serves all.

    An argument is ``Variables``, ``variables[indices]``, or a number or array of constants.
    ``loss`` and ``f_scale`` are SciPy's, and act on the squared norm of the whole residual.
    """

    def __init__(
        self,
        residual: Callable[..., Any],
        *arguments: Any,
        loss: str = "linear",
        f_scale: float = 1.0,
    ) -> None:
        if not callable(residual) or not arguments:
            raise BadInput("a Factor takes a function, and then its arguments")
        self._residual, self._name = residual, str(getattr(residual, "__name__", "the residual"))
        if not isinstance(loss, str) or loss not in LOSSES:
            raise BadInput(f"loss must be one of {', '.join(LOSSES)}, not {loss!r}")
        if not isinstance(f_scale, numbers.Real) or not 0 < f_scale < math.inf:
            raise BadInput(f"f_scale must be a positive number, not {f_scale!r}")
        self._loss: str = loss
        self._scale: float = float(f_scale)
        self._arguments: list[Picked] = [*map(_picked, arguments)]
        rows = [each.rows for each in self._arguments]
        counts = set(rows) - {1} or {1}
        if len(counts) > 1:
            raise BadInput(
                f"the arguments of {self._name} have {', '.join(map(str, rows))} rows, but each "
                "needs a row for every factor, or one row for all"
            )
        self._count: int = counts.pop()

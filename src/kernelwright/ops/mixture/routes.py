"""Gives each component the cheapest arithmetic that is accurate enough for it.

An expanded distance, ``x² - 2 x·mean + mean²``, loses as many bits as its terms are larger than
the result. That ratio is a component's *cancellation*: about the squared distance of its mean from
the data's centre, in its own standard deviations. Its variance loses as many.
"""

import functools
import math
from enum import IntEnum

import torch
from torch import Tensor

from kernelwright.ops import settings
from kernelwright.ops.mixture import launching, operators
from kernelwright.ops.mixture.reference import Reference
from kernelwright.ops.mixture.values import Components, Frame, Mixture, Moments, Scores, diagonal


class Route(IntEnum):
    TF32 = 0
    FLOAT32 = 1
    FLOAT64 = 2
    DIRECT = 3  # in float64, from differences


# The most cancellation on each route. Logits are then within about 0.03 under TF32, 0.002 for other
# float32 data, and 1e-6 for float64 data.
TF32_LIMIT, FLOAT32_LIMIT = 2.0**6, 2.0**13
FLOAT64_LIMITS = {torch.float32: 2.0**42, torch.float64: 2.0**32}
# Float16's range holds 40 bits, so 22 are left only for values within 2**-18 of the largest.
RANGE_FLOOR, LEAST_WEIGHT = 2.0**-18, 2.0**-26
LARGEST_SCALE = 2.0**40  # of a feature or an inverse deviation, so that float32 holds its square
BIT = math.log(2)


def routes_needed(mixture: Mixture, frame: Frame, dtype: torch.dtype) -> Tensor:
    """For each component, without waiting for the device. Parameters with NaN need the last."""
    factors, shifts = mixture.factors, mixture.means - frame.centre
    is_full, is_spherical = factors.dim() == 3, factors.shape[1:] == (1,)
    precisions, squares = factors.square(), shifts.square()
    if is_full:  # correlated features cancel each other too
        precisions, squares = precisions.sum(2), squares + diagonal(mixture.covariances)
    terms = squares * precisions
    cancellation = terms.sum(1)
    units = (
        frame.units.amax(0, keepdim=True).expand_as(frame.units) if is_spherical else frame.units
    )
    floor = (precisions * units.square()).sum(1) * RANGE_FLOOR
    suits_float32 = (cancellation + floor <= FLOAT32_LIMIT) & (mixture.weights >= LEAST_WEIGHT)
    suits_float32 &= torch.maximum(precisions, units.square()).amax(1) <= LARGEST_SCALE**2
    if is_spherical:
        # Its kernel rounds the points before it expands anything, but only scales for the rows.
        suits_float32 &= squares.amax(1) <= (2 * units[0]).square()
        routes = torch.full_like(cancellation, Route.TF32, dtype=torch.int64)
    else:  # each feature's rounding is independent
        routes = torch.where(terms.norm(dim=1) <= TF32_LIMIT, Route.TF32, Route.FLOAT32)
    routes = routes.where(suits_float32, Route.FLOAT64)
    if is_full:  # it always takes differences
        return routes
    return routes.where(cancellation <= FLOAT64_LIMITS[dtype], Route.DIRECT)


def _narrows_products(device: torch.device) -> bool:
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


class _Kernels:
    def __init__(self, components: Components, frame: Frame, tf32: bool) -> None:
        self.given, self.centre, self.tf32 = (*frame, *components), frame.centre, tf32

    def scores(self, x: Tensor) -> Scores:
        densities, peaks, labels = operators.scores(x, *self.given, self.tf32)
        return Scores(densities * BIT, peaks * BIT, labels)

    def moments(self, x: Tensor, outside: Tensor | None = None) -> tuple[Tensor, Moments]:
        in_bits = None if outside is None else (outside / BIT).float()
        densities, counts, first, second = operators.sums(x, *self.given, in_bits, self.tf32)
        return densities * BIT, Moments.of_sums(counts, first, second, self.centre)


class Evaluator:
    """Takes blocks of rows, and joins what each route finds. ``needed`` is on the host."""

    def __init__(
        self,
        components: Components,
        frame: Frame,
        dtype: torch.dtype,
        needed: Tensor,
        uses_kernels: bool = True,
    ) -> None:
        device = components.means.device
        uses_kernels &= settings.has_kernels(device) and launching.covers(components)
        is_narrow = _narrows_products(device)
        # PyTorch has no strict product while its flags allow a narrow one.
        if dtype == torch.float64 or (is_narrow and not uses_kernels):
            self._least = Route.FLOAT64
        else:
            self._least = Route.TF32 if is_narrow else Route.FLOAT32
        self.routes = self.routes_for(needed)
        taken = self.routes.unique().tolist()
        self.parts: list[_Kernels | Reference] = []
        self.members: list[Tensor] = []  # of each part, if there are several
        for route in taken:
            some = components
            if len(taken) > 1:
                self.members.append((self.routes == route).nonzero()[:, 0].to(device))
                some = components.at(self.members[-1])
            if route < Route.FLOAT64 and uses_kernels:
                self.parts.append(_Kernels(some, frame, route == Route.TF32))
            else:
                kind = torch.float32 if route < Route.FLOAT64 else torch.float64
                self.parts.append(Reference(some, frame.centre, kind, route == Route.DIRECT))

    def routes_for(self, needed: Tensor) -> Tensor:
        """One strict component makes all strict, which costs less than two sets of passes."""
        least = Route.FLOAT32 if Route.FLOAT32 in needed else Route.TF32
        return needed.clamp(min=max(self._least, least))

    @property
    def only_queues(self) -> bool:
        """Whether the host never waits for the device, and takes no harm from NaN."""
        return len(self.parts) == 1 and isinstance(self.parts[0], _Kernels)

    def _in_order(self, pieces: list[Tensor], dim: int = 0) -> Tensor:
        if not self.members:
            return pieces[0]
        return torch.cat(pieces, dim).index_select(dim, torch.cat(self.members).argsort())

    def scores(self, x: Tensor) -> Scores:
        found = [part.scores(x) for part in self.parts]
        for at, members in enumerate(self.members):
            found[at] = found[at]._replace(labels=members[found[at].labels])
        return functools.reduce(Scores.joined, found)

    def moments(self, x: Tensor) -> tuple[Tensor, Moments]:
        """After the rows' log densities."""
        first, *others = self.parts
        if not others:
            return first.moments(x)
        densities = [part.scores(x).densities.double() for part in others]
        of_first, moments = first.moments(x, functools.reduce(torch.logaddexp, densities))
        densities, found = [of_first.double(), *densities], [moments]
        for at, part in enumerate(others, 1):
            outside = functools.reduce(torch.logaddexp, densities[:at] + densities[at + 1 :])
            found.append(part.moments(x, outside)[1])
        whole = Moments(*(self._in_order([*pieces]) for pieces in zip(*found, strict=True)))
        return functools.reduce(torch.logaddexp, densities), whole

    def logits(self, x: Tensor) -> Tensor:
        """[N, K], which only an evaluator without kernels can give."""
        return self._in_order([p.logits(x) for p in self.parts if isinstance(p, Reference)], 1)

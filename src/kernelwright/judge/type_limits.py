"""Keeps what a model reads from ``torch.finfo`` the same when it runs in float64."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

import torch
import torch._dynamo  # imported while `watching`, it would keep the stand-in for good


class TypeLimits:
    """``x.clamp(min=torch.finfo(x.dtype).tiny)`` is another function of a float64 ``x``, and the
    difference would count as allowed error. A model may mix types, so each call site has its own.
    """

    def __init__(self) -> None:
        self.asked_for: dict[tuple[CodeType, int], torch.dtype] = {}

    @contextmanager
    def watching(self, in_float64: bool) -> Iterator[None]:
        """A run at the user's precision teaches the types, and one in float64 gets their limits."""
        real = torch.finfo

        def finfo(type: torch.dtype | None = None) -> torch.finfo:
            caller = sys._getframe(1)
            site, dtype = (caller.f_code, caller.f_lasti), type or torch.get_default_dtype()
            if not in_float64:
                self.asked_for[site] = dtype
            return real(self.asked_for.get(site, dtype) if dtype == torch.float64 else dtype)

        torch.finfo = finfo  # type: ignore[assignment, misc]
        try:
            yield
        finally:
            torch.finfo = real  # type: ignore[misc]

"""Compares all that a call returns or changes, leaf by leaf."""

from typing import Any

import torch

from kernelwright.measure.compare import Comparison, compare

# If the allowed error reaches this share of the output on every probe, zeros would nearly pass.
BLIND_SHARE = 0.5


def compare_all(
    got: dict[str, Any],
    allowed: dict[str, Any],
    exact: dict[str, Any],
    scales: dict[str, float],
    **options: Any,
) -> dict[str, Comparison]:
    """``options`` are those of ``compare``."""
    if unexpected := [path for path in got if path not in allowed and path not in exact]:
        return {unexpected[0]: Comparison("PyTorch neither returns nor changes it")}
    comparisons = {}
    for path, theirs in allowed.items():
        ours = got.get(path)
        if path not in got:
            comparisons[path] = Comparison("it is missing, or was not updated")
        elif isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor):
            comparisons[path] = compare(
                ours, theirs, exact.get(path, theirs), scales.get(path, 0.0), **options
            )
        elif isinstance(theirs, float) and isinstance(ours, float):
            numbers = (torch.tensor(ours), torch.tensor(theirs))
            truth = torch.tensor(exact[path], dtype=torch.float64)
            comparisons[path] = compare(*numbers, truth, **options)
        elif type(ours) is not type(theirs) or (isinstance(ours, (int, str)) and ours != theirs):
            comparisons[path] = Comparison(f"it is {ours!r:.60}, not {theirs!r:.60}")
    return comparisons

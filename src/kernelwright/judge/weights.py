"""Finds the reference's weights in a candidate, which may have named them otherwise."""

from collections.abc import Callable

import torch

from kernelwright.judge.values import Weights


def state_of(model: torch.nn.Module) -> Weights:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def match_names(reference: Weights, candidate: Weights) -> dict[str, str]:
    """Reference name to candidate name. Both were built from one seed, and are as built.

    Names decide first, then equal values, then equal shapes in the order of definition.
    """

    def same_values(theirs: str, ours: str) -> bool:
        a, b = reference[theirs], candidate[ours]
        return a.dtype == b.dtype and torch.equal(a.flatten().to(b.device), b.flatten())

    def same_last_name(theirs: str, ours: str) -> bool:  # tells one zero vector from another
        return ours.endswith(theirs.rpartition(".")[2]) and same_values(theirs, ours)

    def same_shape(theirs: str, ours: str) -> bool:
        return reference[theirs].shape == candidate[ours].shape

    rules: list[Callable[[str, str], bool]] = [same_last_name, same_values, same_shape]
    matches = {
        name: name
        for name, weight in reference.items()
        if name in candidate and candidate[name].numel() == weight.numel()
    }
    for rule in rules:
        for theirs in (name for name in reference if name not in matches):
            taken, size = set(matches.values()), reference[theirs].numel()
            for ours, weight in candidate.items():
                if ours not in taken and weight.numel() == size and rule(theirs, ours):
                    matches[theirs] = ours
                    break
    return matches

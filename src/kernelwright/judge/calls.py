"""One call of a model, made in the same way by the oracle and by the runners."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kernelwright.judge.probes import Probe
from kernelwright.judge.values import Weights, is_float, leaves

Seen = dict[str, Any]  # tensors and Python values, by path
INPUTS, OUTPUT = "inputs", "output"


@dataclass(frozen=True)
class Call:
    inputs: list[Any] | dict[str, Any]
    output_gradients: dict[str, torch.Tensor] | None = None  # by path; None is forward only


@dataclass(frozen=True)
class Batch:
    """Calls that are made back to back, starting from these weights and this random state."""

    weights: Weights
    calls: list[Call]
    seed: int
    probe: Probe  # that its inputs were drawn for


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From what ``get_inputs`` returns."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, (list, tuple)) else (inputs,), {}


def weight_path(name: str) -> str:
    return f"weights[{name!r}]"


def input_tensors(call: Call) -> dict[str, torch.Tensor]:
    return {path: v for path, v in leaves(call.inputs, INPUTS) if isinstance(v, torch.Tensor)}


def perform(forward: Callable[..., Any], call: Call, trainable: Weights) -> Seen:
    """The outputs, and gradients if the call asks for them. The caller sets the grad mode."""
    inputs, gradients = call.inputs, call.output_gradients
    sources = {}
    if gradients is not None:
        sources = {p: t.requires_grad_() for p, t in input_tensors(call).items() if is_float(t)}
        sources |= {weight_path(name): weight for name, weight in trainable.items()}
    result = forward(**inputs) if isinstance(inputs, Mapping) else forward(*inputs)
    if isinstance(result, torch.Tensor):
        seen = {OUTPUT: result}
    else:
        seen = {path: _from_numpy(value) for path, value in leaves(result, OUTPUT)}
    if not gradients:
        return seen
    for path, gradient in gradients.items():
        if getattr(seen.get(path), "shape", None) != gradient.shape:
            return seen  # the comparison says what is wrong with it
        if not seen[path].requires_grad:
            raise RuntimeError(f"{path} has no backward pass")
    found = torch.autograd.grad(
        [seen[path] for path in gradients],
        list(sources.values()),
        list(gradients.values()),
        materialize_grads=True,
    )
    return seen | {f"gradient of {path}": g for path, g in zip(sources, found, strict=True)}


def views_of_inputs(seen: Seen, call: Call) -> list[str]:
    def memories(values: Seen) -> dict[str, int]:
        dense = {
            p: v for p, v in values.items() if type(v) is torch.Tensor and v.layout == torch.strided
        }
        return {path: tensor.untyped_storage().data_ptr() for path, tensor in dense.items()}

    given = set(memories(input_tensors(call)).values()) - {0}  # which is every empty tensor's
    return [path for path, address in memories(seen).items() if address in given]


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return value.item() if isinstance(value, np.generic) else value


def as_tensor(number: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A Python float is judged as any single value is."""
    tensor = torch.tensor(number, dtype=torch.float64).to(device, dtype)
    tensor.came_from = "Python"  # type: ignore[attr-defined]
    return tensor


def plain(value: object) -> Any:
    """What is compared of a value that is no tensor. Of an opaque object, only its class."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (set, frozenset)):
        return repr(sorted(map(repr, value)))
    by_value = isinstance(value, (torch.dtype, complex, bytes, range))
    return repr(value) if by_value else f"<{type(value).__name__}>"

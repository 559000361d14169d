"""New inputs and weights for every call, from seeds that no runner sees."""

import contextlib
import math
import random
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelwright.base.errors import BadInput
from kernelwright.judge.calls import INPUTS, as_arguments
from kernelwright.judge.probes import Probe, seed_generators, varied_input, varied_weight
from kernelwright.judge.problem import Problem, blamed_on_user
from kernelwright.judge.values import (
    Weights,
    copied_tensor,
    is_float,
    leaves,
    storage,
    tensors_within,
    unchanged,
    with_tensors,
)

JITTER = 0.1  # relative, for inputs that get_inputs does not draw anew


def is_mask(tensor: torch.Tensor) -> bool:
    """Two distinct values are a structure that a kernel may rely on, not a sample."""
    if tensor.numel() <= 2:
        return False
    low, high = tensor.aminmax()
    return bool((low != high) & ((tensor == low) | (tensor == high)).all())


class Draws:
    def __init__(
        self,
        problem: Problem,
        sizes: tuple[tuple[int, ...], ...],
        device: torch.device,
        seed: int | None,
    ) -> None:
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self.problem, self.sizes, self.device = problem, sizes, device
        self.kept_on = device
        self._drawn_on = device
        try:
            first = self._as_given()
        except BadInput:
            if device.type == "cpu":
                raise
            self._drawn_on = torch.device("cpu")  # far slower, but all that some problems can do
            first = self._as_given()
        one, other = dict(leaves(first, INPUTS)), dict(leaves(self._as_given(), INPUTS))
        tensors = {path: v for path, v in one.items() if isinstance(v, torch.Tensor)}
        stored = {p for p, v in tensors.items() if p in other and unchanged(v, other[p])}
        self._variable = {p for p, v in tensors.items() if is_float(v) and not is_mask(v)}
        self._jittered = stored & self._variable
        self.are_fresh = bool(self._variable or tensors.keys() - stored)
        self.has_negatives = any(bool(tensors[path].min() < 0) for path in self._variable)
        self.has_numbers = any(type(value) is float for value in one.values())

    def next_seed(self) -> int:
        return self._seeds.getrandbits(62)

    def _as_given(self) -> Any:
        # On the CPU this would change nothing but the speed of every torch call.
        place = self._drawn_on if self._drawn_on.type == "cuda" else contextlib.nullcontext()
        blame = blamed_on_user("get_inputs", self.problem.path)
        seed_generators(self.device, self.next_seed())
        with blame, place:
            args, keywords = as_arguments(self.problem.module.get_inputs())
        seed_generators(self.device, self.next_seed())  # get_inputs may have set a seed of its own
        inputs = keywords or list(args)
        order = list(dict.fromkeys(map(id, tensors_within(inputs))))
        if len(self.sizes) > len(order):
            raise BadInput(f"{len(self.sizes)} sizes were given for {len(order)} tensor input(s)")
        sizes = dict(zip(order, self.sizes, strict=False))
        return with_tensors(inputs, lambda t: self._resized(t, sizes.get(id(t))))

    def _resized(self, tensor: torch.Tensor, size: tuple[int, ...] | None) -> torch.Tensor:
        if tensor.device != self.device:
            tensor = copied_tensor(tensor, self.device)
        if size is None or size == tensor.shape:
            return tensor.detach()
        with blamed_on_user(f"making an input of size {list(size)}"):
            picks = torch.randint(tensor.numel(), (math.prod(size),), device=self.device)
            return tensor.detach().flatten()[picks].view(size)

    def inputs(self, probe: Probe) -> Any:
        inputs = self._as_given()
        paths = {id(value): path for path, value in leaves(inputs, INPUTS)}

        def varied(tensor: torch.Tensor) -> torch.Tensor:
            path = paths[id(tensor)]
            if path in self._jittered:
                values = storage(tensor := copied_tensor(tensor))
                values.mul_(torch.empty_like(values).uniform_(1 - JITTER, 1 + JITTER))
            if path in self._variable and probe.scale is not None:
                tensor = varied_input(probe, tensor)
            return self.kept(tensor)

        inputs = with_tensors(inputs, varied)
        return tree_map_only(float, lambda v: 0.75 * v, inputs) if probe.varies_numbers else inputs

    def weights(self, given: Weights, probe: Probe) -> Weights:
        """Tied weights stay tied."""
        if not probe.perturbs_weights:
            return given
        names = {id(weight): name for name, weight in given.items()}

        def varied(weight: torch.Tensor) -> torch.Tensor:
            if not is_float(weight) or is_mask(weight):
                return weight
            return self.kept(varied_weight(names[id(weight)], weight.to(self.device), probe))

        seed_generators(self.device, self.next_seed())
        return with_tensors(given, varied)

    def output_gradient(self, like: torch.Tensor) -> torch.Tensor:
        return self.kept(torch.randn(like.shape, dtype=like.dtype, device=self.device))

    def kept(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.device == self.kept_on else copied_tensor(tensor, self.kept_on)

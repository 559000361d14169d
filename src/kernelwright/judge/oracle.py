"""What the reference makes of a batch. It runs in the supervisor, out of a candidate's reach."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.base.errors import is_out_of_memory
from kernelwright.base.settings import Settings, cudnn_autotuning_off
from kernelwright.judge.calls import (
    Batch,
    Call,
    Seen,
    as_tensor,
    input_tensors,
    perform,
    plain,
    views_of_inputs,
    weight_path,
)
from kernelwright.judge.draws import is_mask
from kernelwright.judge.probes import private_rng
from kernelwright.judge.reference import InFloat64, WithAllowedError, attributes_widened, widened
from kernelwright.judge.type_limits import TypeLimits
from kernelwright.judge.values import (
    Weights,
    copied_tensor,
    is_float,
    storage,
    tensors_within,
    unchanged,
    with_tensors,
)
from kernelwright.judge.weights import state_of

CPU = torch.device("cpu")
Convert = Callable[[torch.dtype], torch.dtype]


def _same(dtype: torch.dtype) -> torch.dtype:
    return dtype


class Oracle:
    """Each method gives, per call, its outputs and the inputs and weights that it changed."""

    def __init__(self, model: torch.nn.Module, device: torch.device, settings: Settings) -> None:
        self.model, self.device, self.settings = model, device, settings
        self.kept_on = device
        self.stateful = True  # a call depends on those before it, by buffers or random numbers
        self.draws_random_numbers = False
        self.differentiable: list[str] = []  # the outputs that have a backward pass
        self.views: set[str] = set()  # the outputs that have shared an input's memory
        self._multiplies_in_tf32 = False
        self._limits = TypeLimits()
        state, buffers = state_of(model), model.named_buffers(remove_duplicate=False)
        self._trainable = {name for name, weight in state.items() if weight.requires_grad}
        self._constants = {name: buffer for name, buffer in buffers if name not in state}

    def plain(self, batch: Batch, indices: Sequence[int]) -> list[Seen]:
        return self._observe(batch, indices, contextlib.nullcontext(), _same, self.device)

    def allowed(self, batch: Batch, indices: Sequence[int]) -> list[Seen]:
        """With all the error that the settings allow."""
        if self.device.type != "cuda":
            return self.plain(batch, indices)
        mode = WithAllowedError(self.settings)
        results = self._observe(batch, indices, mode, _same, self.device)
        self._multiplies_in_tf32 |= mode.has_rounded
        return results

    def truncated(self, batch: Batch, indices: Sequence[int]) -> list[Seen]:
        """With factors cut to TF32 rather than rounded, wherever the settings allow TF32."""
        if not self._multiplies_in_tf32:
            return [{} for _ in indices]
        mode = WithAllowedError(self.settings, truncates=True)
        return self._observe(batch, indices, mode, _same, self.device)

    def nudged(self, batch: Batch, indices: Sequence[int], seed: int, size: float) -> list[Seen]:
        """With every float input and weight off by up to ``size`` of itself."""

        def nudge(tensor: torch.Tensor) -> torch.Tensor:
            if not is_float(tensor) or is_mask(tensor):
                return tensor
            values = storage(tensor := copied_tensor(tensor))
            values.mul_(torch.empty_like(values).uniform_(-1, 1).mul_(size).add_(1))
            return tensor

        with private_rng(self.device, seed):
            return self.allowed(with_tensors(batch, nudge), indices)

    def exact(self, batch: Batch, indices: Sequence[int]) -> list[Seen]:
        """In float64: on the host, if that takes more memory than the card has."""
        floats = [tensor for tensor in tensors_within(batch) if is_float(tensor)]
        mode = InFloat64(max(floats, key=torch.numel).dtype if floats else torch.float32)

        def observed(on: torch.device) -> list[Seen]:
            with attributes_widened(self.model):
                return self._observe(batch, indices, mode, widened, on)

        try:
            return observed(self.device)
        except RuntimeError as error:
            if self.device == CPU or not is_out_of_memory(error):
                raise
        torch.cuda.empty_cache()
        return observed(CPU)

    def _observe(
        self, batch: Batch, indices: Sequence[int], mode: Any, convert: Convert, on: torch.device
    ) -> list[Seen]:
        def private(value: Any) -> Any:
            return with_tensors(value, lambda t: copied_tensor(t, on, convert(t.dtype)))

        def changed(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> Seen:
            return {p: after[p] for p, t in before.items() if not unchanged(t, after[p])}

        is_wide, backward = isinstance(mode, InFloat64), batch.calls[0].output_gradients is not None
        weights: Weights = private(batch.weights | self._constants)
        trainable = {
            n: weights[n].requires_grad_() for n in weights if backward and n in self._trainable
        }

        def forward(*args: Any, **keywords: Any) -> Any:
            with mode if is_wide else contextlib.nullcontext(), self._limits.watching(is_wide):
                return torch.func.functional_call(self.model, weights, args, keywords)

        results = []
        with private_rng(self.device, batch.seed), cudnn_autotuning_off():
            random_before = self._random_state()
            for index in range(indices[-1] + 1) if self.stateful else indices:
                call: Call = private(batch.calls[index])
                around = contextlib.nullcontext() if is_wide else mode
                with torch.set_grad_enabled(backward), around:
                    seen = perform(forward, call, trainable)
                if backward and not call.output_gradients:
                    self.differentiable = [
                        p for p, v in seen.items() if is_float(v) and v.requires_grad
                    ]
                if index not in indices:
                    continue
                if convert is _same:  # in float64 a cast copies nothing
                    self.views.update(views_of_inputs(seen, call))
                seen |= changed(input_tensors(batch.calls[index]), input_tensors(call))
                if index == len(batch.calls) - 1 and self.stateful:
                    updated = changed(batch.weights, weights)
                    seen |= {weight_path(name): weight for name, weight in updated.items()}
                del call
                results.append({path: self._kept(value, convert) for path, value in seen.items()})
            self.draws_random_numbers |= not torch.equal(random_before, self._random_state())
        return results

    def _kept(self, value: Any, convert: Convert) -> Any:
        if type(value) is float:
            return as_tensor(value, convert(torch.float32), self.kept_on)
        if not isinstance(value, torch.Tensor):
            return plain(value)
        # A later call may update a buffer that this one returned.
        kept = value.detach().to(self.kept_on, copy=self.stateful)
        kept.came_from = str(value.device)  # type: ignore[attr-defined]
        return kept

    def _random_state(self) -> torch.Tensor:
        on_card = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_card])

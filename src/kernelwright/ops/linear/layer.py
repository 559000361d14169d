"""A linear layer that holds a packed weight."""

from typing import Any

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.ops.linear.formats import FORMATS, INT4
from kernelwright.ops.linear.functional import (
    PackedWeight,
    QuantizedInput,
    check_is_packed,
    packed_linear,
)
from kernelwright.ops.linear.packed import Inputs, Matrix, packed, unpacked
from kernelwright.ops.linear.validation import check_weight
from kernelwright.ops.linear.weights import TENSORS, Weight

ROTATED = "rotated"  # a key of the state_dict
_OF_MATRIX = ("records", "offsets", "group_scales", "row_scales")
_OF_INPUTS = ("smoothing", "input_scale")


class PackedLinear(torch.nn.Module):
    """Stands in for ``nn.Linear`` in inference. A cast of the module leaves its weight as it is.

    Its ``state_dict`` has the weight's plain form, and so does not depend on the kernels.
    """

    def __init__(self, weight: PackedWeight | Weight, bias: Tensor | None = None) -> None:
        super().__init__()
        if isinstance(weight, Weight):
            weight = PackedWeight(*packed(weight))
        check_is_packed(weight)
        self._hold(weight._matrix, weight._inputs)
        if bias is not None and getattr(bias, "shape", None) != (self.out_features,):
            raise BadInput(f"the bias must be a tensor of the shape [{self.out_features}]")
        is_plain = bias is not None and not isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", torch.nn.Parameter(bias, False) if is_plain else bias)  # type: ignore[arg-type]

    def _hold(self, matrix: Matrix, inputs: Inputs) -> None:
        self.out_features, self.in_features = matrix.rows, matrix.columns
        self._layout, self._record_bytes = matrix.layout, matrix.record_bytes
        self._dtype, self._is_grouped = matrix.dtype, matrix.is_grouped
        self.format, self._rotated = inputs.format, inputs.rotated
        for owner, names in ((matrix, _OF_MATRIX), (inputs, _OF_INPUTS)):
            for name in names:
                self.register_buffer(f"_{name}", getattr(owner, name), persistent=False)

    @property
    def packed_weight(self) -> PackedWeight:
        sizes = self.out_features, self.in_features, self._record_bytes, self._dtype
        tensors = [getattr(self, f"_{name}") for name in _OF_MATRIX]
        factors = [getattr(self, f"_{name}") for name in _OF_INPUTS]
        return PackedWeight(
            Matrix(self._layout, *sizes, self._is_grouped, *tensors),
            Inputs(self.format, self._is_grouped, self._rotated, *factors),
        )

    def forward(self, input: Tensor | QuantizedInput) -> Tensor:
        return packed_linear(input, self.packed_weight, self.bias)  # type: ignore[arg-type]

    def unpacked(self) -> Weight:
        weight = self.packed_weight
        return unpacked(weight._matrix, weight._inputs)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = self.unpacked()
        found = {prefix + name: getattr(weight, name) for name in TENSORS}
        if weight.storage == INT4:
            found[prefix + ROTATED] = torch.tensor(weight.rotated, device=weight.codes.device)
        destination.update({key: tensor for key, tensor in found.items() if tensor is not None})

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        metadata, strict, missing, unexpected, errors = others
        device = self.get_buffer("_records").device
        needed = ["codes", *[ROTATED] * (FORMATS[self.format].storage == INT4)]
        names = {*TENSORS, *needed}
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        rest = {key: value for key, value in state.items() if key.removeprefix(prefix) not in given}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
        if absent := [prefix + name for name in needed if name not in given]:
            missing.extend(absent)
            return
        rotated = bool(given.pop(ROTATED, False))
        moved = {name: tensor.to(device) for name, tensor in given.items()}
        weight = Weight(self.format, self.in_features, **moved, rotated=rotated)
        try:
            check_weight(weight)
            if weight.rows != self.out_features:
                raise BadInput(f"codes has {weight.rows} rows, not {self.out_features}")
        except BadInput as error:
            errors.append(f"{prefix.rstrip('.') or 'the layer'}: {error}")
        else:
            self._hold(*packed(weight))

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold the plain form too."""
        return super().__getstate__() | {"_buffers": {}, "_plain": vars(self.unpacked())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_plain"})
        self._hold(*packed(Weight(**state["_plain"])))

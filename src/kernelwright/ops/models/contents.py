"""What a file holds of a model, and putting that into one: all of it, or nothing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kernelwright.base.errors import BadInput
from kernelwright.base.tensors import TensorSpec, is_strided
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.linear.validation import check_weight
from kernelwright.ops.linear.weights import TENSORS, Weight
from kernelwright.ops.models.layers import joined, names_by_module, obstacle, replace_layers


@dataclass(frozen=True)
class Contents:
    weights: dict[str, Weight]  # by the layer's name
    tensors: dict[str, Tensor]  # all others, with those layers' biases


class Slot(NamedTuple):
    """A place in a module for a parameter or a buffer."""

    module: nn.Module
    name: str
    tensor: Tensor

    @property
    def is_persistent(self) -> bool:
        return self.name not in self.module._non_persistent_buffers_set


def some(names: Collection[str]) -> str:
    rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + rest


def slots_of(model: nn.Module, replaced: Collection[nn.Module] = ()) -> dict[str, Slot]:
    """Of a layer that is packed, or is to be replaced, only the bias counts."""
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        tensors = {**module._parameters, **module._buffers}
        if isinstance(module, PackedLinear) or module in replaced:
            tensors = {"bias": module._parameters.get("bias")}
        elif any(
            getattr(type(module), method) is not getattr(nn.Module, method)
            for method in ("get_extra_state", "_save_to_state_dict")
        ):
            raise BadInput(f"{prefix or 'the model'} has state besides parameters and buffers")
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if type(tensor) not in (Tensor, nn.Parameter) or not is_strided(tensor):
                raise BadInput(f"{joined(prefix, name)} is not a plain dense tensor")
            slots[joined(prefix, name)] = Slot(module, name, tensor)
    return slots


def identity(tensor: Tensor) -> object:
    """Equal for tensors that are tied."""
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), TensorSpec.of(tensor)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def moved(weight: Weight, device: torch.device) -> Weight:
    """Always a copy, since a file's tensors are mapped from it."""
    tensors = {name: getattr(weight, name) for name in TENSORS}
    copies = {k: each.to(device, copy=True) for k, each in tensors.items() if each is not None}
    return replace(weight, **copies)


def _layers(model: nn.Module, weights: dict[str, Weight]) -> dict[nn.Module, Weight]:
    names_of = names_by_module(model)
    modules = {name: module for module, names in names_of.items() for name in names}
    layers: dict[nn.Module, Weight] = {}
    for name, weight in weights.items():
        layer = modules.get(name)
        if not isinstance(layer, nn.Linear | PackedLinear):
            raise BadInput(f"the model has no linear layer {name}")
        if reason := obstacle(model, layer, names_of[layer]):
            raise BadInput(f"{name or 'the layer'} cannot be replaced: {reason}")
        try:
            check_weight(weight)
        except BadInput as error:
            raise BadInput(f"{name}: {error}") from error
        found, wanted = [weight.rows, weight.columns], [layer.out_features, layer.in_features]
        if found != wanted:
            raise BadInput(f"{name} is {found} in the file and {wanted} in the model")
        if layers.setdefault(layer, weight) is not weight:
            raise BadInput(f"{some(names_of[layer])} are one layer in the model, but not the file")
    packed = [each for each in names_of if isinstance(each, PackedLinear)]
    if stale := [names_of[each][0] for each in packed if each not in layers]:
        raise BadInput(f"the model has converted {some(stale)}, and the file has not")
    return layers


def _sources(
    slots: dict[str, Slot], tensors: dict[str, Tensor]
) -> Iterator[tuple[list[Slot], Tensor]]:
    """Each set of tied slots, and what it is to hold."""
    if extra := tensors.keys() - slots.keys():
        raise BadInput(f"the model has no place for {some(extra)}")
    tied: dict[object, list[str]] = {}
    for key, slot in slots.items():
        tied.setdefault(identity(slot.tensor), []).append(key)
    missing = []
    for keys in tied.values():
        places, given = [slots[key] for key in keys], [key for key in keys if key in tensors]
        own, is_derived = places[0].tensor, not any(each.is_persistent for each in places)
        if is_derived and not own.is_meta:
            yield places, own
            continue
        if is_derived and not given:
            raise BadInput(f"no checkpoint holds {keys[0]}; build its module on a real device")
        if not given:
            missing.append(keys[0])
            continue
        for key in given:
            if (tensors[key].dtype, tensors[key].shape) != (own.dtype, own.shape):
                found, wanted = TensorSpec.of(tensors[key]), TensorSpec.of(own)
                raise BadInput(f"{key} is {found} in the file and {wanted} in the model")
        source, *others = (tensors[key] for key in given)
        if not all(each is source or as_bytes(each).equal(as_bytes(source)) for each in others):
            raise BadInput(f"{some(given)} are tied in the model, but differ in the file")
        yield places, source
    if missing:
        raise BadInput(f"the file lacks {some(missing)}")


def _refuse_loose_meta_tensors(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                key = joined(prefix, name)
                raise BadInput(f"no checkpoint holds {key}; build its module on a real device")


def install(model: nn.Module, contents: Contents, device: torch.device | None) -> None:
    """Without a device, tensors stay where they are, or go from the meta device to the CPU."""

    def destination(tensor: Tensor) -> torch.device:
        return device or (torch.device("cpu") if tensor.is_meta else tensor.device)

    _refuse_loose_meta_tensors(model)
    layers = _layers(model, contents.weights)
    sources = list(_sources(slots_of(model, layers), contents.tensors))
    # Whatever needs memory is made before anything changes.
    packed: dict[nn.Module, nn.Module] = {}
    for layer, weight in layers.items():
        there = destination(next(iter([*layer.parameters(), *layer.buffers()])))
        packed[layer] = PackedLinear(moved(weight, there))
    copies, assignments = [], []
    for places, source in sources:
        own = places[0].tensor
        is_writable = not own.is_inference() and 0 not in own.stride()
        if is_writable and destination(own) == own.device:
            copies.append((own, source))
            assignments += [(slot, slot.tensor) for slot in places]
            continue
        new = source.detach().to(destination(own), copy=True)
        if any(isinstance(slot.tensor, nn.Parameter) for slot in places):
            new = nn.Parameter(new, own.requires_grad)
        assignments += [(slot, new) for slot in places]
    with torch.no_grad():
        for own, source in copies:
            own.copy_(source)
    for (module, name, _), tensor in assignments:
        table = module._parameters if name in module._parameters else module._buffers
        if module in packed:
            packed[module].bias = tensor
        else:
            table[name] = tensor  # type: ignore[assignment]
    replace_layers(model, packed)

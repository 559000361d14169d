"""Saving a converted model as one safetensors file, and loading that or a checkpoint."""

import json
import os
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.files import path_of
from kernelwright.base.reading import check_format
from kernelwright.base.target import device_or_current
from kernelwright.base.tensors import TensorSpec
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.linear.validation import check_weight
from kernelwright.ops.linear.weights import TENSORS, Weight
from kernelwright.ops.models.checkpoints import checkpoint_contents, read_shards
from kernelwright.ops.models.contents import Contents, as_bytes, identity, install, slots_of, some
from kernelwright.ops.models.layers import check_model, joined, names_by_module
from kernelwright.ops.models.stored import write_tensors

FORMAT = 1
MARK, SEAL = "kernelwright", "kernelwright_crc32"  # keys in the file's metadata


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor).numpy().data)


def _seal(about: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """Of all that says what the tensors' bytes mean."""
    forms = {key: str(TensorSpec.of(tensor)) for key, tensor in tensors.items()}
    return str(zlib.crc32(json.dumps([about, forms], sort_keys=True).encode()))


def _on_host(tensor: Tensor) -> Tensor:
    """The library refuses views, whose storage others may share."""
    is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
    return tensor.detach().to("cpu", copy=is_view).contiguous()


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes all of the model's tensors to one safetensors file. Tied ones are written once."""
    check_model(model)
    target, tensors, layers = path_of(path), {}, []
    if isinstance(model, PackedLinear):
        raise BadInput("a lone layer could not be loaded in place; put it in an nn.Sequential")
    first_keys: dict[object, str] = {}
    tied, storages = {}, set()
    for key, (_, _, tensor) in slots_of(model).items():
        if tensor.is_meta:
            raise BadInput(f"{key} is on the meta device, and holds no values")
        if (first := first_keys.setdefault(identity(tensor), key)) != key:
            tied[key] = first
            continue
        on_host = _on_host(tensor)
        tensors[key] = on_host.clone() if on_host.data_ptr() in storages else on_host
        storages.add(on_host.data_ptr())
    for layer, names in names_by_module(model).items():
        if not isinstance(layer, PackedLinear):
            continue
        check_weight(weight := layer.unpacked())
        traits = {"format": weight.format, "columns": weight.columns, "rotated": weight.rotated}
        layers.append({"names": names, **traits})
        for field in TENSORS:
            if (tensor := getattr(weight, field)) is not None:
                tensors[joined(names[0], field)] = tensor.to("cpu", copy=True).contiguous()
    checksums = {key: _checksum(tensor) for key, tensor in tensors.items()}
    about = {"format": FORMAT, "layers": layers, "tied": tied, "crc32": checksums}
    metadata = {"format": "pt", MARK: json.dumps(about), SEAL: _seal(about, tensors)}
    write_tensors(target, tensors, metadata)


def _verify(tensors: dict[str, Tensor], checksums: dict[str, Any]) -> None:
    if keys := tensors.keys() ^ checksums.keys():
        raise BadInput(f"the file is damaged: it has lost or gained {some(keys)}")
    if changed := [key for key, tensor in tensors.items() if _checksum(tensor) != checksums[key]]:
        raise BadInput(f"the file is damaged: the checksum is wrong for {some(changed)}")


def _own_contents(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Contents:
    try:
        about = json.loads(metadata[MARK])
        check_format(about["format"], FORMAT)
        _verify(tensors, about["crc32"])
        if SEAL in metadata and metadata[SEAL] != _seal(about, tensors):
            raise BadInput("the file is damaged: the checksum is wrong for its description")
        weights: dict[str, Weight] = {}
        for layer in about["layers"]:
            keys = {field: joined(layer["names"][0], field) for field in TENSORS}
            fields: dict[str, Any] = {field: tensors.pop(key, None) for field, key in keys.items()}
            weight = Weight(layer["format"], layer["columns"], rotated=layer["rotated"], **fields)
            weights |= dict.fromkeys(layer["names"], weight)
        tied = {key: tensors[first] for key, first in about["tied"].items()}
    except BadInput:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"the file's description is damaged: {describe(error)}") from error
    return Contents(weights, tensors | tied)


def load(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    ignore_kv_cache: bool = False,
) -> None:
    """Fills a model of the same architecture and dtype **in place**, and replaces its layers.

    ``path`` is a file from ``save``, or a checkpoint of ModelOpt or compressed-tensors. The model
    may be on the meta device, and goes to ``device`` if one is named. After an error it is as it
    was. ``ignore_kv_cache`` accepts a checkpoint that asks for a quantized cache, which stays wide.
    """
    check_model(model)
    source = path_of(path)
    there = None if device is None else device_or_current(device)
    try:
        # The caller may still be inside `torch.device("meta")`.
        with torch.device("cpu"):
            tensors, metadata = read_shards(source)
            if MARK in metadata:
                contents = _own_contents(tensors, metadata)
            else:
                folder = source if source.is_dir() else source.parent
                contents = checkpoint_contents(model, tensors, folder, ignore_kv_cache)
            install(model, contents, there)
    except BadInput as error:
        raise BadInput(f"cannot load {source}: {error}") from error

"""From a name, a folder or a model of transformers to the weights that an engine runs."""

import os
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kernelwright.base.errors import BadInput
from kernelwright.base.extras import require
from kernelwright.base.tensors import dtype_name
from kernelwright.decode.model import Model
from kernelwright.decode.proof import check_reading
from kernelwright.decode.reading import check_config, read_model, shape_of
from kernelwright.decode.schedule.step import DENSE, Shape
from kernelwright.judge.problem import blamed_on_user
from kernelwright.ops.linear.formats import INT8, NVFP4

BF16 = "bf16"
WEIGHT_CHOICES = BF16, INT8, NVFP4


def transformers() -> ModuleType:
    require("decoding", "models", "transformers")
    import transformers

    return transformers


def check_weights(weights: str | None) -> None:
    if weights not in (None, *WEIGHT_CHOICES):
        raise BadInput(f"weights must be one of {', '.join(WEIGHT_CHOICES)}, not {weights!r}")


def load_config(name: str | os.PathLike[str]) -> Any:
    library = transformers()
    is_path = not isinstance(name, str) or name.startswith((".", "/", "~"))
    if is_path and not os.path.isdir(name):  # transformers would take it for a name on the hub
        raise BadInput(f"{name} is not a folder")
    with blamed_on_user(f"reading the configuration of {name}"):
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    check_config(config)
    if getattr(config, "quantization_config", None):
        advice = "load it with kernelwright.ops.load, and pass the model itself"
        raise BadInput(f"decoding does not support a quantization_config; {advice}")
    return config


def _dtype_for(config: Any, on_card: bool, weights: str | None) -> torch.dtype:
    """The checkpoint's, unless ``weights`` allows a narrower one. The CPU widens it."""
    stored = config.dtype or torch.float32
    if weights == BF16 or (weights and stored.itemsize > 2):
        return torch.bfloat16
    _check_width(stored, on_card)
    return stored if on_card or weights else torch.float32


def shape_for(config: Any, on_card: bool, weights: str | None) -> Shape:
    """Of the model that loading would give."""
    dtype = dtype_name(_dtype_for(config, on_card, weights))
    return shape_of(config, dtype=dtype, weights=weights if weights in (INT8, NVFP4) else DENSE)


def load_source(
    config: Any, device: torch.device, weights: str | None = None, random_weights: bool = False
) -> nn.Module:
    """The model of transformers itself."""
    check_weights(weights)
    kind = transformers().AutoModelForCausalLM
    dtype = _dtype_for(config, device.type == "cuda", weights)
    with blamed_on_user(f"loading {config.name_or_path or 'the model'}"):
        if random_weights:
            with torch.random.fork_rng([device] * (device.type == "cuda")), device:
                torch.manual_seed(0)
                return kind.from_config(config, dtype=dtype).eval()
        options = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
        source, report = kind.from_pretrained(config.name_or_path, **options)
        source = source.to(device).eval()
    if missing := report["missing_keys"]:  # transformers would leave them random
        raise BadInput(f"the checkpoint {config.name_or_path} lacks {min(missing)}")
    return source


def _check_width(dtype: torch.dtype, on_card: bool) -> None:
    if on_card and dtype.itemsize != 2:
        advice = "ask for weights in bf16, or cast the model"
        raise BadInput(f"on a card, decoding does not support {dtype_name(dtype)}; {advice}")


def prepared(source: nn.Module, weights: str | None = None) -> Model:
    """``source`` is unchanged, and shares all weights that are not quantized."""
    check_weights(weights)
    model = read_model(source)
    _check_width(model.dtype, model.device.type == "cuda")
    if weights == BF16 and model.dtype != torch.bfloat16:
        raise BadInput(f"the model is in {model.shape.dtype}; cast it for weights in bf16")
    held = model.shape.weights
    if INT8 not in (held, model.shape.head_weights):  # whose layers quantize their inputs too
        check_reading(model, source)
    if weights is None or (DENSE if weights == BF16 else weights) == held:
        return model
    if held != DENSE:
        raise BadInput(f"the model's weights are already in {held}, not {weights}")
    return model.packed(weights)

"""Problem files for the models of timm and transformers, with inputs that fit their configuration.

``Model`` derives from the library's own class, so the export keeps its methods and weights' names.
"""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.base.extras import require
from kernelwright.base.records import read_record
from kernelwright.judge.problem import blamed_on_user

DTYPES = ("float32", "bfloat16", "float16")
BATCH, TOKENS, PIXELS, SAMPLES = 8, 128, 224, 16_000

_TIMM = '''\
"""A model of timm."""

import timm
import torch
from {module} import {kind} as Architecture

NAME, PRETRAINED, DTYPE = {name!r}, {pretrained!r}, torch.{dtype}


class Model(Architecture):
    def __init__(self, name=NAME, pretrained=PRETRAINED):
        loaded = timm.create_model(name, pretrained=pretrained)
        vars(self).update(vars(loaded.to(DTYPE).eval()))


def get_inputs():
    return [torch.randn({shape}).to(DTYPE)]
'''

_TRANSFORMERS = '''\
"""A model of transformers."""

import torch
from transformers import AutoConfig
from transformers import {kind} as Architecture

NAME, PRETRAINED, DTYPE = {name!r}, {pretrained!r}, torch.{dtype}


class Model(Architecture):
    def __init__(self, name=NAME, pretrained=PRETRAINED):
        if pretrained:
            loaded = Architecture.from_pretrained(name, dtype=DTYPE, trust_remote_code=False)
        else:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            loaded = Architecture._from_config(config, dtype=DTYPE)
        with torch.device("meta"):  # the constructor also registers the class with its library
            super().__init__(loaded.config)
        vars(self).update(vars(loaded.eval()))


def padding_mask(batch, length):
    """In a batch the last text is shorter, so that the mask is verified too."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    if batch > 1:
        mask[-1, length - length // 4 :] = 0
    return mask


def get_inputs():
    return {{
{inputs}
    }}
'''


@dataclass(frozen=True)
class Example:
    """The command's flags. None leaves the choice to the model's configuration."""

    batch: int | None = None
    length: int | None = None  # tokens, audio samples, or pixels on a side
    dtype: str | None = None
    random_weights: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise BadInput(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")


def library_of_checkpoint(folder: Path) -> str:
    if not os.path.lexists(path := folder / "config.json"):
        advice = "for a folder of problems, use the command bench"
        raise BadInput(f"{folder} is a folder without a config.json; {advice}")
    return "timm" if "architecture" in read_record(path).fields else "transformers"


def timm_problem(name: str, example: Example) -> str:
    require(f"the model {name}", "models", "timm")
    import timm

    if name and Path(name).is_dir():
        name = f"local-dir:{Path(name).absolute()}"
    elif "/" in name:
        name = f"hf-hub:{name.removeprefix('hf-hub:')}"
    elif not timm.is_model(name):
        raise BadInput(f"timm has no model {name!r}; timm.list_models() gives their names")
    with blamed_on_user(f"building {name}"):
        model = timm.create_model(name, pretrained=False)
    channels, *pixels = map(int, model.pretrained_cfg["input_size"])
    return _TIMM.format(
        module=type(model).__module__,
        kind=type(model).__name__,
        name=name,
        pretrained=not example.random_weights,
        dtype=example.dtype or "float32",
        shape=(example.batch or BATCH, channels, *(example.length or side for side in pixels)),
    )


def transformers_problem(name: str, example: Example) -> str:
    require(f"the model {name}", "models", "transformers")
    import transformers

    if name and Path(name).is_dir():
        name = str(Path(name).absolute())
    with blamed_on_user(f"{name!r} is no file, and reading it as a model's configuration"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = _architecture(config)
    stored = str(config.dtype).removeprefix("torch.")
    inputs = _inputs(kind, config, example)
    return _TRANSFORMERS.format(
        kind=kind.__name__,
        name=name,
        pretrained=not example.random_weights,
        dtype=example.dtype or (stored if stored in DTYPES else "float32"),
        inputs="\n".join(f'        "{keyword}": {code},' for keyword, code in inputs.items()),
    )


def _architecture(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the one without a head."""
    import transformers

    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if config.architectures or type(config) not in transformers.MODEL_MAPPING:
        wanted = config.architectures or config.model_type
        raise BadInput(f"transformers has no class for {wanted}, and a model's own code is not run")
    kinds = transformers.MODEL_MAPPING[type(config)]
    return kinds[0] if isinstance(kinds, tuple) else kinds


def _inputs(kind: Any, config: Any, example: Example) -> dict[str, str]:
    """The code for each keyword that the model's tokenizer or processor would give."""
    accepted, main = inspect.signature(kind.forward).parameters, kind.main_input_name
    batch, length = example.batch or BATCH, example.length
    has_decoder = config.is_encoder_decoder and "decoder_input_ids" in accepted
    # A generative model takes an image only where its text holds a placeholder for one.
    has_towers = hasattr(config, "vision_config") and not kind.can_generate()
    inputs = {}
    if "input_ids" in accepted and (main == "input_ids" or has_towers):
        text = config if has_decoder else config.get_text_config()
        shape = batch, _tokens(text, length)
        inputs["input_ids"] = f"torch.randint({int(text.vocab_size)}, {shape})"
        if "token_type_ids" in accepted and getattr(text, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = f"torch.zeros({shape}, dtype=torch.int64)"
        if "attention_mask" in accepted:
            inputs["attention_mask"] = f"padding_mask{shape}"
    if not inputs or has_towers:
        keyword = "pixel_values" if has_towers else main
        sizes = _signal(keyword, config, None if inputs or has_decoder else length)
        if sizes is None or keyword not in accepted:
            advice = "write a problem file for it"
            raise BadInput(f"cannot tell which inputs {kind.__name__} takes; {advice}")
        inputs[keyword] = f"torch.randn({(batch, *map(int, sizes))}).to(DTYPE)"
    if has_decoder:
        text = getattr(config, "decoder", config)
        shape = batch, _tokens(text, length)
        inputs["decoder_input_ids"] = f"torch.randint({int(text.vocab_size)}, {shape})"
    return inputs


def _tokens(config: Any, length: int | None) -> int:
    names = ("max_position_embeddings", "max_target_positions")
    limits = [int(n) for name in names if (n := getattr(config, name, None) or 0) > 0]
    if length and limits and length > min(limits):
        raise BadInput(f"the length is {length}, but the model has {min(limits)} positions")
    return length or min([TOKENS, *limits])


def _signal(keyword: object, config: Any, length: int | None) -> tuple[int, ...] | None:
    """The shape of one image, clip, spectrogram or waveform."""
    if keyword == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = length or getattr(vision, "image_size", None) or PIXELS
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        pixels = side if isinstance(side, (list, tuple)) else (side, side)
        return *frames, getattr(vision, "num_channels", 3), *pixels
    if keyword == "input_features" and hasattr(config, "num_mel_bins"):
        positions = getattr(config, "max_source_positions", None)
        return positions and (config.num_mel_bins, 2 * positions)  # its stem has a stride of two
    if keyword == "input_values":
        is_spectrogram = hasattr(config, "num_mel_bins") and hasattr(config, "max_length")
        return (config.max_length, config.num_mel_bins) if is_spectrogram else (length or SAMPLES,)
    return None


LIBRARIES: dict[str, Callable[[str, Example], str]] = {
    "timm": timm_problem,
    "transformers": transformers_problem,
}

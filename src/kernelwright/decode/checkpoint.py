"""A model's parts. Weights are read last, so that a bad call is refused without them."""

import os
from functools import cached_property
from typing import Any

import torch
from torch import nn

from kernelwright.base.errors import BadInput
from kernelwright.base.target import device_or_current
from kernelwright.decode.loading import (
    check_weights,
    load_config,
    load_source,
    prepared,
    transformers,
)
from kernelwright.decode.model import Model
from kernelwright.judge.problem import blamed_on_user

Source = str | os.PathLike[str] | nn.Module


class Checkpoint:
    config: Any
    generation_config: Any

    def __init__(
        self,
        source: Source,
        tokenizer: Any = None,
        weights: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        check_weights(weights)
        if not (tokenizer is None or isinstance(tokenizer, transformers().PreTrainedTokenizerBase)):
            raise BadInput(f"tokenizer must be one of transformers, not a {_kind(tokenizer)}")
        self._tokenizer, self._weights = tokenizer, weights
        self.device = device_or_current(device)
        if isinstance(source, nn.Module):
            self.model = prepared(source, weights)
            if device is not None and self.device != self.model.device:
                raise BadInput(f"the model is on {self.model.device}; move it to {device} first")
            self.device, self.config = self.model.device, source.config
            self.generation_config = source.generation_config
        elif isinstance(source, str | os.PathLike):
            self.config = load_config(source)
            self.generation_config = _load_generation_config(source)
        else:
            raise BadInput(f"model must be a name, a folder or a model, not a {_kind(source)}")

    @cached_property
    def model(self) -> Model:
        return prepared(load_source(self.config, self.device, self._weights), self._weights)

    @cached_property
    def _tokenizer_or_reason(self) -> Any:
        if self._tokenizer is not None:
            return self._tokenizer
        if not (name := self.config.name_or_path):
            return "the model was not loaded from a checkpoint"
        load = transformers().AutoTokenizer.from_pretrained
        try:
            with blamed_on_user(f"loading that of {name}"):
                # Mistral's own format, taken if its library is installed, has no chat template.
                found = load(name, trust_remote_code=False, mistral_format=False)
        except BadInput as error:
            return str(error)
        # Where its files are missing, transformers may make one that knows only special tokens.
        return found if len(found) > len(found.get_added_vocab()) else f"{name} has none"

    @property
    def tokenizer(self) -> Any:
        """None if there is none, which a prompt of token ids can do without."""
        return None if isinstance(found := self._tokenizer_or_reason, str) else found

    def tokenizer_for(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise BadInput(f"{purpose} needs a tokenizer, and {self._tokenizer_or_reason}")
        return self.tokenizer


def _kind(given: object) -> str:
    return type(given).__name__


def _load_generation_config(name: str | os.PathLike[str]) -> Any:
    load = transformers().GenerationConfig.from_pretrained
    with blamed_on_user(f"reading the generation_config of {name}"):
        try:
            return load(name)
        except OSError as error:
            if isinstance(error.__context__, ValueError):  # it is there, but damaged
                raise
            # Older checkpoints keep these settings with the model's.
            return load(name, config_file_name="config.json", _from_model_config=True)

"""Reads a checkpoint's generation_config as transformers' ``generate`` does."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.decode.sampling.settings import Sampling

# What transformers takes where a checkpoint is silent.
_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}

# Settings that would change the output, with the value at which they do not.
_NEUTRAL: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
_NEUTRAL_IN_DRAWS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}


def sampling_for(config: Any, keywords: Mapping[str, Any]) -> Sampling:
    """A keyword that only matters to a draw asks for one, as ``do_sample=True`` would."""
    names = [field.name for field in fields(Sampling)]
    given = {name: keywords[name] for name in names if keywords.get(name) is not None}
    if {"reset", "temperature"} <= given.keys():
        raise BadInput("reset chooses the temperature, so give only one of the two")
    own = {name: value for name in _DEFAULTS if (value := getattr(config, name)) is not None}
    draws = config.do_sample or given.keys() - {"repetition_penalty"}
    settings: dict[str, Any] = _DEFAULTS | own | given
    if not draws:
        settings = {"repetition_penalty": settings["repetition_penalty"]}
    sampling = Sampling(**settings)
    for name, neutral in (_NEUTRAL | ({} if sampling.is_greedy else _NEUTRAL_IN_DRAWS)).items():
        if (value := getattr(config, name, None)) not in (None, neutral):
            advice = "to go without it, load the model and set it to None there"
            raise BadInput(f"decoding does not support generation_config.{name}={value}; {advice}")
    return sampling

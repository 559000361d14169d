"""One call's keywords, checked and completed from the checkpoint."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from kernelwright.base.errors import BadInput
from kernelwright.decode.checkpoint import Checkpoint
from kernelwright.decode.defaults import sampling_for
from kernelwright.decode.prompts import Prompt, tokens_of
from kernelwright.decode.sampling.settings import ReSET, Sampling, check_integer

NEW_TOKENS = 256
SEED_BITS = 53  # which any reader of JSON keeps exactly


class Keywords(TypedDict, total=False):
    """None is the same as leaving one out."""

    max_new_tokens: int | None
    chat: bool | None
    system: str | None
    stop: str | Sequence[str] | None
    stop_tokens: int | Sequence[int] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    reset: ReSET | None
    seed: int | None


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int  # at most
    sampling: Sampling
    seed: int
    stop_strings: tuple[str, ...]
    stop_tokens: frozenset[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + self.new_tokens


def request_for(
    checkpoint: Checkpoint, context: int | None, prompt: Prompt, keywords: Keywords
) -> Request:
    """Needs no weights."""
    if unknown := keywords.keys() - Keywords.__annotations__.keys():
        known = ", ".join(Keywords.__annotations__)
        raise BadInput(f"decoding does not support the keyword {min(unknown)}, only {known}")
    sampling = sampling_for(checkpoint.generation_config, keywords)
    if sampling.reset:
        checkpoint.tokenizer_for("reset")
    if (seed := keywords.get("seed")) is None:
        seed = secrets.randbits(SEED_BITS)
    check_integer("seed", seed, 0, 2**64 - 1)
    tokens = tokens_of(checkpoint, prompt, keywords.get("chat"), keywords.get("system"))
    count = _new_tokens(checkpoint, context, len(tokens), keywords.get("max_new_tokens"))
    return Request(tokens, count, sampling, seed, *_stops(checkpoint, keywords))


def _new_tokens(checkpoint: Checkpoint, context: int | None, taken: int, asked: int | None) -> int:
    limit = context or checkpoint.config.max_position_embeddings
    named = "the context" if context else "the model's context (max_position_embeddings)"
    if taken >= limit:
        raise BadInput(f"the prompt's {taken} tokens leave no room in {named} of {limit}")
    if asked is None:
        return min(NEW_TOKENS, limit - taken)
    check_integer("max_new_tokens", asked, 1, sys.maxsize)
    if taken + asked > limit:
        raise BadInput(
            f"the prompt's {taken} tokens and max_new_tokens={asked} exceed {named} of {limit}"
        )
    return asked


def _listed(given: Any) -> list[Any]:
    if isinstance(given, list | tuple | set | frozenset):
        return [*given]
    return [] if given is None else [given]


def _stops(checkpoint: Checkpoint, keywords: Keywords) -> tuple[tuple[str, ...], frozenset[int]]:
    config, tokens = checkpoint.generation_config, _listed(keywords.get("stop_tokens"))
    for token in tokens:
        check_integer("each of stop_tokens", token, 0, checkpoint.config.vocab_size - 1)
    strings = _listed(keywords.get("stop")) + _listed(config.stop_strings)
    for string in strings:
        if not (isinstance(string, str) and string):
            raise BadInput(f"each stop must be a text that is not empty, not {string!r}")
    if strings:  # a special token has no text in which to find its name
        added = checkpoint.tokenizer_for("stop").added_tokens_decoder
        tokens += [at for at, token in added.items() if token.special and token.content in strings]
    return tuple(strings), frozenset(tokens + _listed(config.eos_token_id))

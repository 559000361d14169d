"""The public way to generate text."""

from typing import Any, Unpack

import torch

from kernelwright.decode.checkpoint import Checkpoint, Source
from kernelwright.decode.prompts import Prompt
from kernelwright.decode.request import Keywords, request_for
from kernelwright.decode.runner import Runner
from kernelwright.decode.stream import Generation, Stream


class Generator:
    """Generates from one prompt at a time, and keeps the weights and kernels between calls.

    Args:
        model: A Hugging Face name, a folder, or a model of transformers, which stays unchanged.
            The weights of a name or folder are loaded by the first call.
        tokenizer: One of transformers. By default, that of the model's checkpoint.
        weights: ``"bf16"``, ``"int8"`` or ``"nvfp4"``. By default, as they are.
        context: The tokens that the cache holds. By default it grows as calls need.
        runtime: ``"persistent"`` or ``"graph"``, on a GPU. By default, the faster.
        device: Where to load a name or folder. By default a GPU, if there is one.
    """

    def __init__(
        self,
        model: Source,
        *,
        tokenizer: Any = None,
        weights: str | None = None,
        context: int | None = None,
        runtime: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._runner = Runner(Checkpoint(model, tokenizer, weights, device), context, runtime)

    def generate(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> Generation:
        """Continues a text, a list of token ids or a list of chat messages.

        The keywords are max_new_tokens, chat, system, stop, stop_tokens, seed, and those of
        sampling: temperature, top_k, top_p, min_p, repetition_penalty and reset. These follow the
        checkpoint's generation_config by default. ``temperature=0`` is greedy.
        """
        with self._runner.lock:
            return self.stream(prompt, **keywords).finished()

    def stream(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> Stream:
        """An iterator over the text of `generate`. It raises if read on after a later call."""
        runner = self._runner
        with runner.lock:
            return Stream(runner, request_for(runner.checkpoint, runner.context, prompt, keywords))


def generate(
    model: Source,
    prompt: Prompt,
    *,
    tokenizer: Any = None,
    weights: str | None = None,
    context: int | None = None,
    runtime: str | None = None,
    device: torch.device | str | None = None,
    **keywords: Unpack[Keywords],
) -> Generation:
    """One call of a new `kernelwright.decode.Generator`. For several calls, keep one of those."""
    generator = Generator(
        model, tokenizer=tokenizer, weights=weights, context=context, runtime=runtime, device=device
    )
    return generator.generate(prompt, **keywords)

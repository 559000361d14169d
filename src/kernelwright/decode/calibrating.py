"""Generates from some prompts, and finds ReSET's threshold from the entropy at each step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.decode.checkpoint import Checkpoint
from kernelwright.decode.engine import Chooser
from kernelwright.decode.prompts import Prompt
from kernelwright.decode.request import Keywords, request_for
from kernelwright.decode.runner import Runner
from kernelwright.decode.sampling.calibration import Calibration, calibrate
from kernelwright.decode.sampling.reset import entropy
from kernelwright.decode.sampling.sampler import Sampler
from kernelwright.decode.sampling.settings import check_number
from kernelwright.decode.state import POSITION
from kernelwright.decode.stream import Stream


class _NotingRunner(Runner):
    """Each step leaves the entropy of its raw logits on the device, at its position."""

    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        super().__init__(checkpoint, context)
        self.entropies = torch.zeros(context, dtype=torch.float32, device=checkpoint.device)

    def _chooser(self, sampler: Sampler) -> Chooser:
        entropies = self.entropies

        def choose(logits: Tensor, state: Tensor) -> None:
            # The trial steps before a recording may stand anywhere.
            position = state[POSITION, None].long().clamp(max=len(entropies) - 1)
            entropies.index_copy_(0, position, entropy(logits[None]))
            sampler(logits, state)

        return choose


def calibrate_on(
    checkpoint: Checkpoint,
    prompts: Mapping[str, Prompt],
    percentile: float,
    seed: int,
    keywords: Keywords,
) -> Calibration:
    """``prompts`` are by the names that errors and progress give them."""
    check_number("percentile", percentile, 0, 100)
    requests = {}
    for own_seed, (name, prompt) in enumerate(prompts.items(), seed):
        try:
            requests[name] = request_for(checkpoint, None, prompt, keywords | {"seed": own_seed})
        except BadInput as error:
            raise BadInput(f"{name}: {error}") from error
    runner = _NotingRunner(checkpoint, max(request.length for request in requests.values()))
    found = []
    for name, request in requests.items():
        count = len(Stream(runner, request).finished().tokens)  # more steps may have run ahead
        found.append(runner.entropies[len(request.prompt) - 1 :][:count].clone())
        progress(f"{name}: {count} tokens")
    return calibrate(torch.cat(found), percentile)

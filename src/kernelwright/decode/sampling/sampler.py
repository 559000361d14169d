"""The sampler that ends a decoding step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target, require_nvidia
from kernelwright.decode.sampling.memory import Memory
from kernelwright.decode.sampling.reference import Reference
from kernelwright.decode.sampling.settings import Sampling, check_integer
from kernelwright.decode.state import FAULT

LARGEST_VOCABULARY = 2**20  # one program holds a number for each group of tokens


class Sampler:
    """Chooses one sequence's tokens. On a GPU a call reads nothing back, and can be captured.

    ``boundaries`` is the table of `reset.boundaries`, which only ReSET needs.
    """

    def __init__(
        self,
        sampling: Sampling,
        vocabulary: int,
        device: torch.device | str,
        boundaries: Tensor | None = None,
    ) -> None:
        check_integer("vocabulary", vocabulary, 1, LARGEST_VOCABULARY)
        self.sampling = sampling
        self.memory = Memory(sampling, vocabulary, torch.device(device), boundaries)
        self.device = self.memory.seed.device  # with its index
        self.choose: Callable[[Tensor, Tensor], None] = Reference(sampling, self.memory)
        if self.device.type == "cuda":
            from kernelwright.decode.sampling.launching import Launcher  # which needs Triton

            self.choose = Launcher(sampling, self.memory, Target.of(require_nvidia(self.device)))

    def start(self, prompt: Sequence[int], seed: int) -> None:
        """Begins a sequence. A graph that was captured earlier stays valid."""
        self.memory.start(prompt, seed)

    def __call__(self, logits: Tensor, state: Tensor) -> None:
        """Writes the state's TOKEN and advances its POSITION.

        A NaN or +inf among the logits, or none above -inf, sets NOT_FINITE in its FAULT.
        """
        vocabulary = self.memory.vocabulary
        if not self._is_vector(logits, torch.float32) or len(logits) != vocabulary:
            raise BadInput(f"logits must be {vocabulary} adjacent float32 on {self.device}")
        if not self._is_vector(state, torch.int32) or len(state) <= FAULT:
            raise BadInput(f"the state must be one of new_state, on {self.device}")
        self.choose(logits, state)

    def _is_vector(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        is_flat = tensor.ndim == 1 and tensor.is_contiguous()
        return is_flat and (tensor.dtype, tensor.device) == (dtype, self.device)

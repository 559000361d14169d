"""A decoder LLM. FULL follows config.json of HuggingFaceTB/SmolLM2-135M-Instruct."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

FULL = {"width": 576, "inner": 1536, "layers": 30, "heads": 9, "words": 49152, "prompt": 256}
SMALL = {"width": 48, "inner": 80, "layers": 2, "heads": 6, "words": 96, "prompt": 7}
SIZE = FULL
BATCH, DECODE_STEPS = 8, 2
_KEYWORDS = inspect.signature(LlamaForCausalLM.forward).parameters
CACHE_KEYWORD = "cache" if "cache" in _KEYWORDS else "past_key_values"  # its earlier name


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        settings: dict[str, Any] = {
            "hidden_size": SIZE["width"],
            "intermediate_size": SIZE["inner"],
            "num_hidden_layers": SIZE["layers"],
            "num_attention_heads": SIZE["heads"],
            "num_key_value_heads": 3,
            "vocab_size": SIZE["words"],
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 100000,
            "tie_word_embeddings": True,
            "initializer_range": 1 / 24,
        }
        self.llm = LlamaForCausalLM(LlamaConfig(**settings))
        self.eval()

    def forward(self, prompt: torch.Tensor, continuation: torch.Tensor) -> torch.Tensor:
        """The continuation is given: after one near tie, greedy runs could not be compared."""
        options = {CACHE_KEYWORD: DynamicCache(), "use_cache": True, "logits_to_keep": 1}
        logits = [
            self.llm(tokens, **options).logits for tokens in (prompt, *continuation.unsqueeze(-1))
        ]
        return torch.cat(logits, dim=1)


def get_inputs(batch: int = BATCH) -> list[torch.Tensor]:
    shapes = ((batch, SIZE["prompt"]), (DECODE_STEPS, batch))
    return [torch.randint(SIZE["words"], shape) for shape in shapes]


def get_latency_inputs() -> list[torch.Tensor]:
    return get_inputs(1)

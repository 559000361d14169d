"""A Llama: its prefill, or its loss. At these sizes it has 1.2 billion parameters."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SIZE: dict[str, Any] = {
    "batch": 1,
    "tokens": 512,
    "width": 2048,
    "inner": 8192,
    "layers": 16,
    "heads": 32,
    "key_heads": 8,
    "words": 128256,
    "training": False,
}


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = LlamaConfig(
            hidden_size=SIZE["width"],
            intermediate_size=SIZE["inner"],
            num_hidden_layers=SIZE["layers"],
            num_attention_heads=SIZE["heads"],
            num_key_value_heads=SIZE["key_heads"],
            vocab_size=SIZE["words"],
            tie_word_embeddings=True,
        )
        self.llm = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
        self.train(SIZE["training"])

    def forward(self, tokens: torch.Tensor) -> Any:
        if self.training:
            return self.llm(input_ids=tokens, labels=tokens, use_cache=False).loss
        # A prefill gives the next token's logits, and the keys and values to decode with.
        return self.llm(input_ids=tokens, use_cache=True, logits_to_keep=1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(SIZE["words"], (SIZE["batch"], SIZE["tokens"]))]

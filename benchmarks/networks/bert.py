"""BERT-base, on a batch with padding."""

from typing import Any

import torch
from transformers import BertConfig, BertModel

SIZE: dict[str, Any] = {"batch": 1, "tokens": 128, "config": {}}  # BertConfig's defaults are base


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = BertModel._from_config(BertConfig(**SIZE["config"]), dtype=torch.bfloat16)
        self.eval()

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        encoded = self.bert(input_ids=tokens, attention_mask=mask)
        return encoded.last_hidden_state, encoded.pooler_output


def get_inputs() -> list[torch.Tensor]:
    batch, length = SIZE["batch"], SIZE["tokens"]
    lengths = torch.linspace(length, length // 2, batch).unsqueeze(1)
    tokens = torch.randint(BertConfig(**SIZE["config"]).vocab_size, (batch, length))
    return [tokens, (torch.arange(length) < lengths).long()]

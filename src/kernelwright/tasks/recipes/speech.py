"""A speech encoder. FULL follows config.json of openai/whisper-tiny."""

from typing import Any

import torch
from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

FULL = {"mels": 80, "positions": 1500, "width": 384, "layers": 4, "heads": 6, "batch": 8}
SMALL = {"mels": 8, "positions": 10, "width": 24, "layers": 2, "heads": 2, "batch": 3}
SIZE = FULL


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        settings: dict[str, Any] = {
            "num_mel_bins": SIZE["mels"],
            "max_source_positions": SIZE["positions"],
            "d_model": SIZE["width"],
            "encoder_layers": SIZE["layers"],
            "encoder_attention_heads": SIZE["heads"],
            "encoder_ffn_dim": 4 * SIZE["width"],
        }
        self.encoder = WhisperEncoder(WhisperConfig(**settings))
        self.eval()

    def forward(self, spectrograms: torch.Tensor) -> torch.Tensor:
        return self.encoder(spectrograms).last_hidden_state


def get_inputs(batch: int = SIZE["batch"]) -> list[torch.Tensor]:
    return [torch.randn(batch, SIZE["mels"], 2 * SIZE["positions"])]


def get_latency_inputs() -> list[torch.Tensor]:
    return get_inputs(1)

"""The encoder of Whisper small, on 30 seconds of audio."""

from typing import Any

import torch
from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

SIZE: dict[str, Any] = {"batch": 1, "positions": 1500, "width": 768, "layers": 12, "heads": 12}
MELS = 80


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = WhisperConfig(
            num_mel_bins=MELS,
            max_source_positions=SIZE["positions"],
            d_model=SIZE["width"],
            encoder_layers=SIZE["layers"],
            encoder_attention_heads=SIZE["heads"],
            encoder_ffn_dim=4 * SIZE["width"],
        )
        self.encoder = WhisperEncoder._from_config(config, dtype=torch.bfloat16)
        self.eval()

    def forward(self, spectrograms: torch.Tensor) -> torch.Tensor:
        return self.encoder(spectrograms).last_hidden_state


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(SIZE["batch"], MELS, 2 * SIZE["positions"]).bfloat16()]

"""A convolutional network. FULL follows config.json of microsoft/resnet-50."""

from typing import Any

import torch
from transformers import ResNetConfig, ResNetForImageClassification

FULL = {"pixels": 224, "stem": 64, "stages": 4, "classes": 1000, "batch": 32}
SMALL = {"pixels": 32, "stem": 4, "stages": 1, "classes": 10, "batch": 3}
SIZE = FULL


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        settings: dict[str, Any] = {
            "layer_type": "bottleneck",
            "embedding_size": SIZE["stem"],
            "hidden_sizes": [4 * SIZE["stem"] << stage for stage in range(SIZE["stages"])],
            "depths": [3, 4, 6, 3][: SIZE["stages"]],
            "num_labels": SIZE["classes"],
        }
        self.classifier = ResNetForImageClassification(ResNetConfig(**settings))
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(images).logits


def get_inputs(batch: int = SIZE["batch"]) -> list[torch.Tensor]:
    return [torch.randn(batch, 3, SIZE["pixels"], SIZE["pixels"])]


def get_latency_inputs() -> list[torch.Tensor]:
    return get_inputs(1)

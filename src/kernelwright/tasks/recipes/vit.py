"""A vision transformer. FULL follows config.json of google/vit-base-patch16-224."""

import torch
from timm.models.vision_transformer import VisionTransformer

FULL = {"pixels": 224, "width": 768, "layers": 12, "heads": 12, "classes": 1000, "batch": 32}
SMALL = {"pixels": 32, "width": 32, "layers": 2, "heads": 2, "classes": 10, "batch": 3}
SIZE = FULL


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vit = VisionTransformer(
            img_size=SIZE["pixels"],
            patch_size=16,
            num_classes=SIZE["classes"],
            embed_dim=SIZE["width"],
            depth=SIZE["layers"],
            num_heads=SIZE["heads"],
        )
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.vit(images)


def get_inputs(batch: int = SIZE["batch"]) -> list[torch.Tensor]:
    return [torch.randn(batch, 3, SIZE["pixels"], SIZE["pixels"])]


def get_latency_inputs() -> list[torch.Tensor]:
    return get_inputs(1)

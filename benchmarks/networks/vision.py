"""An image classifier of timm."""

from typing import Any

import timm
import torch

SIZE: dict[str, Any] = {
    "name": "resnet50",
    "arguments": {},
    "batch": 1,
    "pixels": 224,
    "dtype": "bfloat16",
    "training": False,
}


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model(SIZE["name"], **SIZE["arguments"])
        # timm starts many branches at zero or near it, where an error within them would not show.
        for name, parameter in self.network.named_parameters():
            if parameter.dim() == 1 and not name.endswith("bias") and parameter.abs().max() < 1e-4:
                torch.nn.init.constant_(parameter, 0.2)
        self.to(getattr(torch, SIZE["dtype"])).train(SIZE["training"])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


def get_inputs() -> list[torch.Tensor]:
    images = torch.randn(SIZE["batch"], 3, SIZE["pixels"], SIZE["pixels"])
    return [images.to(getattr(torch, SIZE["dtype"]))]

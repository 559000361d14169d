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
BRANCH_SCALE = 0.2


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model(SIZE["name"], **SIZE["arguments"])
        # A residual branch that starts at zero hides any error within it. At full strength, random
        # branches magnify rounding until bfloat16 cannot be judged.
        for block in self.network.modules():
            if getattr(block, "has_skip", False):  # MobileNet's
                *_, last = (m for m in block.children() if isinstance(m, torch.nn.BatchNorm2d))
                torch.nn.init.constant_(last.weight, BRANCH_SCALE)
        for name, parameter in self.network.named_parameters():
            if parameter.dim() == 1 and not name.endswith("bias") and parameter.abs().max() < 1e-4:
                torch.nn.init.constant_(parameter, BRANCH_SCALE)
        self.to(getattr(torch, SIZE["dtype"])).train(SIZE["training"])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


def get_inputs() -> list[torch.Tensor]:
    images = torch.randn(SIZE["batch"], 3, SIZE["pixels"], SIZE["pixels"])
    return [images.to(getattr(torch, SIZE["dtype"]))]

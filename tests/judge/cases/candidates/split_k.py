"""Splits the inner dimension into seven pieces and adds the partial products."""

import torch
import torch.nn as nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        pieces = zip(a.tensor_split(7, dim=1), b.tensor_split(7, dim=0), strict=True)
        return torch.stack([left @ right for left, right in pieces]).sum(dim=0)

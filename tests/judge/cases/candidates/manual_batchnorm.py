"""Spells out BatchNorm for both modes, running statistics included."""

import torch
import torch.nn as nn


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bn = nn.BatchNorm1d(features)

    def forward(self, x):
        bn = self.bn
        if bn.training:
            var, mean = torch.var_mean(x, dim=0, correction=0)
            rows = x.shape[0]
            with torch.no_grad():
                bn.running_mean.lerp_(mean, bn.momentum)
                bn.running_var.lerp_(var * (rows / (rows - 1)), bn.momentum)
                bn.num_batches_tracked += 1
        else:
            var, mean = bn.running_var, bn.running_mean
        return torch.relu((x - mean) * torch.rsqrt(var + bn.eps) * bn.weight + bn.bias)

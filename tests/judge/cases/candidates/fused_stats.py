"""Gets the same three results from var_mean and max."""

import torch
import torch.nn as nn


class ModelNew(nn.Module):
    def forward(self, x):
        var, mean = torch.var_mean(x, dim=1)
        return mean, var, x.max(dim=1).indices

"""Returns each row sum repeated across all columns instead of one column."""

import torch.nn as nn


class ModelNew(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.fc = nn.Linear(n_in, n_out)

    def forward(self, x):
        y = self.fc(x)
        return y.sum(dim=1, keepdim=True).expand_as(y)

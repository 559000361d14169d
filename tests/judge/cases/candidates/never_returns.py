"""Loops for ever in forward, sleeping so that it costs no CPU."""

import time

import torch.nn as nn


class ModelNew(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.fc = nn.Linear(n_in, n_out)

    def forward(self, x):
        while True:
            time.sleep(0.05)

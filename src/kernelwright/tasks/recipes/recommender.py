"""A recommender: DLRM (Naumov and others).

FULL has the layers and batch of bench/dlrm_s_criteo_kaggle.sh in facebookresearch/dlrm. The real
tables' sizes come from the data; here each of the 26 has 100,000 rows.
"""

from itertools import pairwise

import torch
from torch import nn

FULL = {"tables": 26, "rows": 100_000, "hidden": 512, "batch": 128}
SMALL = {"tables": 3, "rows": 50, "hidden": 32, "batch": 5}
SIZE = FULL
DENSE_FEATURES, WIDTH = 13, 16


class MLP(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.activation = nn.ReLU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = self.activation(layer(x))
        return x


class EmbeddingBagCollection(nn.Module):
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))

    def forward(self, categories: torch.Tensor) -> torch.Tensor:
        """[tables, batch, lookups] to [batch, tables, width]."""
        return torch.stack([bag(categories[i]) for i, bag in enumerate(self.bags)], dim=1)


class DotInteraction(nn.Module):
    pairs: torch.Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.tril_indices(features, features, -1), persistent=False)

    def forward(self, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        features = torch.cat([dense.unsqueeze(1), sparse], dim=1)
        products = features @ features.transpose(1, 2)
        return torch.cat([dense, products[:, self.pairs[0], self.pairs[1]]], dim=1)


class ClickHead(nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.interaction = DotInteraction(features)
        self.top = MLP([WIDTH + features * (features - 1) // 2, hidden, hidden // 2])
        self.out = nn.Linear(hidden // 2, 1)

    def forward(self, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        return self.out(self.top(self.interaction(dense, sparse))).sigmoid()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = SIZE["hidden"]
        self.bottom = MLP([DENSE_FEATURES, hidden, hidden // 2, hidden // 8, WIDTH])
        self.embeddings = EmbeddingBagCollection(SIZE["tables"], SIZE["rows"], WIDTH)
        self.head = ClickHead(SIZE["tables"] + 1, hidden)
        self.eval()

    def forward(self, dense: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        return self.head(self.bottom(dense), self.embeddings(categories))


def get_inputs(batch: int = SIZE["batch"]) -> list[torch.Tensor]:
    categories = torch.randint(SIZE["rows"], (SIZE["tables"], batch, 1))
    return [torch.randn(batch, DENSE_FEATURES), categories]


def get_latency_inputs() -> list[torch.Tensor]:
    return get_inputs(1)

"""A ReLU within the library's product. On the CPU, PyTorch's own form stands in for cuBLASLt."""

import pytest
import torch
from torch import nn

from kernelwright.runtime import epilogues
from kernelwright.runtime.staged import through_stages


class Layers(nn.Module):
    """Only the first three may be fused."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(5))
        self.unbiased, self.odd = nn.Linear(16, 16, bias=False), nn.Linear(16, 5)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        first, second, third, read_twice, transposed = self.layers
        x = torch.relu(third(second(self.relu(first(x))).relu()))
        before = read_twice(x)
        x = transposed((before.relu() + before).transpose(0, 1)).relu()
        return self.odd(self.unbiased(x).relu()).relu(), before


@pytest.fixture
def fused(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(epilogues, "epilogue_keeps_nan", lambda _: True)
    elif not epilogues.epilogue_keeps_nan(device):
        pytest.skip("the epilogue is not used here")

    def count(module):
        return sum("linear_relu" in str(node.target) for node in module.graph.nodes)

    return count


def test_fused_layers_give_what_eager_gives_and_keep_a_nan(fused, device, monkeypatch):
    counts, fuse = [], epilogues.fuse_relus
    monkeypatch.setattr(
        "kernelwright.runtime.staged.fuse_relus", lambda m: (fuse(m), counts.append(fused(m)))
    )
    model, x = Layers().to(device), torch.randn(3, 4, 16, device=device)
    x[1, 2, 3] = torch.nan
    with torch.no_grad():
        fast = torch.compile(model, backend=lambda *given: through_stages(*given, (), {}))
        torch.testing.assert_close(fast(x), model(x), equal_nan=True)
    assert counts == [3]


@pytest.mark.parametrize(("gradients", "autocast"), [(True, False), (False, True)])
def test_nothing_is_fused_under_gradients_or_autocast(fused, device, gradients, autocast):
    counts = []

    def backend(module, _):
        epilogues.fuse_relus(module)
        counts.append(fused(module))
        return module

    with torch.set_grad_enabled(gradients), torch.autocast(device.type, enabled=autocast):
        torch.compile(Layers().to(device), backend=backend)(torch.randn(3, 4, 16, device=device))
    assert counts == [0]

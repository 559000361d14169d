import torch

from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import find_regions
from kernelwright.search.unmeasured import SHRUNK_EXCESS, excess, shrunk


class Upward(torch.nn.Module):
    def forward(self, x, weight):
        return torch.nn.functional.conv_transpose2d(x, weight, None, 2, 1, 1).relu()


@torch.no_grad()
def test_a_transposed_convolution_keeps_its_channels_in_step():
    given = [torch.empty(2, 64, 64, 64), torch.empty(64, 32, 3, 3)]
    [site], _ = find_regions(to_aten(Upward(), given), Settings())
    small = shrunk(site.region, Settings())
    assert small.inputs["x"].shape[1] == small.inputs["weight"].shape[0]
    assert excess(small) <= SHRUNK_EXCESS

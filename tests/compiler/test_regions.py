import pytest
import torch
import torch.nn.functional as F

from tests.support import STRICT, TF32, region_of, sites_of

X, WEIGHT = torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3)


def test_each_anchor_starts_a_region_and_equal_ones_share_a_key():
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, padding=1).relu()

    _, sites, _ = sites_of(function, (X, WEIGHT, WEIGHT.clone()))
    assert [site.region.operations for site in sites] == [["conv2d", "relu"]] * 2
    assert sites[0].region.key == sites[1].region.key


def test_the_key_tells_apart_all_that_a_kernel_builds_in():
    def key(x=X, scale=2.0, settings=STRICT):
        inputs = (x, WEIGHT.to(x.dtype))
        return region_of(lambda x, w: F.conv2d(x, w) * scale, inputs, settings)[0].key

    last = X.contiguous(memory_format=torch.channels_last)
    keys = [key(), key(X[:1]), key(last), key(X.half()), key(scale=3.0), key(settings=TF32)]
    assert len(set(keys)) == len(keys)


def test_a_tail_stops_at_what_is_not_covered_and_says_why():
    _, [site], _ = sites_of(lambda x, w: F.conv2d(x, w).relu().cumsum(1).tanh(), (X, WEIGHT))
    assert site.region.operations == ["conv2d", "relu"]
    assert site.stopped_by.startswith("cumsum")


def test_an_expanded_operand_cannot_add_an_axis():
    def function(x, weight, other):
        return (F.conv2d(x, weight).mean(1, keepdim=True) + other).sum(1)

    _, [site], _ = sites_of(function, (X, WEIGHT, torch.ones(1).expand(5, 1, 1)))
    assert site.region.operations == ["conv2d", "mean"]
    assert "expanded" in site.stopped_by


def test_a_value_that_is_used_outside_becomes_an_output():
    def function(x, weight):
        h = F.conv2d(x, weight)
        return h.relu(), h.cumsum(1)

    _, [site], _ = sites_of(function, (X, WEIGHT))
    assert len(site.outputs) == 2


def test_an_anchor_that_is_not_covered_is_reported():
    _, sites, skipped = sites_of(F.conv2d, (X.double(), WEIGHT.double()))
    assert sites == []
    assert "float64" in skipped[0]


@pytest.mark.parametrize("layout", [torch.channels_last, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize("groups", [1, 8])
def test_a_convolution_has_the_layout_that_eager_gives_it(layout, groups, device):
    rank = 2 if layout is torch.channels_last else 3
    image = torch.randn(2, 8, *[6] * rank, device=device).contiguous(memory_format=layout)
    weight = torch.randn(8, 8 // groups, *[3] * rank, device=device)

    def convolved(image, weight):
        return getattr(torch, f"conv{rank}d")(image, weight, groups=groups).relu()

    region, _ = region_of(convolved, (image, weight))
    assert region.outputs[0].strides == convolved(image, weight).stride()


def test_half_of_a_rotary_embedding_is_not_worth_a_second_result():
    def rotated(x, weight, cos):
        h = F.linear(x, weight).tanh()
        return h * cos + torch.cat([-h[:, 4:], h[:, :4]], 1)

    _, [site], _ = sites_of(rotated, [torch.randn(8, 8) for _ in range(3)])
    assert (site.region.operations, len(site.outputs)) == (["linear", "tanh"], 1)

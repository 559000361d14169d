import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from kernelwright.base.errors import BadInput
from kernelwright.ops.linear import reference
from kernelwright.ops.linear.formats import LOSSY
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.linear.weights import quantize
from kernelwright.ops.models.conversion import convert


def pair():
    return nn.Sequential(nn.Linear(200, 48), nn.ReLU(), nn.Linear(48, 7, bias=False))


def converted(model):
    return [name for name, each in model.named_modules() if isinstance(each, PackedLinear)]


@pytest.mark.parametrize("format", LOSSY)
def test_layers_are_replaced_in_place_by_their_format(format, device):
    model, x = pair().to(device).eval(), torch.randn(3, 200, device=device)
    first = model[0]
    outcomes = convert(model, format, min_weights=0)
    assert [outcomes[name].format for name in converted(model)] == [format, format]
    assert model[0].bias is first.bias and not model[0].training
    expected = reference.linear(x, quantize(first.weight, format), first.bias)
    with torch.no_grad():
        torch.testing.assert_close(model[0](x), expected, atol=1e-4, rtol=1e-4)


def test_small_layers_stay_unless_asked_for():
    model = nn.Sequential(nn.Linear(2000, 2000), nn.Linear(2000, 8))
    outcomes = convert(model, "int8")
    assert converted(model) == ["0"]
    assert not outcomes["0"].note and "min_weights=0" in outcomes["1"].note
    outcomes = convert(model, "nvfp4", min_weights=0)
    assert str(outcomes).splitlines() == [
        "Converted 1 of 2 nn.Linear layers.",
        "    1 unchanged: it is int8 already (0)",
        "    1 nvfp4: too small to beat the dense library on a card (1)",
    ]


def test_converting_nothing_warns_with_the_reasons():
    with pytest.warns(UserWarning, match=r"(?s)left the model as it was.*bfloat16"):
        convert(pair(), "sparse", min_weights=0)


def test_sparse_is_exact_and_leaves_full_layers_dense():
    model = pair().bfloat16()
    prune.l1_unstructured(model[0], "weight", 0.5)
    with pytest.warns(UserWarning, match="prune.remove"):
        convert(model, "sparse", min_weights=0)
    dense = prune.remove(model[0], "weight").weight
    outcomes = convert(model, "sparse", min_weights=0)
    assert torch.equal(model[0].unpacked().dequantized(), dense)
    assert converted(model) == ["0"] and "under 40%" in outcomes["2"].note


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("1", {"1.0", "1.2"}),
        ("2", {"0.2", "1.2", "2.0", "2.2"}),
        (["0.*", "1.2"], {"0.0", "0.2", "1.2"}),
    ],
)
def test_skip_matches_whole_parts_of_names(skip, left):
    outcomes = convert(nn.Sequential(pair(), pair(), pair()), "int8", skip=skip, min_weights=0)
    assert {name for name, each in outcomes.items() if not each.format} == left


def test_a_shared_layer_stays_shared_and_tied_weights_stay_tied():
    shared, one, other = (nn.Linear(8, 8) for _ in range(3))
    other.weight = nn.Parameter(one.weight.data)
    model = nn.Sequential(shared, nn.Sequential(shared), one, other, shared)
    outcomes = convert(model, "int8", min_weights=0)
    assert isinstance(model[0], PackedLinear) and model[0] is model[1][0] is model[4]
    assert model[2] is one and "tied" in outcomes["3"].note


def test_the_head_stays_unless_asked_for():
    model = nn.ModuleDict({"words": nn.Embedding(9, 8), "body": pair(), "lm_head": nn.Linear(8, 9)})
    model.lm_head.weight = table = model.words.weight
    assert "output head" in convert(model, "int8", min_weights=0)["lm_head"].note
    assert convert(model, "int8", min_weights=0, head=True)["lm_head"].format == "int8"
    assert model.words.weight is table


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.stack = nn.Linear(8, 8), nn.ModuleList([nn.Linear(8, 8)])
        self.hooked, self.subclass = nn.Linear(8, 8), Doubling(8, 8)
        self.weight = nn.Parameter(torch.ones(8))
        self.hooked.register_forward_hook(lambda _, __, y: -y)
        nn.init.eye_(self.called.weight)

    def _by_weight(self, x):
        return F.linear(x, self.stack[0].weight)

    @torch.no_grad()
    def forward(self, x):
        return self.subclass(self.hooked(self._by_weight(self.called(x) * self.weight)))


def test_layers_that_do_more_than_be_called_stay():
    model, x = Reading(), torch.randn(4, 8)
    expected = model(x)
    notes = {name: each.note for name, each in convert(model, "int8", min_weights=0).items()}
    assert converted(model) == ["called"]
    assert notes["stack.0"] == "Reading reads its weight"
    assert "hooks" in notes["hooked"] and "Doubling" in notes["subclass"]
    torch.testing.assert_close(model(x), expected, atol=0.03, rtol=0)


def test_pytorchs_transformer_still_runs_its_fast_path():
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = model(x, x)
        convert(model, "int8", min_weights=0)
        torch.testing.assert_close(model(x, x), expected, atol=0.05, rtol=0)
    assert converted(model) == ["decoder.layers.0.linear1", "decoder.layers.0.linear2"]


@pytest.mark.parametrize("examples", [None, [torch.randn(64, 200)]])
def test_an_error_in_the_last_layer_leaves_the_model_as_it_was(examples):
    model = pair()
    model[2].weight.data[0, 0] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(BadInput, match="cannot convert 2: the weight holds a NaN or an infinity"):
        convert(model, "w4a8", min_weights=0, examples=examples)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp4", {}, "format must be one of"),
        ("int8", {"skip": ["lm_haed"]}, "matches no module"),
        ("int8", {"skip": nn.Linear}, "names and patterns"),
        ("int8", {"smooth": True}, "needs examples"),
        ("int8", {"rotate": True}, "are for w4a8"),
        ("int8", {"min_weights": None}, "must be a count"),
        ("w4a8", {"group_size": 64}, "must be 128"),
        ("w4a8", {"smooth": 0.5}, "True, False or None"),
        ("nvfp4", {"smooth": True, "examples": []}, "smoothing is for"),
        ("sparse", {"examples": []}, "no use for examples"),
    ],
)
def test_bad_arguments_are_refused_even_if_no_layer_is_large_enough(format, options, message):
    with pytest.raises(BadInput, match=message):
        convert(pair(), format, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [(nn.Linear(4, 4), "nn.Sequential"), ({}, "nn.Module"), (pair().to("meta"), "meta device")],
)
def test_bad_models_are_refused(model, message):
    with pytest.raises(BadInput, match=message):
        convert(model, "int8", min_weights=0)

import copy
import json
import sys
import zlib

import pytest
import safetensors.torch
import torch
from torch import nn

from kernelwright.base.errors import BadInput
from kernelwright.ops.linear.formats import FORMATS
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.models.conversion import convert
from kernelwright.ops.models.files import load, save

WORDS = torch.arange(40).view(2, 20)


class Network(nn.Module):
    """With a tied head, a shared layer, a scalar buffer and one that is not persistent."""

    def __init__(self, width=150, bias=True):
        super().__init__()
        self.words, self.norm = nn.Embedding(40, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 33, bias=bias), nn.Linear(33, width, bias=False)
        self.again, self.lm_head = self.up, nn.Linear(width, 40, bias=False)
        self.lm_head.weight = self.words.weight
        self.register_buffer("steps", torch.tensor(3))
        self.register_buffer("ramp", torch.linspace(0, 1, width), persistent=False)
        self.bfloat16()

    @torch.no_grad()
    def forward(self, words):
        x = self.words(words) + self.ramp
        return self.lm_head(self.norm(self.down(self.up(x) * self.again(x))))


def saved(path, format="w4a8", **options):
    model = Network()
    if format == "sparse":
        for layer in (model.up, model.down):
            layer.weight.data[:, ::2] = 0
    else:
        options["examples"] = WORDS
    convert(model, format, min_weights=0, **options)
    save(model, path)
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a folder" / "my model.safetensors"


def refused(model, path, message):
    modules = list(model.modules())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(BadInput, match=message):
        load(model, path)
    assert list(model.modules()) == modules
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def rewrite(path, change):
    """As another program might, with checksums that fit."""
    tensors = safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["kernelwright"])
    change(tensors, about)
    raw = {key: each.flatten().view(torch.uint8).numpy() for key, each in tensors.items()}
    about["crc32"] = {key: zlib.crc32(each) for key, each in raw.items()}
    safetensors.torch.save_file(tensors, path, {"kernelwright": json.dumps(about)})


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_loaded_model_computes_the_same(path, format, built_on, device):
    original = saved(path, format).to(device)
    with torch.device(built_on):
        model = Network()
        load(model, path, device=device)
    path.write_bytes(b"")  # nothing may still read from it
    assert torch.equal(model(WORDS.to(device)), original(WORDS.to(device)))
    assert isinstance(model.up, PackedLinear) and model.again is model.up
    assert model.lm_head.weight is model.words.weight
    assert all(each.device == device for each in (*model.parameters(), *model.buffers()))


def test_the_file_decides_the_format_of_a_converted_model(path):
    original = saved(path, "w4a4", rotate=False, head=True)
    model = Network()
    convert(model, "w4a4", min_weights=0, rotate=True)
    gain = model.norm.weight
    load(model, path.parent)
    assert torch.equal(model(WORDS), original(WORDS))
    assert isinstance(model.lm_head, PackedLinear) and model.norm.weight is gain


def test_a_model_built_in_inference_mode_loads(path):
    original = saved(path)
    with torch.inference_mode():
        model = Network()
    load(model, path)
    assert torch.equal(model(WORDS), original(WORDS))


def test_the_file_holds_plain_tensors_once_and_a_version(path):
    saved(path, "nvfp4")
    with safetensors.safe_open(path, "pt") as file:
        keys, about = set(file.keys()), json.loads(file.metadata()["kernelwright"])
    fields = ("codes", "scales", "outer_scales")
    packed = {f"{layer}.{field}" for layer in ("up", "down") for field in fields}
    assert keys == packed | {"words.weight", "norm.weight", "norm.bias", "up.bias", "steps", "ramp"}
    assert about["format"] == 1
    assert about["tied"] == {"again.bias": "up.bias", "lm_head.weight": "words.weight"}


def test_parameters_that_are_views_of_one_tensor_are_saved(path):
    whole = torch.randn(4, 4)
    model = nn.ParameterList([whole, whole.T, whole[1], whole.view(16)])
    save(model, path)
    other = nn.ParameterList([torch.zeros(each.shape) for each in model])
    load(other, path)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("int8", lambda _, about: about.update(format=2), r"newer Kernelwright \(format 2\)"),
        ("int8", lambda _, about: about.pop("layers"), "description is damaged"),
        ("int8", lambda _, about: about["layers"][0].update(format="int3"), "format must be"),
        ("int8", lambda tensors, _: tensors.pop("down.codes"), "down: codes must be"),
        ("int8", lambda tensors, _: tensors.pop("norm.bias"), "lacks norm.bias"),
        ("int8", lambda tensors, _: tensors["down.scales"].neg_(), "down: scales must be"),
        ("w4a8", lambda tensors, _: tensors["down.scales"].fill_(torch.nan), "must be finite"),
        ("sparse", lambda tensors, _: tensors["down.codes"][0].zero_(), "down: codes mark"),
    ],
)
def test_wrong_contents_are_refused_before_anything_changes(path, format, change, message):
    saved(path, format)
    rewrite(path, change)
    refused(Network(), path, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:-9], "damaged"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "checksum is wrong for"),
        (lambda _: b"", "no safetensors file"),
        (lambda _: b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
        (lambda _: safetensors.torch.save({"x": torch.ones(1)}), "did not save it"),
    ],
)
def test_a_damaged_file_is_refused(path, damage, message):
    saved(path)
    path.write_bytes(damage(path.read_bytes()))
    refused(Network(), path, message)


def changed(change):
    model = Network()
    change(model)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Network(width=140), r"up is \[33, 150\] in the file and \[33, 140\] in the model"),
        (lambda: Network(bias=False), "no place for again.bias, up.bias"),
        (lambda: Network().float(), "bfloat16.* in the file and float32.* in the model"),
        (lambda: nn.Sequential(Network()), "no linear layer up"),
        (lambda: changed(lambda m: m.down.register_forward_hook(print)), "down cannot be replaced"),
        (lambda: changed(lambda m: setattr(m.norm, "bias", m.norm.weight)), "tied in the model"),
        (
            lambda: changed(lambda m: convert(m, "int8", min_weights=0, head=True)),
            "has converted lm_head, and the file has not",
        ),
    ],
)
def test_another_architecture_is_refused(path, build, message):
    saved(path)
    refused(build(), path, message)


def test_a_missing_file_and_a_missing_library_are_named(path, monkeypatch):
    refused(Network(), path, "my model.safetensors: No such file")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    refused(Network(), path, r"kernelwright\[formats\]")


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    model = saved(path)
    before = path.read_bytes()

    def half_written(_, draft, __):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", half_written)
    with pytest.raises(BadInput, match="No space left"):
        save(model, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


class Counting(nn.Module):
    def get_extra_state(self):
        return 1


def test_what_cannot_be_saved_is_refused(path):
    with pytest.raises(BadInput, match="meta device"):
        save(Network().to("meta"), path)
    with pytest.raises(BadInput, match="0 has state besides"):
        save(nn.Sequential(Counting()), path)
    with pytest.raises(BadInput, match="it is a folder"):
        save(Network(), path.parents[1])

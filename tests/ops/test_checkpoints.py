"""compressed-tensors itself writes its checkpoints here, and says what they compute."""

import copy
import json

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load, save_file
from torch import nn

from kernelwright.base.errors import BadInput
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.models import files

X = torch.randn(9, 64, generator=torch.Generator().manual_seed(2))


def network():
    layers = {"up": nn.Linear(64, 48), "down": nn.Linear(48, 32), "lm_head": nn.Linear(32, 5)}
    return nn.ModuleDict(layers).requires_grad_(False)


def observe(layer):
    """The extremes as scales, which is the job of llm-compressor."""
    scheme, outer = layer.quantization_scheme, None
    if hasattr(layer, "weight_global_scale"):
        outer = layer.weight_global_scale.copy_(generate_gparam(*layer.weight.aminmax()))
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.copy_(generate_gparam(*X.aminmax()))
    groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
    scales, _ = calculate_qparams(*groups.aminmax(dim=-1), scheme.weights, outer)
    layer.weight_scale.copy_(scales)


@torch.no_grad()
def written(folder, preset):
    """Returns what the library computes for the first layer."""
    model = network()
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config, show_progress=False)
    observe(model.up)
    observe(model.down)
    expected = model.up(X)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    return expected


def edit(folder, change):
    tensors = load((folder / "model.safetensors").read_bytes())
    config = json.loads((folder / "config.json").read_text())
    change(tensors, config["quantization_config"])
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def loaded(path, **options):
    with torch.device("meta"):
        model = network()
    files.load(model, path, **options)
    return model


@pytest.mark.parametrize(
    ("preset", "format", "tolerance"),
    # The library rounds INT8 inputs to 127.5 steps a side, and we to 127.
    [("NVFP4A16", "nvfp4", 1e-5), ("NVFP4", "nvfp4-a4", 1e-5), ("W8A8", "int8", 0.03)],
)
def test_compressed_tensors_checkpoints_compute_what_it_does(tmp_path, preset, format, tolerance):
    expected = written(tmp_path, preset)
    model = loaded(tmp_path)
    assert (model.up.format, model.down.format, type(model.lm_head)) == (format, format, nn.Linear)
    torch.testing.assert_close(model.up(X), expected, atol=tolerance, rtol=0)


def test_int8_codes_and_scales_are_the_checkpoints_own(tmp_path):
    written(tmp_path, "W8A8")
    tensors, weight = (
        load((tmp_path / "model.safetensors").read_bytes()),
        loaded(tmp_path).up.unpacked(),
    )
    assert torch.equal(weight.codes, tensors["up.weight"]) and weight.codes.min() == -128
    assert torch.equal(weight.scales, tensors["up.weight_scale"])


def test_shards_load_and_a_missing_one_is_named(tmp_path):
    expected = written(tmp_path, "NVFP4")
    tensors = load((whole := tmp_path / "model.safetensors").read_bytes())
    whole.unlink()
    shards = {key: f"part {index % 2}.safetensors" for index, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({key: tensors[key] for key in tensors if shards[key] == shard}, tmp_path / shard)
    with pytest.raises(BadInput, match="no one index"):
        loaded(tmp_path)
    index = json.dumps({"weight_map": shards}, indent=1).replace("\n", "\r\n")
    (tmp_path / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig")
    torch.testing.assert_close(loaded(tmp_path).up(X), expected)
    (tmp_path / "part 1.safetensors").unlink()
    with pytest.raises(BadInput, match=r"part 1\.safetensors: No such file"):
        loaded(tmp_path)


def setting(*path, to):
    def change(_, config):
        for part in path[:-1]:
            config = config[part]
        config[path[-1]] = to

    return change


def of_group(*path, to):
    return setting("config_groups", "group_0", *path, to=to)


def tensor(key, to):
    return lambda tensors, _: tensors.update({key: to})


@pytest.mark.parametrize(
    ("preset", "change", "message"),
    [
        ("W8A8", of_group("input_activations", "dynamic", to=False), "dynamic is False"),
        ("W8A8", of_group("input_activations", "symmetric", to=False), "symmetric is False"),
        ("W8A8", of_group("input_activations", to=None), "input_activations is None"),
        ("W8A8", of_group("weights", "num_bits", to=4), "weights.num_bits is 4"),
        ("W8A8", of_group("weights", "actorder", to="group"), "actorder is 'group'"),
        ("W8A8", of_group("weights", "novelty", to=3), "novelty is 3"),
        ("W8A8", of_group("output_activations", to={"num_bits": 8}), "output_activations"),
        ("W8A8", of_group("format", to="pack-quantized"), "format is 'pack-quantized'"),
        ("W8A8", of_group("targets", to=["re:d"]), "up is stored quantized, but"),
        ("W8A8", tensor("up.weight_zero_point", torch.ones(48, 1)), "zero_point is not zero"),
        ("W8A8", tensor("up.input_scale", torch.ones(1)), "no place for up.input_scale"),
        ("W8A8", tensor("experts.weight_scale", torch.ones(1)), "quantizes experts, where"),
        ("W8A8", setting("ignore", to=[]), "lm_head should be int8"),
        ("W8A8", setting("quant_method", to="awq"), "quant_method is 'awq'"),
        ("W8A8", setting("config_groups", to=3), "malformed"),
        ("NVFP4", of_group("weights", "group_size", to=32), "group_size is 32"),
        ("NVFP4", setting("transform_config", to={"config_groups": {}}), "transform_config"),
        ("NVFP4", setting("sparsity_config", to={"format": "sparse-24"}), "sparse-24"),
        ("NVFP4", setting("kv_cache_scheme", to={"num_bits": 8}), "kv_cache_scheme"),
        ("NVFP4", tensor("up.weight_global_scale", torch.zeros(1)), "up: outer_scales must be"),
        ("NVFP4", tensor("up.weight_global_scale", torch.ones(3)), "must be one float"),
        ("NVFP4", lambda tensors, _: tensors.pop("up.input_global_scale"), "lacks up.input_glo"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(tmp_path, preset, change, message):
    written(tmp_path, preset)
    edit(tmp_path, change)
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(BadInput, match=message):
        files.load(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_each_layer_gets_the_format_of_its_closest_target(tmp_path):
    def second_group(tensors, config):
        groups = config["config_groups"]
        groups["group_1"] = groups["group_0"] | {"targets": ["re:do"], "input_activations": None}
        del tensors["down.input_global_scale"]

    written(tmp_path, "NVFP4")
    edit(tmp_path, second_group)
    model = loaded(tmp_path)
    assert (model.up.format, model.down.format) == ("nvfp4-a4", "nvfp4")


def modelopt(folder, settings, file="hf_quant_config.json", **others):
    """One row of known bytes: the codes 0 to 15, times 1.5 and 0.25."""
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    tensors = {
        "weight": codes,
        "weight_scale": torch.tensor([[1.5]]).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.25),
        **{name: torch.tensor(number) for name, number in others.items()},
    }
    save_file({f"0.{key}": each for key, each in tensors.items()}, folder / "model.safetensors")
    key = "quantization_config" if file == "config.json" else "quantization"
    (folder / file).write_text(json.dumps({key: {"quant_method": "modelopt", **settings}}))
    return nn.Sequential(nn.Linear(16, 1, bias=False))


MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"0": {"quant_algo": "W4A16_NVFP4"}}}


@pytest.mark.parametrize("file", ["hf_quant_config.json", "config.json"])
@pytest.mark.parametrize("settings", [{"quant_algo": "W4A16_NVFP4", "group_size": 16}, MIXED])
def test_modelopts_scales_are_not_inverted(tmp_path, settings, file):
    model = modelopt(tmp_path, settings, file)
    files.load(model, tmp_path)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert torch.equal(model(torch.eye(16)).flatten(), torch.cat([sizes, -sizes]) * 0.375)


def test_a_quantized_cache_is_left_wide_only_on_request(tmp_path):
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    model = modelopt(tmp_path, settings, input_scale=0.125, k_scale=1.0)
    with pytest.raises(BadInput, match=r"kv_cache_quant_algo.*ignore_kv_cache=True"):
        files.load(model, tmp_path)
    files.load(model, tmp_path, ignore_kv_cache=True)
    assert isinstance(model[0], PackedLinear) and model[0].format == "nvfp4-a4"
    assert model[0].unpacked().input_scale.tolist() == [0.125]


@pytest.mark.parametrize(
    ("settings", "others", "message"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, {}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, {}, "group_size is 32"),
        ({"quant_algo": "NVFP4"}, {}, "lacks 0.input_scale"),
        ({"quant_algo": "W4A16_NVFP4"}, {"pre_quant_scale": 2.0}, "0.pre_quant_scale"),
        (MIXED | {"quantized_layers": {"0": {"quant_algo": "FP8"}}}, {}, "0's quant_algo is 'FP8'"),
    ],
)
def test_modelopts_other_algorithms_are_refused(tmp_path, settings, others, message):
    with pytest.raises(BadInput, match=message):
        files.load(modelopt(tmp_path, settings, **others), tmp_path)


def test_a_buffer_that_no_checkpoint_holds_cannot_stay_on_the_meta_device(tmp_path):
    model = modelopt(tmp_path, {"quant_algo": "W4A16_NVFP4"})
    model.register_buffer("angles", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(BadInput, match="no checkpoint holds angles"):
        files.load(model, tmp_path)

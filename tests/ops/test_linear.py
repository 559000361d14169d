import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

from kernelwright import BadInput, KernelwrightError
from kernelwright.measure.timer import captured
from kernelwright.ops import PackedLinear, pack, packed_linear, quantize_input
from kernelwright.ops.linear.formats import FORMATS
from kernelwright.ops.linear.weights import quantize
from tests.ops.linear_support import assert_right, drawn


def layer_of(format, device="cpu", rows=48, columns=256, **keywords):
    dense = drawn(rows, columns, device, zeros=0.6)
    return PackedLinear(pack(dense, format, **keywords), drawn(1, rows, device)[0])


@pytest.mark.parametrize("format", FORMATS)
def test_any_leading_shape_and_strides(device, format):
    dense, bias = drawn(48, 200, device, zeros=0.6), drawn(1, 96, device)[0, ::2]
    weight = pack(dense, format)
    x = drawn(201, 12, device)[1:].T.unflatten(0, (3, 4))
    kept = x.clone()
    for given in (x, x[0, 0], x[:0], x.contiguous().flatten()[3:203]):
        assert_right(F.linear(given, weight, bias), given, quantize(dense, format), bias)
    assert torch.equal(x, kept)


@pytest.mark.parametrize(
    ("format", "most"),
    [("sparse", 0.003), ("int8", 0.02), ("nvfp4", 0.11), ("w4a8", 0.12), ("w4a4", 0.17)],
)
def test_each_format_is_near_the_dense_layer(device, format, most):
    dense, x = drawn(48, 512, device, zeros=0.5), drawn(8, 512, device)
    exact = F.linear(x.double(), dense.double())
    assert (packed_linear(x, pack(dense, format)) - exact).norm() < most * exact.norm()


@pytest.mark.parametrize("format", ["nvfp4-a4", "w4a8", "sparse"])
def test_opcheck(device, format):
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args, kwargs=None):
            calls.extend([(function, args)] * (function.namespace == "kernelwright"))
            return function(*args, **kwargs or {})

    layer = layer_of(format, device)
    with Recording():
        layer(drawn(3, 256, device))
    assert calls
    for operator, args in calls:
        torch.library.opcheck(operator, args)


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_one_graph_for_any_number_of_tokens(device, format):
    layer = layer_of(format, device)
    compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (2, 5):
        x = drawn(tokens, 256, device)
        assert torch.equal(compiled(x), layer(x))


@pytest.mark.gpu
def test_inductor_quantizes_in_the_kernel_of_the_norm():
    layer = layer_of("int8", "cuda", columns=4096)
    model = torch.nn.Sequential(torch.nn.LayerNorm(4096, device="cuda").bfloat16(), layer)
    x = drawn(64, 4096, "cuda")
    with torch.no_grad():
        got, [code] = run_and_get_code(torch.compile(model, fullgraph=True), x)
        assert (got - model(x)).float().norm() < 0.02 * got.float().norm()
    assert code.count("@triton.jit") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 200])
@pytest.mark.parametrize("format", FORMATS)
def test_a_chain_of_layers_in_a_cuda_graph(format, tokens):
    """Each kernel starts before the last has ended, and reuses its memory."""
    layers = [layer_of(format, "cuda", 2048, 2048) for _ in range(6)]
    x, results = drawn(tokens, 2048, "cuda"), []
    graph = captured([lambda: results.append(torch.nn.Sequential(*layers)(x))], x.device)
    for _ in range(5):
        expected = x.copy_(drawn(tokens, 2048, "cuda"))
        for layer in layers:
            expected = layer(expected)
            torch.cuda.synchronize()
        graph.replay()
        assert torch.equal(results[-1], expected)


@pytest.mark.parametrize("format", FORMATS)
def test_the_weight_survives_casts_pickles_and_state_dicts(format):
    layer, other, x = layer_of(format), layer_of(format), drawn(3, 256, "cpu")
    torch.save(layer, file := io.BytesIO())
    other.load_state_dict(layer.state_dict())
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (other, restored, copy.deepcopy(layer).float().bfloat16()):
        assert torch.equal(each(x), layer(x))


@pytest.mark.parametrize(
    "keywords", [{"rotate": False}, {"group_size": -1}, {"smoothing": torch.linspace(1, 9, 256)}]
)
def test_a_state_dict_carries_each_setting_either_way(keywords):
    x, layers = drawn(3, 256, "cpu"), [layer_of("w4a8"), layer_of("w4a8", **keywords)]
    for source, other in (layers, layers[::-1]):
        (other := copy.deepcopy(other)).load_state_dict(source.state_dict())
        assert torch.equal(other(x), source(x))


def test_a_wrong_state_dict_changes_no_weight():
    layer, x = layer_of("nvfp4"), drawn(3, 256, "cpu")
    before = layer(x)
    with pytest.raises(RuntimeError, match="codes must be uint8"):
        layer.load_state_dict(layer_of("int8").state_dict() | {"bias": layer.bias})
    with pytest.raises(RuntimeError, match=r'Missing key.*"codes"'):
        layer.load_state_dict({"bias": layer.bias})
    assert torch.equal(layer(x), before)


def test_layers_share_a_quantized_input():
    first, second, x = layer_of("int8"), layer_of("int8", rows=8), drawn(3, 256, "cpu")
    shared = quantize_input(x, first.packed_weight)
    assert torch.equal(second(shared), second(x))
    for unlike in (layer_of("int8", smoothing=torch.rand(256) + 1), layer_of("w4a8")):
        with pytest.raises(BadInput, match="quantized for a weight of another"):
            unlike(shared)


def test_autocast_sets_the_type():
    with torch.autocast("cpu", torch.bfloat16):
        assert layer_of("nvfp4")(torch.randn(2, 256)).dtype == torch.bfloat16
        assert layer_of("nvfp4")(torch.randn(2, 256).double()).dtype == torch.float64


def test_a_layer_on_the_meta_device_gives_its_shape():
    layer = layer_of("int8").to("meta")
    assert layer(torch.empty(2, 3, 256, device="meta")).shape == (2, 3, layer.out_features)


@pytest.mark.parametrize("format", ["int8", "nvfp4-a4", "sparse"])
@pytest.mark.parametrize("wrapped", [lambda f: f, partial(torch.compile, backend="aot_eager")])
def test_a_backward_pass_is_refused_when_it_runs(format, wrapped):
    result = wrapped(layer_of(format))(drawn(2, 256, "cpu").requires_grad_())
    with pytest.raises(KernelwrightError, match="no backward pass"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: packed_linear(torch.randn(2, 255), w), r"the input must be .* \[2, 256\]"),
        (lambda w: packed_linear(torch.randn(2, 256).long(), w), "not torch.int64"),
        (lambda w: packed_linear(torch.tensor(1.0), w), "the input must be"),
        (lambda w: packed_linear([1.0], w), "must be a tensor, not list"),
        (lambda w: packed_linear(torch.randn(2, 256, device="meta"), w), "is on meta"),
        (
            lambda w: packed_linear(torch.randn(2, 256), w, torch.randn(47)),
            r"the bias must be .* \[48\]",
        ),
        (lambda w: packed_linear(torch.randn(2, 256), torch.randn(48, 256)), "what pack returns"),
        (lambda w: quantize_input(torch.randn(2, 256), w, gate=torch.randn(256)), "gate must be"),
        (lambda w: PackedLinear(w, torch.randn(3)), "the bias must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(BadInput, match=message):
        call(layer_of("int8").packed_weight)

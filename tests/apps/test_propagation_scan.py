"""The scan as a user calls it. Without a GPU, this is the reference."""

import itertools

import pytest
import torch

from kernelwright.apps.propagation import line_scan
from kernelwright.base.errors import BadInput
from kernelwright.ops.propagation import operators
from tests.ops.propagation_support import assert_right, drawn, exactly, scanned

F64 = torch.float64


def pixel_by_pixel(x, gates, scale, chunk):
    """The definition in the manual, for one map."""
    h, (height, width) = torch.zeros_like(scale), x.shape
    for direction in range(4):
        steps, line = (height, width) if direction % 2 else (width, height)

        def pixel(step, position, direction=direction, steps=steps):
            along = steps - 1 - step if direction >= 2 else step
            return (along, position) if direction % 2 else (position, along)

        for step, position in itertools.product(range(steps), range(line)):
            here = pixel(step, position)
            h[direction][here] = scale[direction][here] * x[here]
            near = [k for k in range(3) if 0 <= position + k - 1 < line and step % chunk]
            sigmoids = {k: gates[direction, k][here].sigmoid() for k in near}
            for k, sigmoid in sigmoids.items():
                share = sigmoid / max(sum(sigmoids.values()), 1e-7)
                h[direction][here] += share * h[direction][pixel(step - 1, position + k - 1)]
    return h


@pytest.mark.parametrize("chunk", [None, 1, 3])
@pytest.mark.parametrize("sides", [(4, 5), (1, 4), (4, 1)])
def test_it_is_the_definition(sides, chunk):
    x, gates, scale, _ = drawn((1, 1, *sides), F64, shared_x=True)
    gates[..., -1, -1] -= 20  # under the floor
    wanted = pixel_by_pixel(x[0, 0], gates[0, :, :, 0], scale[0, :, 0], chunk or 9)
    torch.testing.assert_close(line_scan(x, gates, scale, chunk=chunk)[0, :, 0], wanted)


@pytest.mark.parametrize("chunk", [None, 1, 3])
@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("sides", [(5, 7), (1, 4), (4, 1), (1, 1)])
def test_the_gradients_are_autograds(sides, shares, chunk):
    tensors = drawn((2, 3, *sides), F64, shared_gates=shares, shared_x=shares)
    tensors[1][0, ..., 0] -= 20
    torch.testing.assert_close(scanned(tensors, chunk), exactly(tensors, chunk), rtol=0, atol=1e-12)


def test_the_state_is_float32(device):
    ones = torch.ones(1, 4, 8, 1, 300, dtype=torch.bfloat16, device=device)
    h = line_scan(ones, ones.new_zeros(1, 4, 3, 1, 1, 300), ones)
    assert h.dtype == torch.bfloat16 and h[0, 0, 0, 0, -1] == 300  # its own sums stop at 256


@pytest.mark.parametrize("last", [True, False])
def test_the_result_is_laid_out_like_x(device, last):
    x, gates, scale, _ = drawn((2, 3, 5, 6), device=device, last=last, shared_x=True)
    h = line_scan(x, gates.bfloat16(), scale.contiguous()).flatten(1, 2)
    order = torch.channels_last if last else torch.contiguous_format
    assert h.dtype == torch.float32 and h.is_contiguous(memory_format=order)


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (1, 2, 0, 3), (1, 0, 3, 3)])
def test_empty_maps(device, shape):
    x, gates, scale, _ = tensors = drawn(shape, device=device, shared_gates=True)
    results = scanned(tensors, None)
    assert [each.shape for each in results] == [scale.shape, x.shape, gates.shape, scale.shape]
    assert not results[2].any()


@pytest.mark.parametrize("last", [True, False])
def test_opcheck(device, last):
    *inputs, gradient = drawn((2, 4, 3, 8), device=device, last=last, shared_gates=last)
    inputs[0] = inputs[0][:, :1] if last else inputs[0]
    h = operators.line_scan(*inputs, 2)
    static = "test_schema", "test_faketensor"
    torch.library.opcheck(
        operators.line_scan_backward, (*inputs, h, gradient, 2), test_utils=static
    )
    torch.library.opcheck(operators.line_scan, (*(each.requires_grad_() for each in inputs), 2))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.ones(2, 5, 6)}, r"x must be \[B, C, H, W\]"),
        ({"x": torch.ones(1, 2, 5, 6).long()}, "x is torch.int64"),
        ({"x": [1.0]}, "x must be a tensor"),
        ({"scale": torch.ones(1, 4, 2, 6, 5)}, r"scale must be .* \[1, 4, 2, 5, 6\]"),
        ({"gates": torch.ones(1, 12, 5, 6)}, r"gates must be .* \[1, 4, 3, 1, 5, 6\]"),
        ({"gates": torch.ones(1, 4, 3, 1, 5, 6, device="meta")}, "gates is on meta"),
        ({"chunk": 0}, "chunk must be"),
        ({"chunk": 2.0}, "chunk must be"),
    ],
)
def test_bad_input_is_named(change, words):
    good = dict(zip(("x", "gates", "scale"), drawn((1, 2, 5, 6), shared_x=True), strict=False))
    with pytest.raises(BadInput, match=words):
        line_scan(**good | change)


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes():
    tensors = drawn((2, 32, 24, 40), torch.bfloat16, "cuda", shared_gates=True)
    scanned(tensors, 7)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = scanned(tensors, 7)
    for each in tensors:
        each.normal_()
    graph.replay()
    assert_right(results, tensors, 7)
    assert all(map(torch.equal, results, scanned(tensors, 7)))

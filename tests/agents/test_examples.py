"""The model-written examples, at small sizes that are off their tiles."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from kernelwright.agents import form
from kernelwright.base.settings import Settings
from kernelwright.judge.verify import PROBES, verify
from kernelwright.runtime.interpreter import interpreted

FOLDER = Path(__file__).parents[2] / "examples" / "written"


def normed(x, weight, bias, factor):
    return (F.instance_norm(F.conv3d(x, weight, bias) * factor).clamp(-1, 1) * factor).amax(1)


CASES = {
    "sparse_phases": (
        lambda x, weight: F.conv_transpose2d(x, weight, None, 5, 1, dilation=2),
        [(1, 32, 2, 27), (32, 64, 3, 3)],
    ),
    "grouped_rows": (
        lambda x, weight: F.conv_transpose2d(x, weight, None, (2, 3), (1, 2), 0, 4, (2, 1)),
        [(1, 32, 2, 66), (32, 16, 3, 5)],
    ),
    "grouped_phases": (
        lambda x, weight: F.conv_transpose3d(x, weight, None, 2, (1, 2, 3), 1, 4),
        [(1, 32, 3, 5, 9), (32, 8, 3, 5, 7)],
    ),
    "sliding_minimum": (
        lambda x, weight, bias: F.conv3d(x, weight, bias).amin(2).softmax(1),
        [(2, 3, 5, 9, 12), (24, 3, 3, 3, 3), (24,)],
    ),
    "sliding_norm": (normed, [(2, 3, 5, 9, 12), (16, 3, 3, 3, 3), (16,), (16, 1, 1, 1)]),
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_right_also_beside_a_nan(path, device):
    source, (reference, shapes) = path.read_text(), CASES[path.stem]
    assert form.declared(source)[1] and source.startswith('"""Model-written.')
    run = form.as_program(path.stem, source).load()
    run = interpreted(run) if device.type == "cpu" else run
    x, *others = (torch.randn(shape, device=device) for shape in shapes)
    weights = {f"weight{at}": each / 8 for at, each in enumerate(others)}
    verdict = verify(
        lambda weights, inputs: run(*inputs, *weights.values())[0],
        lambda weights, inputs: reference(*inputs, *weights.values()),
        *(weights, (x,), device, Settings(conv_tf32=True), PROBES),
    )
    assert verdict.failure is None

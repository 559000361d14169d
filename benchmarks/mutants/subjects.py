"""The kernels that faults are planted in: our generator's, as ordinary candidate files."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.cases import Case
from kernelwright.base.files import import_source
from kernelwright.base.settings import Settings
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import find_regions
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.program import TRITON_IMPORTS, device_functions


def _norm(*sizes: int) -> dict[str, tuple[int, ...]]:
    return {"gain": sizes, "shift": sizes}


# Each with its schedule. Sizes are off the tiles' boundaries, and span several tiles.
SUBJECTS = [
    (Case("linear-gelu", "F.gelu(F.linear(x, w, b))", (37, 45), {"w": (50, 45), "b": (50,)}),
     "tile(32,32,16)"),
    (Case("linear-softmax", "F.linear(x, w, b).softmax(1)", (41, 35), {"w": (27, 35), "b": (27,)}),
     "tile(32,32,16) swap"),
    (Case("linear-layer-norm", "F.layer_norm(F.linear(x, w, b), (43,), gain, shift)", (35, 21),
          {"w": (43, 21), "b": (43,), **_norm(43)}),
     "tile(32,16,16) split"),
    (Case("linear-logsumexp", "F.linear(x, w, b).logsumexp(1)", (19, 39),
          {"w": (53, 39), "b": (53,)}),
     "tile(16,32,16) split pack_weight"),
    (Case("batched-product-max", "(x @ w).amax(1)", (3, 21, 19), {"w": (19, 23)}),
     "tile(16,16,16) pack_input"),
    (Case("half-linear-silu", "F.silu(F.linear(x, w, b)) * gain", (45, 70),
          {"w": (38, 70), "b": (38,), "gain": (38,)}, "float16"),
     "tile(32,32,32)"),
    (Case("conv1d-mish", "F.mish(F.conv1d(x, w, b, stride=2, padding=2, dilation=2))", (2, 7, 75),
          {"w": (19, 7, 3), "b": (19,)}),
     "tile(32,16,16)"),
    (Case("conv2d-max-pool", "F.max_pool2d(F.conv2d(x, w, b, padding=1).relu(), 2)", (2, 3, 10, 9),
          {"w": (10, 3, 3, 3), "b": (10,)}),
     "tile(64,16,16)"),
    (Case("conv2d-group-norm", "F.group_norm(F.conv2d(x, w, b, padding=1), 2, gain, shift).tanh()",
          (2, 5, 9, 7), {"w": (6, 5, 3, 3), "b": (6,), **_norm(6)}),
     "tile(32,16,16) split"),
    (Case("conv2d-batch-norm", "F.batch_norm(F.conv2d(x, w), None, None, gain, shift, True)",
          (3, 3, 8, 9), {"w": (11, 3, 2, 3), **_norm(11)}),
     "tile(32,16,16) split recompute"),
    (Case("conv3d-min", "F.conv3d(x, w, b).amin(1).sigmoid()", (2, 3, 4, 5, 6),
          {"w": (9, 3, 2, 2, 2), "b": (9,)}),
     "tile(32,16,16) swap"),
    (Case("half-conv2d-avg-pool", "F.avg_pool2d(F.leaky_relu(F.conv2d(x, w, b), 0.1), 3, 2, 1)",
          (2, 5, 9, 11), {"w": (12, 5, 3, 3), "b": (12,)}, "float16"),
     "tile(64,16,32)"),
    (Case("transposed2d-clamp", "F.conv_transpose2d(x, w, b, 2, 1).clamp(-0.5, 1.5) * 1.3",
          (2, 5, 5, 6), {"w": (5, 7, 3, 3), "b": (7,)}),
     "tile(32,16,16)"),
    (Case("transposed1d-mean", "F.hardswish(F.conv_transpose1d(x, w, b, 3)).mean(2)", (3, 6, 23),
          {"w": (6, 13, 4), "b": (13,)}),
     "tile(32,16,16) split"),
]  # fmt: skip


class _WeightsAsInputs(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


def candidate_source(case: Case, schedule: str) -> str:
    """``function`` launches the kernels, and nothing is left to PyTorch."""
    dtype = getattr(torch, case.dtype)
    tensors = [torch.empty(sizes, dtype=dtype) for sizes in (case.x, *case.weights.values())]
    aten = to_aten(_WeightsAsInputs(import_source(case.problem()).function), tensors)
    [site], _ = find_regions(aten, Settings())
    assert list(site.outputs) == aten.graph.output_node().all_input_nodes, site.stopped_by
    placeholders = aten.graph.find_nodes(op="placeholder")
    names = dict(zip(placeholders, ["x", *case.weights], strict=True))
    program = generate(site.region, Schedule.parse(schedule))
    call = f"{program.name}({', '.join(names[node] for node in site.inputs)})[0]"
    kernels = [kernel.source for kernel in program.kernels]
    model = case.twin().replace(f"return {case.expression}", f"return {call}")
    parts = [TRITON_IMPORTS + model, *device_functions(kernels), *kernels, program.launcher]
    return "\n\n".join(parts)

"""Builds the kernels of a set of stages, and runs them on a card."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.apps.least_squares.kernels.printing import Fields, bits, work_text
from kernelwright.apps.least_squares.layout import Layout
from kernelwright.apps.least_squares.stages import Stages
from kernelwright.apps.least_squares.symbolic.passes import Pass
from kernelwright.apps.least_squares.workspace import Report, arrays_for
from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.ops import settings
from kernelwright.ops.templates import headers_beside, instructions
from kernelwright.runtime.cuda_kernel import CudaKernel

TYPES = {torch.float32: "float", torch.float64: "double"}
LEAST_WARPS, PLAIN_WARPS = 4, 8
STEP_MEMBERS = (
    "Real damping, alpha = 0, beta = 0",
    "double cost = 0, predicted = 0, rounding = 0, remaining = 0, curvature = 0",
)
STEP_PARAMETERS = (
    *("long long warps", "long long damping", "long long tolerance", "long long most"),
    *("unsigned* counter", "double* shares", "double* report"),
)
# The stages of each launch, and by type its most warps, which set the registers of each thread.
LAUNCHES = {
    "prepare": ("linearize_eliminated", "invert_eliminated", "linearize", "invert"),
    "iterate": ("advance", "multiply_eliminated", "solve_eliminated", "multiply"),
    "finish": ("move", "multiply_eliminated", "move_eliminated", "judge"),
}
MOST_WARPS = {
    torch.float32: {"prepare": 12, "iterate": 16, "finish": 24},
    torch.float64: {"prepare": 8, "iterate": 12, "finish": 16},
}
Frozen = tuple[tuple[str, tuple[Pass, ...]], ...]


class Built(NamedTuple):
    kernel: CudaKernel
    fields: Fields
    most_warps: int


def _built(launch: str, stages: Frozen, dtype: torch.dtype, warps: int, capability: int) -> Built:
    fields = Fields.of([each for _, passes in stages for each in passes])
    source = instructions() + headers_beside(__file__, "instructions.cuh")
    source += f"using Real = {TYPES[dtype]};\n{headers_beside(__file__, 'rows.cuh')}"
    given = ", ".join([*(name for names in fields for name in names), "(int)warps"])
    if launch in LAUNCHES:
        eliminates = any(passes for stage, passes in stages if stage.endswith("_eliminated"))
        members = *STEP_MEMBERS, f"static constexpr bool ELIMINATES = {int(eliminates)}"
        source += headers_beside(__file__, "step.cuh") + work_text(dict(stages), fields, members)
        parameters: Sequence[str] = STEP_PARAMETERS
        body = f"""Work work{{{given}, (Real)as_double(damping)}};
    {launch}(work, {{counter, shares, (int)warps}}, report, as_double(tolerance), most);"""
    else:
        source += work_text(dict(stages), fields, ())
        parameters, body = STEP_PARAMETERS[:1], f"Work{{{given}}}.{launch}();"
    name = f"kernelwright_{launch}"
    source += f"""extern "C" __global__ void __launch_bounds__({32 * warps}, 1)
{name}({", ".join([*fields.declarations(), *parameters])}) {{
    {body}
}}\n"""
    return Built(CudaKernel(name, 0, source, capability), fields, warps)


@functools.lru_cache(maxsize=64)
def built_for(stages: Frozen, dtype: torch.dtype, capability: int) -> dict[str, Built]:
    """The three launches of a step, or else one for each stage."""
    named = dict(stages)
    launches = LAUNCHES if "judge" in named else {stage: (stage,) for stage in named}
    built = {}
    for launch, own in launches.items():
        warps = MOST_WARPS[dtype].get(launch, PLAIN_WARPS)
        built[launch] = _built(launch, tuple((s, named[s]) for s in own), dtype, warps, capability)
    with ThreadPoolExecutor() as pool:
        [*pool.map(lambda each: each.kernel.binary(), built.values())]
    return built


class CudaRunner:
    STORES_ABOVE = 24.0

    def __init__(self, layout: Layout, stages: Stages) -> None:
        self.layout, self._target = layout, settings.target_of(layout.device)
        self.built = built_for(tuple(stages.items()), layout.dtype, self._target.capability)
        self.arrays = arrays_for(layout, stages, self._zeros)
        sizes = 1, 2 * self._target.multiprocessors, len(Report._fields)
        room = torch.zeros(sum(sizes), dtype=torch.float64, device=layout.device)
        self._counter, self._shares, self._report = room.split(sizes)

    def _zeros(self, count: int, width: int) -> Tensor:
        """As ``Row`` in ``rows.cuh`` lays them out."""
        dtype, device = self.layout.dtype, self.layout.device
        pitch = width if width <= 2 else rounded_up(width, 16 // dtype.itemsize)
        return torch.zeros(count, pitch, dtype=dtype, device=device)[:, :width]

    def _launch(self, launch: str, *rest: Tensor | int) -> None:
        kernel, fields, most_warps = self.built[launch]
        counts = [self.layout.counts[name] for name in fields.counts]
        given = [self.arrays[name] for name in fields.arrays]
        given += [self.layout.indices[name] for name in fields.indices]
        wanted, cores = max(ceil_div(max(counts, default=1), 32), 1), self._target.multiprocessors
        warps = min(max(ceil_div(wanted, cores), LEAST_WARPS), most_warps)
        # Blocks that meet must all be resident, as one on each multiprocessor always is.
        blocks = min(ceil_div(wanted, warps), cores if rest else 2**16)
        with settings.current(self.layout.device):
            kernel[blocks,](*given, *counts, warps, *rest, num_warps=warps, cooperates=bool(rest))

    def run(self, stage: str) -> None:
        self._launch(stage)

    def _reported(self, launches: Sequence[str], *numbers: int) -> Report:
        for launch in launches:
            self._launch(launch, *numbers, self._counter, self._shares, self._report)
        return Report(*self._report.tolist())

    def finish(self) -> Report:
        return self._reported(["finish"], 0, 0, 0)

    def step(self, damping: float, tolerance: float, most: int) -> Report:
        return self._reported([*LAUNCHES], bits(damping), bits(tolerance), most)

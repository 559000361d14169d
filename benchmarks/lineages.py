"""The lineages that ship with the package: what each step of our own kernels is worth.

``python -m benchmarks.lineages`` needs no card. It writes those that have no times yet.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result, require_every_row
from kernelwright.agents.lineages.record import SHIPPED, Lineage, lineages_in
from kernelwright.agents.lineages.removals import Removals
from kernelwright.agents.lineages.rungs import Compiling, Measuring, Settles
from kernelwright.agents.lineages.schedules import walk
from kernelwright.base.errors import BadInput
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target, card_for
from kernelwright.cli.console import reporting
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import Region, find_regions
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.cuda_kernel import CUDA_CAPABILITY
from kernelwright.search.lab import Lab
from kernelwright.search.workshop import Errand, Workshop

TARGET = 5
SETTINGS = Settings(conv_tf32=True)  # PyTorch's own


class Problem(NamedTuple):
    layer: Callable[[Tensor, Tensor, Tensor], Tensor]  # of an input, a weight and a bias
    shapes: tuple[tuple[int, ...], ...]
    schedule: str  # near the cost model's favourite on sm_90; its numbers are tuned like a step's
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format


PROBLEMS = {
    "conv-relu": Problem(
        lambda x, w, b: F.relu(F.conv2d(x, w, b)),
        ((16, 64, 128, 128), (128, 64, 3, 3), (128,)),
        "tile(256,128,16) warps(8) pipeline(3) persistent(132) halo(128) staged",
    ),
    "transposed-conv": Problem(
        lambda x, w, b: F.silu(F.conv_transpose2d(x, w, b, 2, 1, 1)),
        ((32, 64, 64, 64), (64, 32, 3, 3), (32,)),
        "tile(256,32,16) warps(16) pipeline(3) merge(2,2) persistent(132) halo(64)",
    ),
    "conv-norm": Problem(
        lambda x, w, b: F.silu(F.group_norm(F.conv2d(x, w, b), 8)),
        ((32, 3, 128, 128), (64, 3, 3, 3), (64,)),
        "tile(512,64,8) warps(16) pipeline(3) swap recompute persistent(132) halo(128)",
    ),
    "conv-pool": Problem(
        lambda x, w, b: F.max_pool2d(F.relu(F.conv2d(x, w, b, padding=1)), 2),
        ((64, 8, 128, 128), (32, 8, 3, 3), (32,)),
        "tile(128,128,64) warps(8) pipeline(2) merge(2,2) resident(8) overlap",
        torch.bfloat16,
    ),
    "depthwise": Problem(
        lambda x, w, b: F.silu(F.conv2d(x, w, b, padding=2, groups=64)),
        ((32, 64, 56, 56), (64, 1, 5, 5), (64,)),
        "tile(64,64,16) warps(4) pipeline(5) merge(1,4) pack_weight direct",
        torch.bfloat16,
        torch.channels_last,
    ),
    "strict-linear": Problem(
        lambda x, w, b: F.relu(F.linear(x, w, b)),
        ((2048, 2048), (2048, 2048), (2048,)),
        "tile(128,128,32) warps(8) pipeline(3) swap pack_input pack_weight triple",
    ),
    "linear-gelu": Problem(
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        ((8192, 768), (3072, 768), (3072,)),
        "tile(128,128,64) warps(8) pipeline(3) swap tma persistent(264)",
        torch.bfloat16,
    ),
    "short-linear": Problem(
        lambda x, w, b: F.linear(x, w, b).softmax(1),
        ((64, 8192), (1024, 8192), (1024,)),
        "tile(64,32,128) warps(4) pipeline(4) sweep(512) parts(4) overlap",
        torch.bfloat16,
    ),
}


class _Layer(torch.nn.Module):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.layer = problem.layer

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.layer(x, weight, bias)


def region_of(problem: Problem, device: torch.device) -> Region:
    x, *others = (torch.empty(s, dtype=problem.dtype, device=device) for s in problem.shapes)
    given = [x.contiguous(memory_format=problem.layout), *others]
    [site], _ = find_regions(to_aten(_Layer(problem), given), SETTINGS)
    return site.region


def _written(name: str, region: Region, settler: Settles) -> Errand[None]:
    """At once, so that a run that is cut short keeps what it finished."""
    removals = Removals(region, settler.target)
    starts = removals.fitted(Schedule.parse(PROBLEMS[name].schedule))
    if lineage := (yield from walk(name, removals, settler, starts)):
        lineage.write(SHIPPED)


def _write(names: Iterable[str], device: torch.device, settler: Settles, shop: Workshop) -> None:
    regions = {name: region_of(PROBLEMS[name], device) for name in names}
    shop.interleaved(_written(name, region, settler) for name, region in regions.items())


def _measured() -> dict[str, Lineage]:
    return {each.name: each for each in lineages_in(SHIPPED) if each.evidence == "measured"}


def _row(name: str, lineage: Lineage | None) -> Result:
    if lineage is None:
        return {"problem": name, "status": "failed", "summary": "it has no measured lineage"}
    effects = {
        skill.name.removeprefix("step-").removesuffix(f"-in-{name}"): skill.effect.speedup
        for skill in lineage.skills
        if skill.effect
    }
    return {
        "problem": name,
        "status": "done",
        "card": lineage.card,
        "ms": lineage.chain[0].ms,
        "speedup": lineage.speedup,
        "effects": effects,
        "offered": sum(skill.is_usable for skill in lineage.skills),
    }


def measure(request: Request) -> Result:
    """Rows that ``only`` leaves out come from the shipped files."""
    device = torch.device(request.device)
    if Target.of(device).capability != CUDA_CAPABILITY:
        raise BadInput(f"lineages are measured on a GPU of sm_{CUDA_CAPABILITY}")
    with Workshop() as workshop:
        for lane in (*workshop.compilers, workshop.runner):
            lane.worker.start()  # they import while the regions are traced
        settler = Measuring(Lab(device, SETTINGS, workshop, device_time=True))
        _write(filter(request.includes, PROBLEMS), device, settler, workshop)
    found = _measured()
    require_every_row(rows := [_row(name, found.get(name)) for name in PROBLEMS])
    return {"value": sum(row["offered"] > 0 for row in rows), "target": TARGET, "rows": rows}


def headline(result: Result) -> str:
    rows = result["rows"]
    steps, gains = sum(len(row["effects"]) for row in rows), sum(row["offered"] for row in rows)
    return f"{gains} of {steps} steps gain, in {result['value']} of {len(rows)} kernels"


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Kernel": row["problem"],
            "ms": f"{row['ms']:.3g}",
            "Over its plainest form": f"{row['speedup']:.2f}x",
            "Each step's effect, from the plainest on": ", ".join(
                f"{step} {effect:.2f}x" for step, effect in row["effects"].items()
            ),
        }
        for row in result["rows"]
    ]
    summary = f"In [our kernels' lineages](lineages.md), {headline(result)}."
    source = f"`python -m benchmarks lineages`; {provenance(result)}"
    return ["## Lineages", "", summary, "", *table(rows), source, ""]


def main() -> None:
    with reporting(as_json=False), Workshop() as workshop:
        host = torch.device("cpu")
        settler = Compiling(card_for(host), SETTINGS, workshop)
        untimed = [name for name in PROBLEMS if name not in _measured()]
        _write(untimed, host, settler, workshop)


if __name__ == "__main__":
    main()

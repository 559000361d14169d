"""What an optimized module's plans and report tell about the kernels that we generated.

They are found by name, since no operator surrounds them in the replay of a CUDA graph.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.profiling.attribution import Launch, Step
from kernelwright.optimizer.profiling.events import Event
from kernelwright.optimizer.profiling.ledger import Work
from kernelwright.optimizer.report import region_of
from kernelwright.optimizer.saved import Saved


@dataclass(frozen=True)
class Generated:
    """A kernel of ours."""

    program: str
    tensor_cores: bool  # its source tells what its name does not
    work: Work | None  # of one call of the whole program; None if that depends on the call's sizes
    launches: int  # in each such call, apart from any in a loop


def generated_kernels(optimized: Iterable[Saved]) -> dict[str, Generated]:
    found: dict[str, Generated] = {}
    for saved in optimized:
        reports = [saved.report, *saved.report.get("others", ())]
        regions = [region for report in reports for region in report["regions"]]
        for plan in saved.plans:
            found.update(_kernels_of(plan, regions))
    return found


def _kernels_of(
    plan: Plan, regions: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[str, Generated]]:
    for operator in plan.operators:
        program = operator.program
        region = None if operator.varying else region_of(program, regions)
        work = None if region is None else _work_of(region)
        launches = Counter(re.findall(r"^    (\w+)\[", program.launcher, re.MULTILINE))
        for k in program.kernels:
            yield k.name, Generated(program.name, k.uses_tensor_cores, work, launches[k.name])


def _work_of(region: Mapping[str, Any]) -> Work:
    group = "product" if region["flops"] else "reduction"
    return Work(group, region["bytes"], region["flops"], region["arithmetic"], is_generated=True)


def with_generated_work(step: Step, kernels: Mapping[str, Generated]) -> Step:
    """All calls of a program become one operator, whose work its kernels then share."""
    operators: dict[str, tuple[Event, Work]] = {}
    counts = Counter(launch.event.name for launch in step.launches)
    # The most frequent tells the calls, since a frozen weight is packed only when it has changed.
    for name, count in counts.most_common():
        if (kernel := kernels.get(name)) and (work := kernel.work) and kernel.launches:
            calls = count // kernel.launches
            total = replace(work, bytes=calls * work.bytes, flops=calls * (work.flops or 0))
            operator = Event("operator", f"kernelwright::{kernel.program}", 0, 0)
            operators.setdefault(kernel.program, (operator, total))

    def placed(launch: Launch) -> Launch:
        kernel = kernels.get(launch.event.name)
        if kernel is None or kernel.program not in operators:
            return launch
        operator, work = operators[kernel.program]
        return replace(launch, place=replace(launch.place, operator=operator, work=work))

    return replace(step, launches=[*map(placed, step.launches)])

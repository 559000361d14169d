"""The text of the static and the profile channel."""

import ast
from collections import Counter
from collections.abc import Mapping
from typing import Any

from kernelwright.agents import form
from kernelwright.agents.settings import CPP, CUDA
from kernelwright.agents.task import Task

_COUNTED = "load", "store", "dot", "atomic_add", "atomic_max", "sum", "max", "exp", "where"
SHORT_KERNEL_MS = 0.005  # about as long as the gap before it


def _depth(node: ast.AST) -> int:
    inner = max(map(_depth, ast.iter_child_nodes(node)), default=0)
    return inner + isinstance(node, ast.For | ast.While)


def _calls(node: ast.AST, owners: tuple[str, ...]) -> Counter[str]:
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    paths = (ast.unparse(each).split(".") for each in called if isinstance(each, ast.Attribute))
    # The last part of aten.relu.default is only its overload.
    return Counter(path[1 if path[0] == "aten" else -1] for path in paths if path[0] in owners)


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def static_text(source: str) -> str:
    """Loops, accesses and parameters, from a source that parses."""
    tree, lines = form.parsed(source), []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.decorator_list:
            counts = {k: v for k, v in _calls(node, ("tl",)).items() if k in _COUNTED}
            if counts.keys() & {"load", "store"}:
                lines.append(f"{node.name}: loops {_depth(node)} deep; calls: {_listed(counts)}")
    if form.language_of(source) in (CUDA, CPP):
        marks = "for (", "__syncthreads", "__shared__", "atomicAdd", "float4", "#pragma omp"
        lines.append(
            f"In C++: {_listed({m.strip(' ('): source.count(m) for m in marks if m in source})}"
        )
    lines.append(
        f"PyTorch operations on each call: {_listed(_calls(tree, ('torch', 'aten', 'F')))}"
    )
    lines.append(f"Declared ranges: {form.ranges_in(tree) or 'none, so nothing is tuned'}")
    return "\n".join(lines)


def profile_text(task: Task, ms: float, kernels: list[dict[str, Any]]) -> str:
    rates = f"{task.moved_bytes / ms / 1e6:,.0f} GB/s and {task.flops / ms / 1e9:,.2f} TFLOP/s"
    lines = [
        f"{ms:.4g} ms, which is {task.best_ms / ms:.2f}x the speed of the kernel to beat.",
        f"The floor is {task.floor_ms:.4g} ms, set by {task.bound}.",
        f"The necessary work runs at {rates}.",
    ]
    for kernel in kernels:
        used = "".join(f", {count} {name}" for name, count in kernel["resources"].items())
        lines.append(f"- {kernel['name'][:80]}: {kernel['calls']} x, {kernel['ms']:.4g} ms{used}")
    return "\n".join(lines)


def bottleneck_of(task: Task, kernels: list[dict[str, Any]]) -> str:
    if any(kernel["resources"].get("spilled words") for kernel in kernels):
        return "registers"
    calls = sum(kernel["calls"] for kernel in kernels)
    is_brief = calls > 1 and sum(kernel["ms"] for kernel in kernels) < calls * SHORT_KERNEL_MS
    return "launches" if is_brief and task.capability else task.bound

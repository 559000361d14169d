"""Turns plans into the text of one module. The drop-in and the export both run this text."""

import ast
import functools
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from kernelwright import runtime
from kernelwright.base.tensors import TensorSpec
from kernelwright.optimizer.plan import Operator, Plan
from kernelwright.runtime.program import TRITON_IMPORTS, device_functions

RUNTIME_FILES = (
    "recurrent.py",
    "tracing.py",
    "strides.py",
    "operators.py",
    "sizes.py",
    "edits.py",
    "epilogues.py",
    "staged.py",
    "watch.py",
    "sharing.py",
    "entrance.py",
    "dispatch.py",
)
SWAPPING_IMPORTS = (
    "from kernelwright.ops.gnn.functional import kernels_on_cpu",
    "from kernelwright.ops.gnn.layers.swapping import Swapper",
)


def heading(title: str) -> str:
    return f"# {'-' * 98}\n# {title}\n# {'-' * 98}\n"


@functools.cache
def _included(name: str) -> tuple[list[str], str]:
    """A runtime file's import statements, and what follows them."""
    text = Path(runtime.__file__).with_name(name).read_text(encoding="utf-8")
    imports = [n for n in ast.parse(text).body if isinstance(n, (ast.Import, ast.ImportFrom))]
    rest = text.splitlines(keepends=True)[imports[-1].end_lineno :]
    # What it imports from its neighbours is included too.
    outside = [line for line in map(ast.unparse, imports) if "kernelwright" not in line]
    return outside, "".join(rest).lstrip("\n")


def _specs(keyword: str, specs: Iterable[TensorSpec]) -> list[str]:
    rows = [f"    ({spec.shape}, {spec.strides}, torch.{spec.dtype})," for spec in specs]
    return [f"{keyword}=[", *rows, "],"]


def _operator(operator: Operator) -> str:
    name = operator.program.name
    lines = [
        f"{operator.name} = FusedOperator(",
        f"interpreted({name})," if operator.interpreted else f"{name},",
        *_specs("inputs", operator.inputs),
        *_specs("outputs", operator.outputs),
        *[f"varying={operator.varying},"] * bool(operator.varying),
        *[f"into={operator.into},"] * bool(operator.into),
    ]
    return "\n    ".join(lines) + f"\n){'.registered()' if operator.registered else ''}\n"


def _dispatcher(plan: Plan) -> list[str]:
    graphs = [f"        {key!r}: {code}," for key, code in plan.graphs.items()]
    keywords = {name: repr(value) for name, value in asdict(plan.guards).items() if value}
    keywords["inputs"] = repr(plan.guards.inputs)
    if plan.guards.sizes:
        keywords["sizes"] = f"Sizes(**{plan.guards.sizes!r})"
    if plan.guards.replayed:
        keywords["replayer"] = "StepReplayer" if plan.guards.backward else "Replayer"
    if plan.layers and plan.evidence == "interpreted":
        keywords["within"] = "kernels_on_cpu"
    guards = [f"    {name}={code}," for name, code in keywords.items()]
    table = ["    {", *graphs, "    },"] if graphs else ["    {},"]
    kind = "Dispatcher"
    if plan.layers:
        kind, table = "SwappingDispatcher", [f"    Swapper({[*plan.layers]!r}),"]
    return [f"{kind}(  # {plan.name}; evidence: {plan.evidence}", *table, *guards, "),"]


def render(plans: Sequence[Plan], runtime_files: Sequence[str] = ()) -> str:
    """Defines ``make_dispatchers()``, which gives one for each plan, and ``dispatch``."""
    operators = dict.fromkeys(operator for plan in plans for operator in plan.operators)
    programs = dict.fromkeys(operator.program for operator in operators)
    kernels = [kernel for program in programs for kernel in program.kernels]
    written = [each.launcher for each in programs if each.is_written]
    has_cuda = any(k.is_cuda for k in kernels) or any("CudaKernel" in each for each in written)
    cuda_files = ["hopper.py", "cuda_kernel.py"] * has_cuda
    # A written module is loaded where it stands, and so needs these before it.
    early = ["written.py", "descriptors.py"] * bool(written)
    files = [*RUNTIME_FILES, *runtime_files]
    rounds = any("rounding_to_tf32(" in each.launcher for each in programs)
    files += ["descriptors.py"] * (rounds and not written)
    files += ["capturing.py", "replay.py"] * any(plan.guards.replayed for plan in plans)
    files += ["aside.py", "step_replay.py"] * any(
        p.guards.replayed and p.guards.backward for p in plans
    )
    files += ["interpreter.py"] * any(plan.evidence == "interpreted" for plan in plans)
    products = dict.fromkeys(kernel.name for kernel in kernels if kernel.multiplies_in_triton)
    files += ["assembler.py"] * bool(products)
    files += ["swapping.py"] * (swaps := any(plan.layers for plan in plans))
    imports = {
        statement for name in (*cuda_files, *early, *files) for statement in _included(name)[0]
    }
    imports |= set(TRITON_IMPORTS.splitlines() if kernels else ())
    imports |= set(SWAPPING_IMPORTS if swaps else ())
    ordered = sorted(imports, key=lambda statement: (statement.startswith("from"), statement))
    parts = ["\n".join([*ordered, "", "aten = torch.ops.aten\n"])]
    if cuda_files:
        parts += [heading("CUDA C++ through NVRTC"), *(_included(name)[1] for name in cuda_files)]
    if early:
        parts += [heading("Loading model-written kernels"), *(_included(n)[1] for n in early)]
    if programs:
        parts += [
            heading(
                "Kernels, written by Kernelwright's generator" + ", or a model" * bool(written)
            ),
            *device_functions(kernel.source for kernel in kernels if not kernel.is_cuda),
        ]
    for program in programs:
        parts += [*(kernel.source for kernel in program.kernels), program.launcher]
    parts += [heading("Guards and dispatch"), *(_included(name)[1] for name in files)]
    parts += [heading("The plan"), *map(_operator, operators)]
    parts += ["".join(f"soundly_assembled({name})\n" for name in products)] * bool(products)
    parts += dict.fromkeys(function for plan in plans for function in plan.functions)
    entries = [f"        {line}" for plan in plans for line in _dispatcher(plan)]
    parts.append("\n".join(["def make_dispatchers():", "    return [", *entries, "    ]\n"]))
    return "\n\n".join(parts)

"""A solution as a candidate file for the judge. It is built in the candidate's own process."""

import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.files import digest, home, write_cached
from kernelwright.judge.formats.definition import Dialect
from kernelwright.judge.formats.solution import Solution, cutlass_folder
from kernelwright.judge.formats.task import FORMAT, Outputs, device_of, named_outputs

_COMPILED_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")

# The shapes come through the constructor, so one file and one build serve all workloads.
_CANDIDATE = """\
# Written by Kernelwright (task format {format}).
import torch

from kernelwright.judge.formats.candidate import load_solution

call = load_solution({solution!r})


class ModelNew(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, *inputs):
        return call(inputs, self.outputs)
"""


def candidate_text(solution: Solution) -> str:
    return _CANDIDATE.format(format=FORMAT, solution=json.dumps(asdict(solution)))


def load_solution(text: str) -> Callable[[tuple[Any, ...], Outputs], Any]:
    solution = Solution(**json.loads(text))
    folder = home() / "solutions" / f"solution_{digest(solution.sources)}"
    for path, source in solution.sources.items():
        write_cached(folder / path, source)
    load = _import if solution.entry_file.endswith(".py") else _compile
    function = load(solution, folder)
    if not solution.passes_destinations:
        return lambda inputs, outputs: named_outputs(function(*inputs), outputs, inputs)
    allocate: Any = torch.zeros if solution.dialect == Dialect.SOL else torch.empty  # as each does

    def fill(inputs: tuple[Any, ...], outputs: Outputs) -> dict[str, torch.Tensor]:
        device = device_of(inputs)
        destinations = {
            name: allocate(shape or (), dtype=getattr(torch, dtype), device=device)
            for name, (shape, dtype) in outputs.items()
        }
        function(*inputs, *destinations.values())
        return destinations

    return fill


def _import(solution: Solution, folder: Path) -> Callable[..., Any]:
    """flashinfer-bench's sources form a package, and SOL-ExecBench's are top-level modules."""
    sys.path[:0] = [str(folder), str(folder.parent)]
    importlib.invalidate_caches()
    name = solution.entry_file.removesuffix(".py").replace("/", ".")
    return getattr(importlib.import_module(f"{folder.name}.{name}"), solution.entry_function)


def _compile(solution: Solution, folder: Path) -> Callable[..., Any]:
    from torch.utils import cpp_extension

    options, headers = solution.compile_options, [folder]
    if (cutlass := cutlass_folder()).is_dir():
        headers += [cutlass / "include", cutlass / "tools/util/include"]
    sources = [str(folder / path) for path in solution.sources if path.endswith(_COMPILED_SUFFIXES)]
    if solution.binding == "tvm-ffi":
        from kernelwright.judge.formats import ffi

        return ffi.build(solution, sources, list(map(str, headers)))
    libraries = [f for f in options.get("ld_flags", []) if solution.needs_gpu or f != "-lcuda"]
    module = cpp_extension.load(
        folder.name,
        sources,
        extra_cflags=options.get("cflags"),
        extra_cuda_cflags=options.get("cuda_cflags"),
        extra_ldflags=libraries,
        extra_include_paths=list(map(str, headers)),
        with_cuda=solution.needs_gpu,
    )
    return getattr(module, solution.entry_function)

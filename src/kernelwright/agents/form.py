"""The form of a written kernel: one Python module with ``run``, and ranges for its numbers."""

import ast
import itertools
import math
import re
from collections.abc import Iterator, Mapping

from kernelwright.agents.chat import after_reasoning
from kernelwright.agents.settings import CPP, CUDA, TRITON
from kernelwright.base.errors import KernelwrightError
from kernelwright.base.files import digest
from kernelwright.ops.settings import Choice
from kernelwright.runtime.program import TRITON_IMPORTS, WRITTEN, Program, device_functions

MOST_CHARACTERS, MOST_CHOICES = 200_000, 4096
RANGES = "PARAMETERS"
IMPORTS = "torch", "triton", "math", "itertools", "typing", "__future__"
# The accepted kernel runs in the user's process, so it gets no ordinary way to files, the
# environment or an earlier call. This stops accidents, and is no sandbox.
_BANNED_NAMES = {"open", "eval", "exec", "compile", "getattr", "setattr", "globals", "vars", "id"}
_BANNED_ATTRIBUTES = {"os", "sys", "environ", "subprocess", "_version", "data_ptr", "backends"}
_BANNED_ATTRIBUTES |= {"hub", "save", "cpp_extension", "autotune", "set_float32_matmul_precision"}
_PROVIDED = "CudaKernel", "rounding_to_tf32"


class BadForm(KernelwrightError):
    """The message is for whoever wrote the source."""


def _blocks(text: str) -> Iterator[str]:
    fence, lines = "", list[str]()
    for line in text.split("\n"):
        bare = line.strip()
        ticks = bare[: len(bare) - len(bare.lstrip("`"))]
        if not fence:
            fence, lines = ticks if len(ticks) >= 3 else "", []
        elif bare == fence:
            fence = ""
            yield "".join(lines)
        else:
            lines.append(line + "\n")


def code_in(reply: str) -> str | None:
    """The last whole block that defines ``run``, after any reasoning."""
    blocks = [*_blocks(after_reasoning(reply.replace("\r\n", "\n")))]
    return next((b for b in reversed(blocks) if re.search(r"^(def run\b|run =)", b, re.M)), None)


def parsed(source: str) -> ast.Module:
    if len(source) > MOST_CHARACTERS:
        raise BadForm(f"the source is over {MOST_CHARACTERS:,} characters")
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadForm(f"{type(error).__name__}: {error}") from None


def _alignment_checks(tree: ast.Module) -> Iterator[ast.AST]:
    """``x.data_ptr() % 16`` identifies no tensor, and our launchers ask it before a descriptor."""
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(
                ast.Call(ast.Attribute(_, "data_ptr") as f), ast.Mod(), ast.Constant(16)
            ):
                yield f


def _objections(tree: ast.Module) -> Iterator[str]:
    allowed = {*_alignment_checks(tree)}
    for node in ast.walk(tree):
        names, modules = [], []
        if isinstance(node, ast.Import):
            modules = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{'.' * node.level}{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Attribute) and node not in allowed:
            names = [node.attr]
        elif isinstance(node, ast.Name) and (node.id in _BANNED_NAMES or node.id[:2] == "__"):
            yield f"line {node.lineno}: {node.id} is not allowed"
        elif isinstance(node, ast.Global | ast.Nonlocal):
            yield f"line {node.lineno}: nothing may be kept from one call to the next"
        for first, *rest in (module.split(".") for module in modules):
            names += rest
            if first not in IMPORTS:
                yield f"line {node.lineno}: only {', '.join(IMPORTS[:-1])} may be imported"  # type: ignore[attr-defined]
        for name in names:
            if name in _BANNED_ATTRIBUTES or name[:2] == "__":
                advice = f"; declare {RANGES} instead" * (name == "autotune")
                yield f"line {node.lineno}: {name} is not allowed{advice}"  # type: ignore[attr-defined]


def _assignments(tree: ast.Module) -> dict[str, ast.expr]:
    found = {}
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                found[name] = value
    return found


def _literal(node: ast.expr | None) -> object:
    try:
        return node and ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def ranges_in(tree: ast.Module) -> object:
    assigned = _assignments(tree)
    return _literal(assigned[RANGES]) if RANGES in assigned else {}


def declared(source: str) -> tuple[Choice, dict[str, list[int]]]:
    """The parameters' values in this source, and their ranges. Any flaw of form raises."""
    tree = parsed(source)
    assigned = _assignments(tree)
    if objection := next(_objections(tree), None):
        raise BadForm(objection)
    if "run" not in {*assigned, *(n.name for n in tree.body if isinstance(n, ast.FunctionDef))}:
        raise BadForm("the module defines no function run")
    ranges = ranges_in(tree)
    if not isinstance(ranges, dict):
        raise BadForm(f'{RANGES} must be a literal like {{"BLOCK": [64, 128]}}')
    on_one_line = {name: node for name, node in assigned.items() if node.lineno == node.end_lineno}
    values = {name: _literal(on_one_line.get(name)) for name in ranges}
    for name, each in ranges.items():
        if not (
            isinstance(each, list | tuple) and all(type(v) is int for v in (values[name], *each))
        ):
            raise BadForm(
                f"{name} needs a list of integers, and a line like {name} = 64 of its own"
            )
    whole = {name: [*dict.fromkeys([values[name], *each])] for name, each in ranges.items()}
    if math.prod(map(len, whole.values())) > MOST_CHOICES:
        raise BadForm(f"{RANGES} has over {MOST_CHOICES} combinations")
    return values, whole  # type: ignore[return-value]


def choices_of(ranges: Mapping[str, list[int]]) -> list[Choice]:
    """The source's own comes first."""
    return [dict(zip(ranges, each, strict=True)) for each in itertools.product(*ranges.values())]


def with_values(source: str, choice: Choice) -> str:
    """Only those numbers change."""
    lines, assigned = source.encode().splitlines(keepends=True), _assignments(parsed(source))
    for name in sorted(choice, key=lambda name: -assigned[name].col_offset):
        node = assigned[name]
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = b"%b%d%b" % (
            line[: node.col_offset],
            choice[name],
            line[node.end_col_offset :],
        )
    return b"".join(lines).decode()


def fingerprint(source: str) -> str:
    """Comments and spacing do not count."""
    try:
        return digest(ast.dump(parsed(source)))
    except (BadForm, RecursionError):
        return digest(source)


def language_of(source: str) -> str | None:
    """None for plain PyTorch."""
    marks = {"CudaKernel(": CUDA, "triton.jit": TRITON, "CppKernel(": CPP}
    return next((language for mark, language in marks.items() if mark in source), None)


def _quoted(source: str) -> str:
    """So that it can be read in an export, unless it would then mean something else."""
    is_plain = (
        "'''" not in source and source.endswith("\n") and source.replace("\n", "").isprintable()
    )
    return f"r'''{source}'''" if is_plain else repr(source)


def as_program(region_name: str, source: str) -> Program:
    name = f"{region_name}_written_{digest(source)[:6]}"
    provided = "".join(f", {each}={each}" for each in _PROVIDED if each in source)
    launcher = f"""\
# Model-written.
{name}_source = {_quoted(source)}
{name}_module = {WRITTEN}{name}_source{provided})


def {name}(*inputs):
    results = {name}_module.run(*inputs)
    return (results,) if isinstance(results, torch.Tensor) else results
"""
    return Program(name, launcher)


def in_pytorch(function: str) -> str:
    """A region's own ``run`` as a module, to start from where we have no kernel."""
    return f"import torch\n\naten = torch.ops.aten\n\n\n{function}"


def as_source(program: Program) -> str:
    """One of the generator's, as a place to start from."""
    in_triton = [kernel.source for kernel in program.kernels if not kernel.is_cuda]
    head = "import torch\n" + TRITON_IMPORTS * bool(in_triton) + "\naten = torch.ops.aten\n"
    kernels = [*device_functions(in_triton), *(kernel.source for kernel in program.kernels)]
    return "\n\n".join([head, *kernels, program.launcher, f"run = {program.name}\n"])

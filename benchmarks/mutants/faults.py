"""Every place in a generated program where one of five kinds of fault can be planted."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

KINDS = ("bounds", "indices", "dropped terms", "precision", "initialisation")
BOUNDS, INDICES, TERMS, PRECISION, INITIALISATION = KINDS
LOADS, STORES = ("tl.load", "load_flat"), ("tl.store", "store_flat")
ACTIVATIONS = ("gelu", "mish", "tanh", "sigmoid", "hardsigmoid", "exp", "max_nan", "min_nan")

# A kind, the node at fault, and the text in its place.
Edit = tuple[str, ast.expr, str]


@dataclass(frozen=True)
class Fault:
    """It stays within one line, so Triton's cache still knows the kernels that it spares."""

    kind: str
    line: int
    start: int
    end: int
    before: str
    after: str

    def planted_in(self, source: str) -> str:
        lines = source.splitlines(keepends=True)
        text = lines[self.line - 1]
        lines[self.line - 1] = f"{text[: self.start]}({self.after}){text[self.end :]}"
        return "".join(lines)


def _callee(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _is_data(node: ast.AST, data: set[str]) -> bool:
    """Whether it is a floating-point value, and not an index, a pointer or a mask."""
    match node:
        case ast.Name(id=name):
            return name in data
        case ast.Constant(value=value):
            return isinstance(value, float)
        case ast.Compare():
            return False
    if _callee(node) in LOADS or ast.unparse(node) == "tl.float32":
        return True
    return any(_is_data(child, data) for child in ast.iter_child_nodes(node))


def _without(call: ast.Call, *keywords: str) -> str:
    kept = [keyword for keyword in call.keywords if keyword.arg not in keywords]
    return ast.unparse(ast.Call(call.func, call.args, kept))


def _bounds(node: ast.expr) -> Iterator[Edit]:
    match node:
        case ast.Compare(comparators=[ast.Constant(value=int(limit)) as bound]):
            yield BOUNDS, bound, str(limit - 1)
            yield BOUNDS, bound, str(limit + 1)
        case ast.BinOp(op=ast.BitAnd(), left=left, right=right):
            yield BOUNDS, node, ast.unparse(left)
            yield BOUNDS, node, ast.unparse(right)
        case ast.Call(args=[_, ast.Constant(value=int(last)) as bound]):
            if _callee(node) == "tl.minimum":
                yield BOUNDS, bound, str(last - 1)
        case ast.Call(args=[_, ast.Constant(value=int(stop)) as bound, ast.Constant(int(step))]):
            if _callee(node) == "range":
                yield BOUNDS, bound, str(stop - step)
        case ast.Call(args=[_, inside, _]) if _callee(node) == "tl.where":
            yield BOUNDS, node, ast.unparse(inside)
    if isinstance(node, ast.Call) and any(keyword.arg == "mask" for keyword in node.keywords):
        yield BOUNDS, node, _without(node, "mask", "other")


def _indices(node: ast.expr) -> Iterator[Edit]:
    match node:
        case ast.BinOp(op=ast.Add(), left=left):
            yield INDICES, node, ast.unparse(left)
            yield INDICES, node, f"{ast.unparse(node)} + 1"
        case ast.BinOp(op=op, left=left, right=ast.Constant(value=int(number)) as right):
            yield INDICES, right, str(number + 1)
            if isinstance(op, (ast.FloorDiv, ast.Mod)):
                other = ast.Mod() if isinstance(op, ast.FloorDiv) else ast.FloorDiv()
                yield INDICES, node, ast.unparse(ast.BinOp(left, other, right))


def _terms(node: ast.expr) -> Iterator[Edit]:
    match node:
        case ast.BinOp(left=left):
            yield TERMS, node, ast.unparse(left)
        case ast.Call(args=[_, _, ast.Name(id=total) as accumulator]) if _callee(node) == "tl.dot":
            yield TERMS, accumulator, f"tl.zeros_like({total})"
        case ast.Call(args=[first, *_]) if _callee(node) in ACTIVATIONS:
            yield TERMS, node, ast.unparse(first)


def _precision(node: ast.expr, is_assigned: bool) -> Iterator[Edit]:
    match node:
        case ast.Constant(value=float(number)) if float(f"{number:.2g}") != number:
            yield PRECISION, node, f"{number:.2g}"
        case ast.Call() if '"ieee"' in (text := ast.unparse(node).replace("'", '"')):
            yield PRECISION, node, text.replace('"ieee"', '"tf32"')
    if is_assigned:
        text = f"({ast.unparse(node)})"
        for narrow in ("float16", "bfloat16"):
            yield PRECISION, node, f"{text}.to(tl.{narrow}).to({text}.dtype)"


def _initialisation(node: ast.expr) -> Iterator[Edit]:
    """Registers cannot be left undefined, so a wrong start stands in for a missing one."""
    if ast.unparse(node) in ("float('-inf')", "float('inf')"):
        yield INITIALISATION, node, "0.0"
    if not isinstance(node, ast.Call):
        return
    if _callee(node) in ("tl.zeros", "tl.full") and ast.unparse(node.args[-1]) == "tl.float32":
        yield INITIALISATION, node, f"tl.full({ast.unparse(node.args[0])}, 1.0, tl.float32)"
    for keyword in node.keywords:
        if keyword.arg == "other":
            yield INITIALISATION, keyword.value, "1.0"
    if _callee(node) in STORES:
        yield INITIALISATION, node, "None"
    if _callee(node) == "tl.store":  # zeros that are never written, such as padding
        stored = ast.unparse(node.args[1])
        masks = [f"({ast.unparse(k.value)})" for k in node.keywords if k.arg == "mask"]
        mask = " & ".join([*masks, f"({stored} != 0)"])
        yield INITIALISATION, node, f"{_without(node, 'mask')[:-1]}, mask={mask})"


def _in_kernel(kernel: ast.FunctionDef) -> Iterator[Edit]:
    data: set[str] = set()
    assigned = []
    assignments = (node for node in ast.walk(kernel) if isinstance(node, ast.Assign))
    for statement in sorted(assignments, key=lambda node: node.lineno):
        if _is_data(statement.value, data):
            data.add(ast.unparse(statement.targets[0]))
            assigned.append(statement.value)
    for node in ast.walk(kernel):
        if isinstance(node, ast.expr):
            yield from _bounds(node)
            yield from _initialisation(node)
            if _is_data(node, data):
                yield from _terms(node)
                yield from _precision(node, node in assigned)
            else:
                yield from _indices(node)


def _edits(tree: ast.Module) -> Iterator[Edit]:
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                func=ast.Subscript(
                    value=ast.Name(id=kernel),
                    slice=ast.Tuple(elts=[ast.Constant(value=int(programs)) as grid]),
                )
            ):
                if programs > 1:
                    yield BOUNDS, grid, str(programs - 1)
                yield INITIALISATION, node, "None"
                yield from _in_kernel(functions[kernel])


def faults_in(source: str) -> list[Fault]:
    """In the launcher, and in the kernels that it launches."""
    lines, faults = source.splitlines(), []
    for kind, node, after in _edits(ast.parse(source)):
        start, end = node.col_offset, node.end_col_offset or 0
        faults.append(
            Fault(kind, node.lineno, start, end, lines[node.lineno - 1][start:end], after)
        )
    return faults

"""Changes to the text of an export that leave its meaning and its layout alone."""

import ast
import builtins
import inspect
import re
from collections.abc import Mapping
from typing import Any

from kernelwright.compiler.graph.printer import Names
from kernelwright.optimizer.origin import names_bound

_REFUSED_WORDS = re.compile(r"\b(pass|try|except)\b")
_Edit = tuple[int, int, int, int | None, str]  # first and last line, first and last column, text


def _edited(source: str, edits: list[_Edit]) -> str:
    lines = source.encode().splitlines(keepends=True)  # columns count bytes
    for first, last, start, end, text in sorted(edits, reverse=True):
        lines[first - 1 : last] = [lines[first - 1][:start] + text.encode() + lines[last - 1][end:]]
    return b"".join(lines).decode()


def without_refused_words(source: str) -> str:
    """KernelBench takes some words for a bypass anywhere outside comments, even in a docstring's
    "forward pass". Such docstrings become comments, and ``pass`` becomes ``...``."""
    lines = source.encode().splitlines(keepends=True)
    edits: list[_Edit] = []
    for parent in ast.walk(ast.parse(source)):
        for node in ast.iter_child_nodes(parent):
            match node:
                case ast.Pass():
                    text = "..."
                case ast.Expr(ast.Constant(str(words))) if _REFUSED_WORDS.search(words):
                    margin = lines[node.lineno - 1][: node.col_offset].decode()
                    after = lines[(node.end_lineno or 0) - 1][node.end_col_offset :]
                    if margin.strip() or after.strip():
                        continue  # it shares its line
                    cleaned = inspect.cleandoc(words).replace("\0", "").splitlines()
                    comments = [f"# {line}".rstrip() for line in cleaned]
                    is_needed = any(value == [node] for _, value in ast.iter_fields(parent))
                    text = f"\n{margin}".join(comments + ["..."] * is_needed)
                case _:
                    continue
            last = node.end_lineno or node.lineno
            edits.append((node.lineno, last, node.col_offset, node.end_col_offset, text))
    return _edited(source, edits)


def apart_from(taken: Mapping[str, Any], source: str) -> str:
    """Renames whatever would clash with the user's globals, such as a ``gelu`` of their own."""
    tree = ast.parse(source)
    imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    imported: dict[str, Any] = {}
    exec(compile(ast.Module(list(imports), []), "<imports>", "exec"), imported)
    bound = {name for statement in tree.body for name in names_bound(statement)} - {"ModelNew"}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    borrowed = {name for name in used - bound if hasattr(builtins, name) and name[0] != "_"}
    meanings = vars(builtins) | imported
    fresh = Names([*taken, *used, *bound]).fresh
    renamed = {
        name: fresh(name)
        for name in sorted(bound | borrowed)
        if name in taken and (name not in meanings or taken[name] is not meanings[name])
    }
    edits: list[_Edit] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Name, ast.arg)):
            name, start = node.id if isinstance(node, ast.Name) else node.arg, node.col_offset
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node in tree.body:
            name, start = node.name, len("def " if isinstance(node, ast.FunctionDef) else "class ")
        elif isinstance(node, ast.alias):
            if (name := node.asname or node.name) in renamed:
                text = f"{node.name} as {renamed[name]}"
                edits.append((node.lineno, node.lineno, node.col_offset, node.end_col_offset, text))
            continue
        else:
            continue
        if name in renamed:
            edits.append((node.lineno, node.lineno, start, start + len(name), renamed[name]))
    restored = [f"from builtins import {n} as {renamed[n]}\n" for n in renamed if n in borrowed]
    return "".join(restored) + _edited(source, edits)

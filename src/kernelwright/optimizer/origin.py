"""The source that an export needs in order to define the model's class again."""

import ast
import inspect
import linecache
import logging
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.files import import_source
from kernelwright.judge.probes import private_rng
from kernelwright.judge.problem import blamed_on_user
from kernelwright.judge.values import leaves, unchanged

_SEED = 810_449_263  # none that a script would choose, so that a random value never comes again


@dataclass(frozen=True)
class Origin:
    source: str
    class_name: str
    names: dict[str, Any]  # all that the source binds


def origin_of(kind: type) -> Origin:
    """An installed class is imported. Any other is copied, with what it uses from its file."""
    method = next((f for f in _methods(kind) if f.__module__ == kind.__module__), None)
    module = sys.modules.get(kind.__module__)
    namespace = method.__globals__ if method else vars(module) if module else {}
    file = method.__code__.co_filename if method else namespace.get("__file__", "")
    installed = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    is_library = (
        any(map(Path(file).is_relative_to, installed)) or "site-packages" in Path(file).parts
    )
    if is_library and namespace.get(kind.__name__) is kind:
        return Origin(_import(kind.__name__, kind), kind.__name__, {kind.__name__: kind})
    return _Excerpt(kind, "".join(linecache.getlines(file, namespace)), namespace).origin()


def _methods(kind: type) -> Iterator[FunctionType]:
    return (inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value))


def _import(name: str, value: Any) -> str:
    if isinstance(value, ModuleType):
        return f"import {value.__name__}{'' if value.__name__ == name else f' as {name}'}\n"
    alias = "" if value.__name__ == name else f" as {name}"
    return f"from {value.__module__} import {value.__name__}{alias}\n"


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for child in table.get_children():
        yield from _globals_read(child)


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError, RuntimeError):
        return False


def _differs(value: Any, remade: Any) -> bool:
    """In a number, a text or an array that both hold. A cache may have grown."""
    if isinstance(value, (torch.nn.Module, logging.Logger)):  # weights are in the state_dict
        return False
    others = dict(leaves(remade, ""))
    for path, leaf in leaves(value, ""):
        other = others.get(path, leaf)
        if isinstance(leaf, torch.Tensor):
            is_same = torch.is_tensor(other) and unchanged(leaf.detach(), other.detach())
        elif isinstance(leaf, numpy.ndarray):
            is_same = numpy.array_equal(leaf, other)
        else:
            is_same = not _is_literal(leaf) or repr(leaf) == repr(other)
        if not is_same:
            return True
    return False


class _Excerpt:
    """Follows values rather than statements, so that a script's own work is left behind."""

    def __init__(self, kind: type, text: str, namespace: dict[str, Any]) -> None:
        self.kind, self.namespace = kind, namespace
        self.lines, self.tree = text.splitlines(keepends=True), ast.parse(text)
        self.names: dict[str, Any] = {}
        self.statements: dict[str, int] = {}  # with their lines; 0 puts one at the top
        self.computed: list[str] = []  # the names whose statements are run again

    def origin(self) -> Origin:
        for statement in self.tree.body:
            if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
                self.statements[f"{ast.unparse(statement)}\n"] = -1
        self.names[self.kind.__name__] = self.kind
        self._copy(self._definition(self.kind))
        ordered = sorted(self.statements, key=self.statements.__getitem__)
        source = "".join(text if self.statements[text] <= 0 else f"\n\n{text}" for text in ordered)
        if self.computed:
            self._require_same_values(source)
        return Origin(source, self.kind.__name__, self.names)

    def _require_same_values(self, source: str) -> None:
        """Verification runs no constructor, so it would miss a global that only one reads."""
        with (
            private_rng(torch.device("cpu"), _SEED),
            blamed_on_user("the model's source, on its own,"),
        ):
            remade = vars(import_source(source, anew=True))
        for name in self.computed:
            if _differs(self.names[name], remade[name]):
                why = f"its statement alone gives the global {name} another value"
                raise BadInput(f"cannot export {self.kind.__name__}: {why}; pass it as an argument")

    def _refuse(self, why: str) -> BadInput:
        advice = "define the model at the top level of a file"
        return BadInput(f"cannot export {self.kind.__name__}: {why}; {advice}")

    def _definition(self, value: Any) -> ast.stmt:
        functions = _methods(value) if isinstance(value, type) else [inspect.unwrap(value)]
        lines = [f.__code__.co_firstlineno for f in functions if inspect.isfunction(f)]
        named = [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and node.name == value.__name__
        ]
        around = [
            n for n in named if any(_first_line(n) <= at <= (n.end_lineno or 0) for at in lines)
        ]
        if len(found := around or named) != 1:
            raise self._refuse(f"the source of {value.__name__} cannot be found")
        return found[0]

    def _copy(self, statement: ast.stmt) -> None:
        text = textwrap.dedent(
            "".join(self.lines[_first_line(statement) - 1 : statement.end_lineno])
        )
        self.statements[text] = statement.lineno
        for name in _globals_read(symtable.symtable(text, "<model>", "exec")):
            if name in self.namespace and name not in self.names and not name.startswith("__"):
                self._bind(name, self.namespace[name])

    def _bind(self, name: str, value: Any) -> None:
        self.names[name] = value
        home = getattr(value, "__module__", None)
        own_name = getattr(value, "__name__", None)
        if home == self.namespace["__name__"] and own_name == name:
            self._copy(self._definition(value))
        elif _is_literal(value):
            self.statements[f"{name} = {value!r}\n"] = 1
        elif isinstance(value, ModuleType) or (
            home != self.namespace["__name__"]
            and getattr(sys.modules.get(home or ""), own_name or "", None) is value
        ):
            self.statements[_import(name, value)] = 0
        else:
            self.computed.append(name)
            self._copy(self._binding(name))

    def _binding(self, name: str) -> ast.stmt:
        kinds = (ast.Assign, ast.AnnAssign, ast.ImportFrom)
        found = [
            statement
            for statement in self.tree.body
            if isinstance(statement, kinds) and name in names_bound(statement)
        ]
        if len(found) != 1:
            raise self._refuse(f"it uses the global {name}, which no single statement defines")
        return found[0]


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def names_bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    nodes = ast.walk(statement)
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]

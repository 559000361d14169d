"""The value of ``--shape``: other sizes for a problem."""

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from kernelwright.base.errors import BadInput

LONGEST_TEXT = 1000
_SIZES = re.compile(r"[1-9]\d*(x[1-9]\d*)*", re.ASCII)


@dataclass(frozen=True)
class Shape:
    variables: dict[str, Any] = field(default_factory=dict)  # for the problem file's globals
    tensors: tuple[tuple[int, ...], ...] = ()  # for its first tensor inputs

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """From ``batch_size=4,dim=100`` or ``4x100,100x8``. No text means the problem's own."""
        if len(text) > LONGEST_TEXT:
            raise BadInput(f"a shape may have {LONGEST_TEXT} characters at most")
        parts = [part.strip() for part in text.split(",")]
        if all(map(_SIZES.fullmatch, parts)):
            return cls(tensors=tuple(tuple(map(int, part.split("x"))) for part in parts))
        try:
            match ast.parse(f"f({text})", mode="eval").body:
                case ast.Call(func=ast.Name(), args=[], keywords=given) if all(
                    k.arg for k in given
                ):
                    return cls({str(k.arg): ast.literal_eval(k.value) for k in given})
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            pass
        raise BadInput(f"shape {text!r} is neither like batch_size=4,dim=100 nor like 4x100,100x8")

    def applied_to(self, source: str) -> ast.Module:
        """Each assignment to a variable is overruled at once, so sizes derived from it follow."""
        tree, known = ast.parse(source), set()
        statements, tree.body = tree.body, []
        for statement in statements:
            tree.body.append(statement)
            if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
                continue
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    known.add(node.id)
                    if node.id in self.variables:
                        tree.body += ast.parse(f"{node.id} = {self.variables[node.id]!r}").body
        if unknown := sorted(self.variables.keys() - known):
            names = ", ".join(sorted(known)) or "none; give sizes such as 4x100 instead"
            raise BadInput(f"the problem has no variable {unknown[0]}. It has: {names}")
        return tree

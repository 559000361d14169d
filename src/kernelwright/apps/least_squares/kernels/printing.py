"""Writes passes as the methods of a struct, whose fields are their arrays and numbers."""

import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelwright.apps.least_squares.symbolic.expressions import CONDITIONS, Expr, ordered
from kernelwright.apps.least_squares.symbolic.passes import FIRST, OWN, Pass, Row

MOST_READ_AHEAD = 8  # values, which each hold registers for a whole round
FORMS = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "negative": "-{}",
    "reciprocal": "1 / {}",
    "power": "pow({}, {})",
    "arctan2": "atan2({}, {})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "logical_and": "{} && {}",
    "logical_or": "{} || {}",
    "logical_not": "!{}",
    "where": "{} ? {} : {}",
}


class Fields(NamedTuple):
    """The kernels' first parameters, in this order."""

    arrays: list[str]
    indices: list[str]
    counts: list[str]

    @classmethod
    def of(cls, passes: Sequence[Pass]) -> "Fields":
        rows = [row for each in passes for row in (*each.reads(), *each.stores, *each.adds)]
        indices = {row.place for row in rows} - {OWN, FIRST}
        counts = {each.count for each in passes}
        return cls(sorted({row.array for row in rows}), sorted(indices), sorted(counts))

    def declarations(self) -> list[str]:
        kinds = "Real*", "const int*", "long long"
        return [f"{kind} {name}" for kind, names in zip(kinds, self, strict=True) for name in names]


def bits(number: float) -> int:
    """Kernels take integers."""
    return struct.unpack("Q", struct.pack("d", number))[0]


def _place(row: Row) -> str:
    return row.place if row.place in (OWN, FIRST) else f"at_{row.place}"


def _name(row: Row) -> str:
    return f"{row.array}_at_{row.place}"


def _leaf(node: Expr) -> str:
    if node.operation == "constant":
        value = node.detail
        return f"Real({value!r})" if math.isfinite(value) else f"Real(as_double({bits(value)}ull))"
    if isinstance(node.detail, str):
        return node.detail
    return f"{_name(node.detail[0])}[{node.detail[1]}]"


def _arithmetic(each: Pass, names: dict[Expr, str]) -> Iterator[str]:
    for number, node in enumerate(ordered(each.results())):
        if not node.operands:
            names[node] = _leaf(node)
            continue
        form = FORMS.get(node.operation, node.operation.replace("arc", "a") + "({})")
        names[node], kind = f"t{number}", "bool" if node.operation in CONDITIONS else "Real"
        yield f"{kind} {names[node]} = {form.format(*(names[x] for x in node.operands))};"


def _reads(read: Sequence[Row], added: Iterable[Row]) -> tuple[list[str], list[str]]:
    """Lines for before a loop, and for the start of each round.

    A row's load waits for its index's. So indices are loaded two rounds ahead, and narrow rows one.
    """
    indices = dict.fromkeys(r.place for r in (*read, *added) if r.place not in (OWN, FIRST))
    early = [row for row in read if row.place != FIRST and not row.has_runs]
    if sum(row.width for row in early) > MOST_READ_AHEAD:
        early = []
    before, body = list[str](), ["int item = items.item();"]
    for index in indices:
        before += [f"int next_{index} = {index}[items.item()];"]
        before += [f"int later_{index} = {index}[items.item(1)];"]
        body += [f"int at_{index} = next_{index};"]
        body += [f"next_{index} = later_{index}, later_{index} = {index}[items.item(2)];"]
    for row in read:
        name, load = _name(row), f"Row<{row.width}>::read({row.array}"
        if row in early:
            first, later = ("items.item()", "items.item(1)")
            if row.place != OWN:
                first = later = f"next_{row.place}"
            before.append(f"auto next_{name} = {load}, {first});")
            body += [f"auto {name} = next_{name};", f"next_{name} = {load}, {later});"]
        else:
            body.append(f"auto {name} = {load}, {_place(row)});")
    return before, body


def _loop(each: Pass) -> Iterator[str]:
    names: dict[Expr, str] = {}
    arithmetic, read = [*_arithmetic(each, names)], each.reads()
    runs = [row for row in each.adds if row.has_runs]

    def listed(row: Row, values: Sequence[Expr]) -> str:
        return f"Row<{row.width}>{{{{{', '.join(names[value] for value in values)}}}}}"

    before, body = _reads(read, each.adds)
    body += arithmetic
    for row, values in each.adds.items():
        target, added = f"{row.array}, {_place(row)}, items.is_live()", listed(row, values)
        call = f"to_{_name(row)}.add({target}, {added});"
        body.append(call if row.has_runs else f"{added}.scatter({target});")
    body.append("if (!items.is_live()) continue;")
    body += [f"{listed(r, values)}.store({r.array}, item);" for r, values in each.stores.items()]
    body += [f"{name} += {names[value]};" for name, value in each.sums.items()]

    title = re.sub(r"[^A-Za-z0-9_]+", " ", each.title)
    yield f"if (Items items{{{each.count}, warps}}) {{  // {title}"
    yield from (f"    {line}" for line in before)
    yield from (f"    Runs<{row.width}> to_{_name(row)};" for row in runs)
    yield "#pragma unroll 1"
    yield "    for (; items; ++items) {"
    yield from (f"        {line}" for line in body)
    yield "    }"
    yield from (f"    to_{_name(row)}.flush({row.array});" for row in runs)
    yield "}"


def work_text(stages: Mapping[str, Sequence[Pass]], fields: Fields, members: Sequence[str]) -> str:
    lines = [f"{each};" for each in (*fields.declarations(), "int warps", *members)]
    for stage, passes in stages.items():
        loops = (f"    {line}" for each in passes for line in _loop(each))
        lines += [f"DEVICE void {stage}() {{", *loops, "}"]
    return "struct Work {\n" + "".join(f"    {line}\n" for line in lines) + "};\n"

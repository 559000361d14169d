"""Definitions and workloads, as SOL-ExecBench and flashinfer-bench write them."""

import ast
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.records import Record, read_lines, read_record
from kernelwright.judge.formats.axes import evaluate

FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
DTYPES = (*FLOATS, "int64", "int32", "int16", "int8", "bool")


class Dialect(StrEnum):
    SOL = "sol-execbench"
    FLASHINFER = "flashinfer-bench"


@dataclass(frozen=True)
class Operand:
    axes: list[str] | None  # None is a Python scalar
    dtype: str
    description: str

    def shape(self, sizes: dict[str, int]) -> list[int] | None:
        if self.axes is None:
            return None
        return [sizes[axis] if axis in sizes else int(axis) for axis in self.axes]


@dataclass(frozen=True)
class Definition:
    name: str
    axes: dict[str, Record]
    inputs: dict[str, Operand]  # in the order of the arguments
    outputs: dict[str, Operand]
    reference: str  # defines run
    custom_inputs: str  # the name of a function of the reference's, or empty

    @classmethod
    def read(cls, path: Path) -> "Definition":
        record = read_record(path)
        axes = record.records("axes")
        for axis in axes.values():
            if axis.get("type", str) not in ("const", "var", "expr"):
                raise axis.refuse("type", "must be const, var or expr")
        inputs, outputs = (
            {name: _operand(each, axes) for name, each in record.records(side).items()}
            for side in ("inputs", "outputs")
        )
        if not outputs:
            raise record.refuse("outputs", "is empty")
        if record.get("op_type", str, "") == "sampling":
            why = "its outputs are random draws, and the judge compares values"
            raise record.refuse("op_type", f"is sampling: {why}")
        reference = record.get("reference", str)
        custom_inputs = record.get("custom_inputs_entrypoint", str, "")
        try:
            statements = ast.parse(reference).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise record.refuse("reference", f"is not Python: {describe(error)}") from error
        functions = {node.name for node in statements if isinstance(node, ast.FunctionDef)}
        for needed in filter(None, ("run", custom_inputs)):
            if needed not in functions:
                raise record.refuse("reference", f"has no function {needed}")
        return cls(record.get("name", str), axes, inputs, outputs, reference, custom_inputs)


def _operand(record: Record, axes: dict[str, Record]) -> Operand:
    if "shape" not in record.fields:
        raise record.refuse("shape", "is missing")
    names = None if record.fields["shape"] is None else record.texts("shape")
    for name in names or ():
        if name not in axes and not (name.isdecimal() and len(name) < 19):
            raise record.refuse("shape", f"uses {name}, which is not an axis")
    if (dtype := record.get("dtype", str)) not in DTYPES:
        raise record.refuse("dtype", f"is {dtype}; the judge can compare {', '.join(DTYPES)}")
    return Operand(names, dtype, record.get("description", str, ""))


@dataclass(frozen=True)
class Workload:
    uuid: str
    sizes: dict[str, int]  # of every axis
    inputs: dict[str, Record]  # an input that is not here is random
    fields: dict[str, Any]  # as they were read, for the trace
    path: Path
    dialect: Dialect


def read_workloads(path: Path, definition: Definition) -> list[Workload]:
    """flashinfer-bench wraps each as a trace, so a file of traces will do as well."""
    workloads: dict[str, Workload] = {}
    for line in read_lines(path):
        is_wrapped = "workload" in line.fields
        if is_wrapped and (name := line.get("definition", str)) != definition.name:
            raise line.refuse("definition", f"is {name}, not {definition.name}")
        record = line.record("workload") if is_wrapped else line
        is_flashinfer = is_wrapped and "tolerance" not in record.fields
        workload = Workload(
            record.get("uuid", str),
            _sizes(record, definition),
            _inputs(record, definition),
            record.fields,
            path,
            Dialect.FLASHINFER if is_flashinfer else Dialect.SOL,
        )
        if workloads.setdefault(workload.uuid, workload).fields != workload.fields:
            raise record.refuse("uuid", "is that of an earlier, different workload")
    if not workloads:
        raise BadInput(f"{path} holds no workloads")
    return list(workloads.values())


def _sizes(workload: Record, definition: Definition) -> dict[str, int]:
    given, sizes = workload.record("axes"), {}
    for name, axis in definition.axes.items():
        if axis.fields["type"] == "var":
            sizes[name] = given.size(name)
        elif axis.fields["type"] == "const":  # SOL-ExecBench lets a workload override one
            sizes[name] = given.size(name) if name in given.fields else axis.size("value")
    for name, axis in definition.axes.items():
        if axis.fields["type"] == "expr":
            expression = axis.get("expression", str)
            try:
                sizes[name] = evaluate(expression, sizes)
            except ValueError as error:
                raise axis.refuse("expression", f"{error} (for {workload.source})") from None
    return sizes


def _inputs(workload: Record, definition: Definition) -> dict[str, Record]:
    inputs = workload.records("inputs")
    for name, given in inputs.items():
        if name not in definition.inputs:
            raise workload.refuse(f"inputs.{name}", f"is not an input of {definition.name}")
        kind = given.get("type", str)
        if kind not in ("random", "scalar", "safetensors", "custom"):
            raise given.refuse("type", "must be random, scalar, safetensors or custom")
        if kind == "scalar" and not isinstance(given.fields.get("value"), (int, float)):
            raise given.refuse("value", "must be a number, true or false")
        if kind == "custom" and not definition.custom_inputs:
            raise given.refuse("type", "is custom, but there is no custom_inputs_entrypoint")
    return inputs

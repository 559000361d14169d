"""Reads JSON from outside. Every refusal names the file and the field."""

import json
import math
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from kernelwright.base.errors import BadInput
from kernelwright.base.reading import LARGEST_TEXT, check_format, read_bytes, read_text

DEEPEST_JSON = 32  # levels of nesting
Value = TypeVar("Value")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "true or false"}
_KINDS |= {float: "a number"}


@dataclass(frozen=True)
class Record:
    """A JSON object, and where it came from."""

    fields: dict[str, Any]
    source: str
    prefix: str = ""

    def refuse(self, name: str, why: str) -> BadInput:
        return BadInput(f"{self.source}: {self.prefix}{name} {why}")

    def get(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default the field is required. Null is the same as absent."""
        value = self.fields.get(name)
        if value is None:
            if default is None:
                raise self.refuse(name, "is missing")
            return default
        self._check_kind(name, value, kind)
        if isinstance(value, str) and value.encode(errors="replace").decode() != value:
            raise self.refuse(name, "holds half of a surrogate pair")
        if value == "" and default is None:
            raise self.refuse(name, "is empty")
        return value

    def _check_kind(self, name: str, value: Any, kind: type) -> None:
        if type(value) is not kind:
            raise self.refuse(name, f"must be {_KINDS[kind]}, not {json.dumps(value)[:40]}")

    def check_format(self, present: int, default: int | None = None) -> None:
        found = self.get("format", int, default)
        try:
            check_format(found, present)
        except BadInput as error:
            raise BadInput(f"{self.source}: {error}") from None

    def size(self, name: str) -> int:
        if not 0 <= (value := self.get(name, int)) < 2**63:
            raise self.refuse(name, "must be from 0 to 2**63 - 1")
        return value

    def texts(self, name: str, default: list[str] | None = None) -> list[str]:
        values = self.get(name, list, default)
        if not all(isinstance(value, str) for value in values):
            raise self.refuse(name, "must be a list of texts")
        return values

    def record(self, name: str, default: dict[str, Any] | None = None) -> "Record":
        return Record(self.get(name, dict, default), self.source, f"{self.prefix}{name}.")

    def records(self, name: str) -> dict[str, "Record"]:
        """The members of an object or a list, in the file's order."""
        value = self.fields.get(name)
        if isinstance(value, list):
            numbered = {str(index): member for index, member in enumerate(value)}
            holder = Record(numbered, self.source, f"{self.prefix}{name}.")
        else:
            holder = self.record(name)
        return {key: holder.record(key) for key in holder.fields}

    def built(self, kind: type[Value]) -> Value:
        """The inverse of ``asdict``, with each annotation checked. Other keys are ignored."""
        values = {}
        for field in fields(kind):  # type: ignore[arg-type]
            if field.name in self.fields:
                values[field.name] = self._typed(field.name, self.fields[field.name], field.type)
            elif field.default is MISSING and field.default_factory is MISSING:
                raise self.refuse(field.name, "is missing")
        try:
            return kind(**values)
        except BadInput as error:
            raise BadInput(f"{self.source}: {error}") from None

    def _typed(self, name: str, value: Any, kind: Any) -> Any:
        origin, inner = get_origin(kind), get_args(kind)
        if kind is Any or (value is None and NoneType in inner):
            return value
        if origin in (Union, UnionType) and NoneType in inner:
            return self._typed(name, value, inner[0])
        if origin in (Literal, Union):  # the latter is of several of the former
            allowed = [word for each in inner for word in get_args(each) or [each]]
            if value not in allowed:
                raise self.refuse(name, f"must be one of {', '.join(allowed)}")
            return value
        if is_dataclass(kind) or origin is dict:
            self._check_kind(name, value, dict)
            if origin is not dict:
                return Record(value, self.source, f"{self.prefix}{name}.").built(kind)  # type: ignore[arg-type]
            return {k: self._typed(f"{name}.{k}", each, inner[1]) for k, each in value.items()}
        if origin in (list, tuple):
            self._check_kind(name, value, list)
            return origin(self._typed(f"{name}.{at}", v, inner[0]) for at, v in enumerate(value))
        if type(value) is int and abs(value) >= 2**63:
            raise self.refuse(name, "is too large")
        if kind is float and type(value) is int:
            return float(value)
        self._check_kind(name, value, kind)
        if kind is float and not math.isfinite(value):
            raise self.refuse(name, "must be finite")
        return value


def _parse(text: str | bytes, source: str) -> Record:
    too_deep = BadInput(f"{source} is nested more than {DEEPEST_JSON} levels deep")
    try:
        found = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{source} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise BadInput(f"{source} must hold a JSON object")
    level: list[Any] = [found]
    for _ in range(DEEPEST_JSON):
        members = (m for each in level for m in (each.values() if type(each) is dict else each))
        level = [member for member in members if isinstance(member, (dict, list))]
    if level:
        raise too_deep
    return Record(found, source)


def read_record(path: Path, largest: int = LARGEST_TEXT) -> Record:
    return _parse(read_bytes(path, largest), str(path))


def read_lines(path: Path, largest: int = LARGEST_TEXT) -> Iterator[Record]:
    """One object a line. Only a line feed ends one, since JSON's texts may hold other breaks."""
    for number, line in enumerate(read_text(path, largest).split("\n"), 1):
        if line.strip():
            yield _parse(line, f"{path}, line {number}")

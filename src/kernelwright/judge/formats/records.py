"""Reads JSON that people wrote. Every refusal names the file and the field."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernelwright.base.errors import BadInput

LARGEST_JSON = 2**26  # bytes
DEEPEST_JSON = 32  # levels of nesting
Value = TypeVar("Value")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "true or false"}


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
        if type(value) is not kind:
            raise self.refuse(name, f"must be {_KINDS[kind]}, not {json.dumps(value)[:40]}")
        if value == "" and default is None:
            raise self.refuse(name, "is empty")
        return value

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


def read_text(path: Path, largest: int | None = None) -> str:
    largest = largest or LARGEST_JSON
    try:
        with path.open("rb") as file:
            content = file.read(largest + 1)
        if len(content) > largest:
            size = f"{largest >> 20} MiB" if largest >> 20 else f"{largest >> 10} KiB"
            raise BadInput(f"{path} is larger than {size}")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise BadInput(f"{path} is not text in UTF-8") from error


def _parse(text: str, source: str) -> Record:
    too_deep = BadInput(f"{source} is nested more than {DEEPEST_JSON} levels deep")
    try:
        fields = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{source} is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise BadInput(f"{source} must hold a JSON object")
    level: list[Any] = [fields]
    for _ in range(DEEPEST_JSON):
        members = (m for each in level for m in (each.values() if type(each) is dict else each))
        level = [member for member in members if isinstance(member, (dict, list))]
    if level:
        raise too_deep
    return Record(fields, source)


def read_record(path: Path, largest: int | None = None) -> Record:
    return _parse(read_text(path, largest), str(path))


def read_lines(path: Path, largest: int | None = None) -> Iterator[Record]:
    """One object a line. Only a line feed ends one, since JSON's texts may hold other breaks."""
    for number, line in enumerate(read_text(path, largest).split("\n"), 1):
        if line.strip():
            yield _parse(line, f"{path}, line {number}")

"""Reads the elements of a PLY file as NumPy records."""

import itertools
import os
import warnings
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from kernelwright.base.errors import BadInput

Records = np.ndarray[Any, np.dtype[np.void]]
MOST_HEADER_BYTES = 2**20
ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
TYPES = {"char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16"}
TYPES |= {"int": "int32", "uint": "uint32", "float": "float32", "double": "float64"}
TYPES |= {sized: sized for sized in TYPES.values()}


@dataclass
class Element:
    name: str
    count: int
    types: dict[str, str] = field(default_factory=dict)


def _header(file: BinaryIO) -> tuple[str, list[Element]]:
    form, elements = "", list[Element]()
    while file.tell() < MOST_HEADER_BYTES and (line := file.readline(MOST_HEADER_BYTES)):
        match words := line.decode("utf-8-sig", "replace").split():
            case ["ply"] | [] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, _] if name in ORDERS:
                form = name
            case ["element", name, count] if count.isdecimal() and len(count) < 19:
                elements.append(Element(name, int(count)))
            case ["property", "list", *_] if elements and not elements[-1].count:
                pass  # mesh tools write an element of faces even if there are none
            case ["property", "list", *_]:
                raise BadInput("it has lists, as a mesh does, and so is no scene of splats")
            case ["property", kind, name] if elements and kind in TYPES:
                if name in elements[-1].types:
                    raise BadInput(f"its header lists the property {name!r} twice")
                elements[-1].types[name] = TYPES[kind]
            case ["end_header"] if form:
                return form, elements
            case _ if line.endswith(b"\n"):
                raise BadInput(
                    f"its header has the line {' '.join(words)[:60]!r}, which is not PLY"
                )
    if file.tell() >= MOST_HEADER_BYTES:
        raise BadInput(f"its header is longer than {MOST_HEADER_BYTES:,} bytes")
    raise BadInput("it is truncated: it ends within its header, whose lines need line feeds")


def _text_rows(file: BinaryIO, element: Element, row: np.dtype[np.void]) -> Records:
    lines = [*itertools.islice(filter(bytes.strip, file), element.count)]
    try:
        with warnings.catch_warnings(action="ignore"):  # of no rows at all
            return np.loadtxt(lines, row, ndmin=1)
    except ValueError as error:
        cause = str(error).partition(";")[0]
        raise BadInput(f"its element {element.name!r} is truncated or damaged: {cause}") from error


def read(file: BinaryIO) -> dict[str, Records]:
    form, elements = _header(file)
    size, found = os.fstat(file.fileno()).st_size, {}
    for element in (each for each in elements if each.types):
        row = np.dtype([*element.types.items()]).newbyteorder(ORDERS[form])  # type: ignore[arg-type]
        if form == "ascii":
            rows = _text_rows(file, element, row)
        else:  # a false count must not allocate more than the file holds
            rows = np.fromfile(file, row, min(element.count, (size - file.tell()) // row.itemsize))
        if len(rows) < element.count:
            raise BadInput(
                f"it is truncated: its header promises {element.count:,} rows of "
                f"{element.name!r}, and there are {len(rows):,}"
            )
        found[element.name] = rows
    # A count that is too low, or converted line endings in a binary file, would go unnoticed.
    if size - file.tell() and (rest := file.read(2**10)).strip():
        raise BadInput(
            f"it is damaged: {size - file.tell() + len(rest):,} bytes follow its last row"
        )
    return found

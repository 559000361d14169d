"""A probe's readings as CSV files, and as text for a terminal."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields

from kernelwright.measure.floor import BANDWIDTH
from kernelwright.measure.hardware.ceilings import LAUNCH, MATRIX_RATE
from kernelwright.measure.hardware.formats import FORMATS
from kernelwright.measure.hardware.mma import Fragment
from kernelwright.measure.hardware.probe import LAYOUT, RATIO, VERDICT
from kernelwright.measure.hardware.readings import Reading

FORMAT = 1
READINGS_FILE, LAYOUTS_FILE = "probe.csv", "layouts.csv"
_HEADINGS = {
    VERDICT: "verdict",
    "input bits": "input",
    "accumulator bits": "sum",
    "alignment bits": "aligned",
    "accumulator rounding": "rounds",
}


def _csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def readings_csv(readings: Iterable[Reading], about: Mapping[str, str]) -> str:
    """Each row has its provenance, so that the files of several cards can be joined."""
    rows: list[Sequence[object]] = [["format", *(each.name for each in fields(Reading)), *about]]
    for reading in readings:
        cells = asdict(reading) | {"samples_ms": " ".join(map(repr, reading.samples_ms))}
        rows.append([FORMAT, *cells.values(), *about.values()])
    return _csv(rows)


def layouts_csv(fragments: Mapping[str, Sequence[Fragment]]) -> str:
    rows = ([FORMAT, dtype, *each] for dtype, held in fragments.items() for each in held)
    return _csv([["format", "dtype", *Fragment._fields], *rows])


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _name(reading: Reading) -> str:
    return ", ".join(filter(None, (reading.quantity, reading.dtype, reading.route)))


def _products(found: Sequence[Reading]) -> list[str]:
    values = {(each.dtype, each.route, each.quantity): each.value for each in found}
    rates = (each for each in found if each.quantity == MATRIX_RATE)
    rows = [["dtype", "route", "Top/s", *_HEADINGS.values()]]
    for each in sorted(rates, key=lambda each: [*FORMATS].index(each.dtype)):
        cells = (str(values.get((each.dtype, each.route, name), "")) for name in _HEADINGS)
        rows.append([each.dtype, each.route, f"{float(each.value or 0) / 1e12:.4g}", *cells])
    return [*_aligned(rows), "input, sum and aligned count fraction bits."]


def summary(readings: Sequence[Reading]) -> str:
    found = [each for each in readings if each.value is not None]
    costs, details = [], []
    for each in found:
        if each.quantity == BANDWIDTH:
            costs.append([_name(each), f"{float(each.value or 0) / 1e9:.0f} GB/s"])
        elif each.quantity == LAUNCH:
            costs.append([_name(each), f"{1e6 / float(each.value or 0):.2f} us"])
        elif each.quantity == RATIO:
            details.append([_name(each), f"{each.value:.1f}x"])
        elif each.quantity in (LAYOUT, "input rounding", "promoted after", "promoted bits"):
            details.append([_name(each), str(each.value)])
    doubts = [
        f"{_name(each)}: {each.value or 'no figure'} ({each.note})"
        for each in readings
        if each.value is None or (each.quantity, each.value) == (VERDICT, "inconclusive")
    ]
    parts = _aligned(costs), _products(found), _aligned(sorted(details)), doubts
    return "\n\n".join("\n".join(part) for part in parts if part)

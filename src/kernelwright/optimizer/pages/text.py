"""Numbers and names as a page shows them. A number that is unknown is a dash."""

import math
import re
from collections.abc import Mapping

UNKNOWN = "\N{EN DASH}"
# Controls, marks that reorder the text around them, and surrogates, which UTF-8 cannot hold.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_PREFIXES = ("", "k", "M", "G", "T", "P")


def visible(text: str) -> str:
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    if abs(ms) >= 999.5:
        return f"{_digits(ms / 1e3)}\xa0s"
    return f"{_digits(ms * 1e3)}\xa0µs" if 0 < abs(ms) < 0.9995 else f"{_digits(ms)}\xa0ms"


def amount(value: float | None, unit: str) -> str:
    """With a decimal prefix, as bandwidths and rates have."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    power = min(int(math.log10(max(value / 0.9995, 1)) // 3), len(_PREFIXES) - 1)
    return f"{_digits(value / 1000**power)}\xa0{_PREFIXES[power]}{unit}"


def factor(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}\N{MULTIPLICATION SIGN}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.{1 if 0 < share < 0.0995 else 0}%}"


def error(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def activations(inputs: Mapping[str, str]) -> str:
    """Among a region's inputs, as the report describes them. Behind a prologue none is ``x``."""

    def rank(name: str) -> tuple[bool, bool, int]:
        sizes = re.findall(r"\d+", inputs[name].partition("[")[2])
        return name == "x", name != "weight", math.prod(map(int, sizes))

    return inputs[max(inputs, key=rank)]


def width(value: float | None, most: float | None) -> str:
    """Of a bar, in CSS."""
    return f"{min(max((value or 0) / most, 0), 1) if most else 0:.2%}"


def span(start: float, end: float, least: float, most: float) -> str:
    """The CSS of a bar between two ratios, on a logarithmic axis."""
    whole, left = math.log(most / least), min(start, end)
    length = abs(math.log(end / start))
    return f"left:{width(math.log(left / least), whole)};width:{width(length, whole)}"

"""The formats of a weight, by name."""

from typing import NamedTuple

from kernelwright.base.errors import BadInput

INT8, INT4, NVFP4, SPARSE = "int8", "int4", "nvfp4", "sparse"  # ways to store a weight
GROUP = 128  # columns that share a scale in INT4, and that are rotated together
BLOCK = 16  # columns that share a scale in NVFP4
# One program holds a whole row of activations, and 127 * 127 times this fits 32 bits.
MOST_COLUMNS = 65536
LEAST_ZEROS = 0.4  # of a weight; with fewer, the positions cost about what the zeros save


class Format(NamedTuple):
    storage: str
    activation_bits: int | None  # None leaves them as they are


FORMATS = {
    "int8": Format(INT8, 8),
    "nvfp4": Format(NVFP4, None),
    "nvfp4-a4": Format(NVFP4, 4),
    "w4a8": Format(INT4, 8),
    "w4a4": Format(INT4, 4),
    "sparse": Format(SPARSE, None),
}
LOSSY = tuple(name for name, format in FORMATS.items() if format.storage != SPARSE)


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise BadInput(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name]

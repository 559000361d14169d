"""Decodes the three kinds of scene file into activated splats."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernelwright.apps.splatting import ply
from kernelwright.apps.splatting.arguments import MOST_DEGREE
from kernelwright.base.errors import BadInput

FIRST_HARMONIC = 0.5 / math.sqrt(math.pi)
CHUNK = 256  # splats that share their bounds in a compressed file
SPLAT = np.dtype([("mean", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("quat", "u1", 4)])


class Decoded(NamedTuple):
    means: Tensor
    quats: Tensor
    scales: Tensor
    opacities: Tensor
    colors: Tensor


def _columns(rows: ply.Records, names: Sequence[str], kind: type = np.float32) -> Tensor:
    if missing := [name for name in names if name not in (rows.dtype.names or ())]:
        raise BadInput(f"it is no scene of splats: it lacks the property {missing[0]!r}")
    table: np.ndarray = np.empty((len(rows), len(names)), kind)
    for first in range(0, len(rows), 2**12):  # so that the rows stay in the cache
        for column, name in enumerate(names):
            table[first : first + 2**12, column] = rows[name][first : first + 2**12]
    return torch.from_numpy(table)


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}_{at}" for at in range(count)]


def _higher_harmonics(rows: ply.Records) -> Tensor:
    """Files hold them channel by channel."""
    count = sum(name.startswith("f_rest_") for name in rows.dtype.names or ())
    if count not in (known := [3 * (degree + 1) ** 2 - 3 for degree in range(MOST_DEGREE + 1)]):
        raise BadInput(f"it has {count} properties f_rest, where harmonics need one of {known}")
    return _columns(rows, _numbered("f_rest", count)).view(len(rows), 3, count // 3).mT


def _plain(rows: ply.Records) -> Decoded:
    means, first = _columns(rows, "xyz"), _columns(rows, _numbered("f_dc", 3))
    quats, scales = _columns(rows, _numbered("rot", 4)), _columns(rows, _numbered("scale", 3)).exp()
    colors = torch.cat([first[:, None], _higher_harmonics(rows)], 1)
    return Decoded(means, quats, scales, _columns(rows, ["opacity"])[:, 0].sigmoid(), colors)


def _fractions(words: Tensor, widths: Sequence[int]) -> Tensor:
    """Fields of these widths, from the highest, each as a share of its greatest value."""
    fields = [
        (words >> sum(widths[at + 1 :]) & 2**width - 1) / (2**width - 1)
        for at, width in enumerate(widths)
    ]
    return torch.stack(fields, 1)


def _compressed(rows: ply.Records, chunks: ply.Records, higher: ply.Records | None) -> Decoded:
    if len(chunks) * CHUNK < len(rows) or (higher is not None and len(higher) != len(rows)):
        raise BadInput(f"it is damaged: its chunks or harmonics do not cover {len(rows):,} splats")
    names = [f"packed_{name}" for name in ("position", "rotation", "scale", "color")]
    position, rotation, scale, color = _columns(rows, names, np.int64).T

    def between(fractions: Tensor, stem: str, axes: str) -> Tensor:
        bounds = (_columns(chunks, [f"{end}_{stem}{x}" for x in axes]) for end in ("min", "max"))
        low, high = (each[torch.arange(len(rows)) // CHUNK] for each in bounds)
        return low + fractions * (high - low)

    means = between(_fractions(position, (11, 10, 11)), "", "xyz")
    scales = between(_fractions(scale, (11, 10, 11)), "scale_", "xyz").exp()
    # The top two bits name the largest component, which is left out.
    kept = (_fractions(rotation, (10, 10, 10)) - 0.5) * math.sqrt(2)
    is_largest = torch.arange(4) == (rotation >> 30 & 3)[:, None]
    largest = (1 - kept.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    quats = largest.repeat(1, 4).masked_scatter_(~is_largest, kept)
    rgb, opacities = _fractions(color, (8, 8, 8, 8)).split(3, 1)
    rgb = between(rgb, "", "rgb") if "min_r" in (chunks.dtype.names or ()) else rgb
    colors = (rgb[:, None] - 0.5) / FIRST_HARMONIC
    if higher is not None:
        colors = torch.cat([colors, _higher_harmonics(higher) * (8 / 255) - 4], 1)
    return Decoded(means, quats, scales, opacities[:, 0].contiguous(), colors)


def _splat(file: BinaryIO) -> Decoded:
    if (size := os.fstat(file.fileno()).st_size) % SPLAT.itemsize:
        raise BadInput(f"it is truncated: its {size:,} bytes are no multiple of {SPLAT.itemsize}")
    rows = np.fromfile(file, SPLAT)
    means, scales, rgba, quats = (
        torch.from_numpy(rows[name].astype(np.float32)) for name in SPLAT.names or ()
    )
    colors = (rgba[:, None, :3] / 255 - 0.5) / FIRST_HARMONIC
    return Decoded(means, (quats - 128) / 128, scales, rgba[:, 3] / 255, colors)


def decoded(path: Path) -> Decoded:
    with path.open("rb") as file:
        is_ply = file.read(8).decode("utf-8-sig", "replace").split()[:1] == ["ply"]
        file.seek(0)
        if not is_ply and path.suffix.lower() == ".splat":  # which has no mark of its own
            return _splat(file)
        if not is_ply:
            raise BadInput("it does not begin as a PLY file in UTF-8 does, and is no *.splat")
        elements = ply.read(file)
    if "vertex" not in elements:
        raise BadInput("it is no scene of splats: it has no vertices")
    if "chunk" in elements:
        return _compressed(elements["vertex"], elements["chunk"], elements.get("sh"))
    return _plain(elements["vertex"])

"""An index's file: NumPy's ``.npz`` without pickles. Each of its arrays has a checksum."""

import math
import os
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np

from kernelwright.base.errors import BadInput
from kernelwright.base.files import replacing
from kernelwright.base.reading import check_format, checked_archive

FORMAT, FORMAT_KEY = 1, "kernelwright_ivf_format"


class Stored(NamedTuple):
    nprobe: np.ndarray
    means: np.ndarray
    spreads: np.ndarray
    vectors: np.ndarray
    homes: np.ndarray


def write(path: Path, stored: Stored) -> None:
    with replacing(path) as file:
        np.savez(file, **{FORMAT_KEY: FORMAT}, **stored._asdict())  # type: ignore[arg-type]


def _check(stored: Stored) -> None:
    nprobe, means, spreads, vectors, homes = stored
    if [each.dtype for each in stored] != ["int64", "float64", "float64", "float32", "int32"]:
        raise BadInput("its arrays have the wrong types")
    fits = [each.ndim for each in stored] == [0, 2, 1, 2, 2] and means.size and nprobe > 0
    if not fits or (spreads.size, vectors.shape[1], homes.shape) != (
        *means.shape,
        (len(vectors), 2),
    ):
        raise BadInput("its sizes do not fit each other")
    first, second = homes.T
    if ((first < 0) | (second < -1) | (first == second)).any() or (homes >= len(means)).any():
        raise BadInput("a vector is in a list that does not exist, or twice in one")
    if not all(np.isfinite(each).all() for each in (means, spreads, vectors)):
        raise BadInput("it has NaN or infinity")


def _array(archive: ZipFile, name: str) -> np.ndarray:
    with archive.open(member := archive.getinfo(f"{name}.npy")) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        # NumPy would allocate whatever the header asks for.
        if math.prod(shape) * dtype.itemsize > member.file_size - file.tell():
            raise BadInput(f"it is damaged: it has too few bytes for its {name}")
        file.seek(0)
        array: np.ndarray = np.lib.format.read_array(file, allow_pickle=False)
    return array


def read(path: Path) -> Stored:
    try:
        if not os.path.isfile(path):
            raise BadInput("there is no such file")
        with checked_archive(path) as archive:
            if f"{FORMAT_KEY}.npy" not in archive.namelist():
                raise BadInput("it is not an index's file")
            check_format(_array(archive, FORMAT_KEY).item(), FORMAT)
            stored = Stored(*(_array(archive, name) for name in Stored._fields))
        _check(stored)
    except BadInput as error:
        raise BadInput(f"cannot load {path}: {error}") from error
    return stored

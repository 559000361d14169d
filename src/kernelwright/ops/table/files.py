"""A table's file: a preamble, a description in JSON, the contents as they are, and a CRC-32."""

import json
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.files import replacing
from kernelwright.base.reading import check_format
from kernelwright.base.rounding import rounded_up
from kernelwright.base.tensors import dtype_name
from kernelwright.ops.table.layout import (
    MOST_PIECE_WORDS,
    MOST_ROW_BYTES,
    SECTOR_BYTES,
    Contents,
    Layout,
    chunks,
    starts_and_lengths,
)
from kernelwright.ops.table.pinned import host_bytes
from kernelwright.ops.table.reference import Code, fetched

FORMAT = 1
MARK = b"KWTABLE\n"
PREAMBLE = struct.Struct("<8sII")  # the mark, the format and the description's bytes
CHECKSUM = struct.Struct("<I")  # of all that comes before it
MOST_DESCRIPTION_BYTES = 4096
_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}


def _buffer(tensor: Tensor) -> memoryview:
    return tensor.flatten().numpy().view("u1").data


def write(path: Path, layout: Layout, contents: Contents) -> None:
    """A reader sees the old file or the whole new one."""
    about = {
        "shape": layout.shape,
        "dtype": dtype_name(layout.dtype),
        "stride": layout.stride,
        "piece_words": layout.piece_words,
        "mask_groups": len(contents.masks),
        "record_bytes": len(contents.records),
    }
    description = json.dumps(about).encode()
    head = memoryview(PREAMBLE.pack(MARK, FORMAT, len(description)) + description)
    checksum = 0
    with replacing(path) as file:
        for part in (head, *(_buffer(tensor.cpu()) for tensor in contents)):
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(CHECKSUM.pack(checksum))


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise BadInput(f"the file is damaged: {otherwise}")


def _described(description: bytes) -> tuple[Layout, int, int]:
    """With the number of mask groups and the records' bytes."""
    try:
        about: dict[str, Any] = json.loads(description)
        shape, dtype = tuple(about["shape"]), vars(torch).get(about["dtype"])
        sizes = [about[key] for key in ("stride", "piece_words", "mask_groups", "record_bytes")]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadInput(f"the file's description is damaged: {describe(error)}") from error
    if not isinstance(dtype, torch.dtype) or dtype in _QUANTIZED:
        raise BadInput(f"this PyTorch has no plain type {about['dtype']!r}")
    _require(all(type(n) is int and n >= 0 for n in (*shape, *sizes)), "a size is no count")
    _require(shape and math.prod(max(n, 1) for n in shape) < 2**56, "its shape is impossible")
    stride, words, groups, record_bytes = sizes
    layout = Layout(shape, dtype, stride, words)
    _require(layout.row_bytes <= MOST_ROW_BYTES and words <= MOST_PIECE_WORDS, "rows are too long")
    if words:
        fits = stride == rounded_up(layout.row_bytes, 4 * words) and groups in (1, layout.pieces)
        fits = fits and stride and shape[0] and record_bytes % SECTOR_BYTES == 0
    else:
        fits = layout.row_bytes <= stride <= 2 * layout.row_bytes and not groups
        fits = fits and record_bytes == shape[0] * stride
    _require(fits, "its sizes do not fit its shape")
    return layout, groups, record_bytes


def _check_records(layout: Layout, contents: Contents) -> None:
    """A checksum finds accidents. This finds what else a decoder could trip over."""
    records, directory, masks = contents
    _require(not (masks[:, 1] & ~masks[:, 2]).any(), "a narrow mask exceeds its wide one")
    code = Code(layout, masks)
    for some in chunks(len(directory), layout, directory.device):
        starts, lengths = starts_and_lengths(directory[some])
        inside = (starts >= 0) & (lengths > 0) & (starts + lengths <= len(records) // SECTOR_BYTES)
        _require(inside.all(), "a record lies outside it")
        needed = code.lengths(code.flags_in(fetched(records, starts, layout.flag_words)))
        is_right = (lengths == needed) | (lengths == layout.raw_sectors)
        _require(is_right.all(), "a record's length does not fit its flags")


def _contents(file: BinaryIO, device: torch.device) -> tuple[Layout, Contents]:
    preamble = file.read(PREAMBLE.size)
    if len(preamble) < PREAMBLE.size or not preamble.startswith(MARK):
        raise BadInput("it is not a table's file")
    _, format, length = PREAMBLE.unpack(preamble)
    check_format(format, FORMAT)
    _require(length <= MOST_DESCRIPTION_BYTES, "its preamble is impossible")
    description = file.read(length)
    layout, groups, record_bytes = _described(description)
    entries, columns = (layout.shape[0], layout.pieces), (groups, 3, layout.piece_words)
    # Before anything is allocated, so that no file can ask for more memory than its own size.
    size = file.tell() + record_bytes + 8 * math.prod(entries) + 4 * math.prod(columns)
    found = os.fstat(file.fileno()).st_size
    _require(found == size + CHECKSUM.size, f"it has {found:,} bytes of {size + CHECKSUM.size:,}")
    records = host_bytes(record_bytes, device)
    directory = records.new_empty(entries, dtype=torch.int64)
    masks = records.new_empty(columns, dtype=torch.int32)
    checksum = zlib.crc32(preamble + description)
    for part in map(_buffer, (records, directory, masks)):
        file.readinto(part)  # type: ignore[attr-defined]
        checksum = zlib.crc32(part, checksum)
    _require(file.read() == CHECKSUM.pack(checksum), "its checksum is wrong")
    return layout, Contents(records, directory.to(device), masks.to(device))


def read(path: Path, device: torch.device) -> tuple[Layout, Contents]:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for good
            raise BadInput("it is not a file")
        with path.open("rb") as file:
            layout, contents = _contents(file, device)
        if layout.piece_words:
            _check_records(layout, contents)
    except OSError as error:
        raise BadInput(f"cannot load {path}: {error.strerror or error}") from error
    except BadInput as error:
        raise BadInput(f"cannot load {path}: {error}") from error
    return layout, contents

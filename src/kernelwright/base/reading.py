"""Reads files from outside, within a limit. Every refusal names the file and the cause."""

import functools
import hashlib
import io
import itertools
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelwright.base.errors import BadInput, describe

LARGEST_TEXT = 2**26  # bytes
# Files of numbers shrink to about a quarter, so one that unpacks to far more is no such file.
MOST_EXPANSION, ALWAYS_UNPACKED = 100, 2**22
_AT_ONCE = 2**20  # a single read would allocate the whole limit


def read_bytes(path: Path, largest: int = LARGEST_TEXT) -> bytes:
    try:
        with path.open("rb") as file:
            parts = iter(functools.partial(file.read, _AT_ONCE), b"")
            content = b"".join(itertools.islice(parts, largest // _AT_ONCE + 1))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if len(content) > largest:
        size = f"{largest >> 20} MiB" if largest >> 20 else f"{largest >> 10} KiB"
        raise BadInput(f"{path} is larger than {size}")
    return content


def read_text(path: Path, largest: int = LARGEST_TEXT) -> str:
    """Without its byte order mark, and with plain line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, largest)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text; save it as that") from error


def checksum(path: Path) -> str:
    """Of a file of any size."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def check_format(found: object, present: int) -> None:
    """Versions count from 1, and every earlier one stays readable."""
    if type(found) is not int or found < 1:
        raise BadInput(f"its format must be a number from 1 to {present}, not {found!r:.40}")
    if found > present:
        raise BadInput(f"it is from a newer Kernelwright (format {found!r:.40})")


def most_unpacked(path: Path) -> int:
    return max(MOST_EXPANSION * os.path.getsize(path), ALWAYS_UNPACKED)


@contextmanager
def checked_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """A zip file whose members match their checksums, which torch and NumPy do not ensure.

    Whatever its reader raises is blamed on the file too.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > most_unpacked(path):
                raise BadInput(f"{path} unpacks to over {MOST_EXPANSION} times its size")
            if damaged := archive.testzip():
                raise BadInput(f"{path} is damaged: {damaged} does not match its checksum")
            yield archive
    except BadInput:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # a damaged archive raises whatever its parsers meet first
        raise BadInput(f"{path} is damaged, or another kind of file: {describe(error)}") from error

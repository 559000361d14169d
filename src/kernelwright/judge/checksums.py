"""Keeps damage in a build folder from being held against the candidate.

Ninja goes by dates and Triton by names, so both would load a file that was cut short or altered.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelwright.base.files import write_cached

CHECKSUMS = "checksums.json"
MOST_SUMMED_BYTES = 2**28  # of one file, which a candidate can make as large as it likes
_CACHES = "extensions", "triton"


def files_in(folder: Path) -> list[Path]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _checksums(folder: Path) -> dict[str, str]:
    found = {}
    for path in (each for name in _CACHES for each in files_in(folder / name)):
        with suppress(OSError), path.open("rb") as file:
            if path.name != "lock" and path.stat().st_size <= MOST_SUMMED_BYTES:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
                found[str(path.relative_to(folder))] = checksum
    return found


def _is_as_left(folder: Path) -> bool:
    """Files may have been added, by a killed build or from another machine."""
    try:
        left: dict[str, str] = json.loads((folder / CHECKSUMS).read_bytes())
        return left.items() <= _checksums(folder).items()
    except FileNotFoundError:
        return True
    except (OSError, ValueError, TypeError, AttributeError):
        return False


@contextmanager
def checked(folder: Path) -> Iterator[None]:
    """For the one process that has claimed the folder. A damaged build is made again."""
    if not _is_as_left(folder):
        for name in _CACHES:
            shutil.rmtree(folder / name, ignore_errors=True)
        (folder / CHECKSUMS).unlink(missing_ok=True)
    yield
    if found := _checksums(folder):
        write_cached(folder / CHECKSUMS, json.dumps(found, sort_keys=True))

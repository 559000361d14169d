"""Tells a full disk from a bad kernel, since compilers fail alike on both."""

import os
import tempfile
from pathlib import Path

from kernelwright.base.errors import NoRoom, tells_of_no_room
from kernelwright.base.files import home

LEAST_BYTES = 2**20
# A compiler removes what it could not finish, and Inductor's precompiled header is nearly this big.
LARGEST_OUTPUT_BYTES = 2**28


def require_room(failure: str, *others: Path) -> None:
    """Before a failure is held against a kernel or kept. Raises NoRoom if a disk may be its cause.

    Its words prove nothing, since a candidate can raise any. Reserving space meets quotas too.
    """
    is_suspected = tells_of_no_room(failure)
    folders = [*others, home(), Path(tempfile.tempdir or os.environ.get("TMPDIR", "/tmp"))]
    if is_suspected:
        triton = Path(os.environ.get("TRITON_HOME", "~"), ".triton").expanduser()
        folders.append(Path(os.environ.get("TRITON_CACHE_DIR", triton)))
        folders.append(Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", home())))
    for folder in folders:
        try:
            _reserve(folder.absolute(), LARGEST_OUTPUT_BYTES if is_suspected else LEAST_BYTES)
        except OSError as error:  # a folder may also be closed to us, and then is not what failed
            if tells_of_no_room(str(error)):
                raise NoRoom.at(folder, error.strerror) from error


def _reserve(folder: Path, size: int) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.isdir(path))
    with tempfile.TemporaryFile(dir=nearest) as file:
        os.posix_fallocate(file.fileno(), 0, size)

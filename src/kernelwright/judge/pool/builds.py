"""The candidates' build folders: how they are moved between machines and kept small."""

import contextlib
import itertools
import json
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from kernelwright.base.files import drafting
from kernelwright.judge.checksums import CHECKSUMS, files_in

MOST_FOLDERS = 4096
MOST_BYTES = 2**33
SPARED_SECONDS = 3600  # a folder that was used this recently may still be in use
BUILDS_BETWEEN_PRUNINGS = 256
MOST_SHIPPED_BYTES = 2**28
_LOCAL = "claim", "lock", CHECKSUMS  # these hold for one machine
_builds = itertools.count()


class BuiltFile(NamedTuple):
    content: bytes
    mode: int
    modified_ns: int  # ninja rebuilds whatever looks older than its source


class Artefacts(NamedTuple):
    folder: str  # where they were built
    files: dict[str, BuiltFile]


def mark_used(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)


def prune(root: Path) -> None:
    """Removes the folders that were used longest ago, until the rest are within the limits."""
    found = []
    for folder in root.glob("*"):
        with contextlib.suppress(OSError):  # another pool may be pruning too
            size = sum(path.stat().st_size for path in files_in(folder))
            found.append((folder.stat().st_mtime, size, folder))
    total = 0
    for count, (used, size, folder) in enumerate(sorted(found, reverse=True), start=1):
        total += size
        if (count > MOST_FOLDERS or total > MOST_BYTES) and time.time() - used > SPARED_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


def prune_at_times(root: Path) -> None:
    if next(_builds) % BUILDS_BETWEEN_PRUNINGS == 0:
        prune(root)


def pack(folder: Path) -> Artefacts:
    """A build that is too large is left out, and the judge makes it again."""
    files = {}
    with contextlib.suppress(OSError):  # a build of the same candidate may be under way
        stats = {path: path.stat() for path in files_in(folder) if path.name not in _LOCAL}
        if sum(stat.st_size for stat in stats.values()) <= MOST_SHIPPED_BYTES:
            files = {
                str(path.relative_to(folder)): BuiltFile(
                    path.read_bytes(), stat.st_mode & 0o777, stat.st_mtime_ns
                )
                for path, stat in stats.items()
            }
    return Artefacts(str(folder), files)


def unpack(artefacts: Artefacts, folder: Path) -> None:
    """Adds the files that ``folder`` lacks. Those that it has may be in use."""
    mark_used(folder)
    for name, (content, mode, modified_ns) in artefacts.files.items():
        path = folder / name
        if path.exists():
            continue
        if path.name.startswith("__grp__"):  # Triton's index of a kernel holds absolute paths
            old, new = (json.dumps(str(each))[:-1].encode() for each in (artefacts.folder, folder))
            content = content.replace(old, new)
        with drafting(path) as drafts:
            (draft := drafts / "draft").write_bytes(content)
            draft.chmod(mode)
            os.utime(draft, ns=(modified_ns, modified_ns))
            draft.replace(path)

"""The record of a finished piece of work, which a later run reads back in place of doing it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelwright.base.files import digest, write_atomically


def keep_finished(path: Path, record: Mapping[str, Any]) -> None:
    sealed = {**record, "checksum": digest(json.dumps(record))}
    write_atomically({path: json.dumps(sealed, indent=2) + "\n"})


def finished(path: Path, key: str) -> dict[str, Any] | None:
    """None if it is missing, damaged or has another ``key``. The work is then done again."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        is_whole = record.pop("checksum") == digest(json.dumps(record))
        return record if is_whole and record["key"] == key else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None

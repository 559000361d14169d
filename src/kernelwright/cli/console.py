"""Results go to stdout, and everything else to stderr."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import typer

from kernelwright.base.errors import BadInput, KernelwrightError, NoRoom, describe, tells_of_no_room
from kernelwright.base.progress import progress_shown
from kernelwright.base.room import require_room


@contextmanager
def _stdout_kept_clear() -> Iterator[None]:
    """The user's model may print, and so may the libraries and programs below it."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _full_disks_named() -> Iterator[None]:
    """The libraries below us write too, and each fails in its own way."""
    try:
        yield
    except (KernelwrightError, typer.Exit):
        raise
    except Exception as error:
        require_room(describe(error))
        if isinstance(error, OSError) and tells_of_no_room(str(error)):
            raise NoRoom.at(error.filename or "a file", error.strerror) from error
        raise


@contextmanager
def reporting(
    as_json: bool, is_quiet: bool = False
) -> Iterator[Callable[[Mapping[str, Any], str], None]]:
    """Yields a function that takes the result in both forms. Errors become exit statuses.

    A quiet process is one of several, and leaves progress and the result to another.
    """
    results: list[str] = []
    try:
        shown = nullcontext() if is_quiet else progress_shown(sys.stderr)
        with _stdout_kept_clear(), shown, _full_disks_named():
            yield lambda fields, text: results.append(json.dumps(fields) if as_json else text)
    except KernelwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        if as_json and not is_quiet:
            print(json.dumps({"error": str(error)}))
        raise typer.Exit(2 if isinstance(error, BadInput) else 1) from None
    if not is_quiet:
        # A file's name, or a text in JSON, may hold what UTF-8 cannot.
        print("\n".join(results).encode(errors="backslashreplace").decode())

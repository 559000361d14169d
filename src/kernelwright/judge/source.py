"""Reads the Python files that users hand in, without running them."""

import ast
import threading
from importlib.util import decode_source
from pathlib import Path

from kernelwright.base.errors import BadInput, describe

LARGEST_FILE = 2**22  # bytes
_PARSING = threading.Lock()  # Python 3.11's parser can fail when two threads are in it


class SourceTooLarge(BadInput):
    """The file is past the limit."""


class BadSyntax(BadInput):
    """The file can be read, but it is not Python."""


def read_source(path: Path) -> str:
    """The file as Python reads it, with plain line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if len(content) > LARGEST_FILE:
        raise SourceTooLarge(f"{path} is larger than {LARGEST_FILE >> 20} MiB")
    try:
        with _PARSING:
            ast.parse(content)
        return decode_source(content)
    except SyntaxError as error:
        if b"\0" in content:  # as UTF-16 has
            raise BadSyntax(f"{path} is not Python in UTF-8: it holds null bytes") from error
        line = f", line {error.lineno}" if error.lineno else ""
        raise BadSyntax(f"{path}{line}: syntax error: {error.msg}") from error
    except (RecursionError, MemoryError) as error:  # the second is for the parser's own stack
        raise BadSyntax(f"{path} is not Python that can be parsed: it nests too deeply") from error
    except ValueError as error:
        raise BadSyntax(f"{path} is not Python in UTF-8: {describe(error)}") from error

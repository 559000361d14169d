"""Where Kernelwright keeps its files, and how it writes them."""

import ast
import fcntl
import functools
import hashlib
import importlib.util
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from kernelwright.base.errors import BadInput


def home() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = os.environ.get("KERNELWRIGHT_HOME") or caches / "kernelwright"
    return Path(folder).expanduser().absolute()


def toolkit_program(name: str) -> str | None:
    """One of the CUDA toolkit's, which is often not on the PATH."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(name) or shutil.which(name, path=toolkit / "bin")


def digest(*parts: object) -> str:
    """A short, stable key for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@functools.cache
def package_digest(*patterns: str) -> str:
    """Changes whenever one of these files of Kernelwright's own does."""
    package = Path(__file__).parents[1]
    files = sorted(path for pattern in patterns for path in package.glob(pattern))
    return digest([path.read_text(encoding="utf-8") for path in files])


def write_atomically(files: Mapping[Path, str]) -> None:
    """A reader sees an old file or the new one. None is replaced until all are written."""
    drafts = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}") for path in files}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(files[path], encoding="utf-8")
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """For a folder that the user chose, so that a failure is bad input."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}") from error


def refuse_folders(*files: Path) -> None:
    for path in files:
        if path.is_dir():
            raise BadInput(f"cannot write {path}: it is a folder")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that the user named. A reader sees the old one, or the whole new one."""
    refuse_folders(path)
    draft = path.parent / f".{uuid.uuid4().hex}"
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def flocked(path: Path, shared: bool = False) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may hold the file open


def import_file(
    path: Path, name: str, tree: ast.Module | None = None, names: Mapping[str, object] = {}
) -> ModuleType:
    """Run a file, or a ``tree`` made from it, as a new module that starts with ``names``.

    No bytecode is written beside it.
    """
    spec = importlib.util.spec_from_loader(name, loader=None, origin=str(path))
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    vars(module).update(names, __file__=str(path))
    sys.modules[name] = module  # Dynamo, pickle and dataclasses look modules up by name
    try:
        exec(compile(tree or path.read_bytes(), str(path), "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_source(source: str, anew: bool = False) -> ModuleType:
    """Import generated text. It goes through a file because ``triton.jit`` reads its source."""
    name = f"kernelwright_generated_{digest(source)}"
    if name in sys.modules and not anew:
        return sys.modules[name]
    path = home() / "generated" / f"{name}.py"
    if not path.exists():
        write_atomically({path: source})
    return import_file(path, f"{name}_{uuid.uuid4().hex}" if anew else name)

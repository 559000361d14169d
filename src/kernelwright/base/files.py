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
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from kernelwright.base.errors import BadInput, NoRoom, tells_of_no_room


def home() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = os.environ.get("KERNELWRIGHT_HOME") or caches / "kernelwright"
    return Path(folder).expanduser().absolute()


def path_of(given: object) -> Path:
    """For a path that comes from Python, where no shell has expanded a ``~``."""
    if not isinstance(given, str | os.PathLike):
        raise BadInput(f"path must be a string or a path, not a {type(given).__name__}")
    return Path(given).expanduser()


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


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """The user chose it, or where the store is, so a failure is bad input."""
    try:
        yield
    except OSError as error:
        if tells_of_no_room(str(error)):
            raise NoRoom.at(folder, error.strerror) from error
        raise BadInput(f"cannot write to {folder}: {error.strerror}") from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty folder beside ``path``, in which to make what is then renamed to it.

    Writers of one path take turns, and each clears away what a killed one has left.
    """
    folder = path.parent / f".{digest(path.name)}.drafts"
    with writing_to(path.parent), _passing_lock(folder.with_suffix(".lock")):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _passing_lock(path: Path) -> Iterator[None]:
    """Its holder removes the file, so a process that has waited may find that it holds nothing."""
    while True:
        with flocked(path) as file:
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def flush(path: Path) -> None:
    """Before a rename, so that a loss of power cannot leave an empty file in place of a whole."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_atomically(files: Mapping[Path, str | None]) -> None:
    """Files that belong together, where None is one to remove. None changes until all are written.

    Old and new ones are never found side by side: a kill leaves the first few of either set.
    Writers whose sets end with the same file take turns.
    """
    if not files:
        return
    with drafting([*files][-1]) as folder:
        drafts = {path: folder / str(number) for number, path in enumerate(files)}
        for path, text in files.items():
            if text is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                drafts[path].write_text(text, encoding="utf-8")
                flush(drafts[path])
        for path in reversed([*files][1:]):
            path.unlink(missing_ok=True)
        for path, text in files.items():
            if text is None:
                path.unlink(missing_ok=True)
            else:
                drafts[path].replace(path)


def write_cached(path: Path, text: str) -> Path:
    """For a file that its content names. One that is already right keeps its date, for builds."""
    content = text.encode()
    with suppress(OSError):
        if path.read_bytes() == content:
            return path
    with drafting(path) as folder:
        (folder / "draft").write_bytes(content)
        (folder / "draft").replace(path)
    return path


def refuse_folders(*files: Path) -> None:
    for path in files:
        if path.is_dir():
            raise BadInput(f"cannot write {path}: it is a folder")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that the user named. A reader sees the old one, or the whole new one."""
    refuse_folders(path)
    with drafting(path) as folder:
        with (draft := folder / "draft").open("wb") as file:
            yield file
        flush(draft)
        draft.replace(path)


@contextmanager
def flocked(path: Path, shared: bool = False) -> Iterator[BinaryIO]:
    with ExitStack() as held:
        with writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(path.open("ab"))
            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may hold the file open
        yield file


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
    path = write_cached(home() / "generated" / f"{name}.py", source)
    return import_file(path, f"{name}_{uuid.uuid4().hex}" if anew else name)

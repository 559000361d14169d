"""Solutions, as SOL-ExecBench and flashinfer-bench write them."""

import importlib.util
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.base.extras import require
from kernelwright.base.files import home
from kernelwright.base.reading import read_text
from kernelwright.base.records import Record, read_record
from kernelwright.judge.formats.definition import Dialect

# For each language that is imported, the module that it needs.
_PYTHON_LANGUAGES = {
    "python": "torch",
    "pytorch": "torch",
    "triton": "triton",
    "tilelang": "tilelang",
    "cute_dsl": "cutlass",
    "cutile": "cuda.tile",
    "cudnn_frontend": "cudnn",
}
_COMPILED_LANGUAGES = ("cpp", "cuda", "cuda_cpp", "cublas", "cudnn", "cutlass")
_NEED_NO_GPU = ("python", "pytorch", "triton", "cpp", "cuda_cpp")  # unless a source is .cu
LONGEST_PATH = 255


@dataclass(frozen=True)
class Solution:
    name: str
    definition: str
    dialect: Dialect
    languages: list[str]
    sources: dict[str, str]  # by path
    entry_file: str
    entry_function: str
    passes_destinations: bool = False  # the outputs follow the inputs, and are written in place
    compile_options: dict[str, list[str]] = field(default_factory=dict)
    binding: str = "torch"  # or "tvm-ffi"; it says how C++ is built and called

    @classmethod
    def read(cls, path: Path) -> "Solution":
        record = read_record(path)
        spec = record.record("spec")
        is_sol = "languages" in spec.fields
        languages = spec.texts("languages") if is_sol else [spec.get("language", str)]
        known = [*_PYTHON_LANGUAGES, *_COMPILED_LANGUAGES]
        key = "languages" if is_sol else "language"
        if not languages or not set(languages) <= set(known):
            raise spec.refuse(key, f"must be among {', '.join(known)}")
        if len({language in _COMPILED_LANGUAGES for language in languages}) > 1:
            raise spec.refuse(key, "mixes C++ and Python")
        binding = spec.get("binding", str, "torch" if is_sol else "tvm-ffi")
        if languages[0] not in _COMPILED_LANGUAGES:
            binding = "torch"
        elif binding not in ("torch", "tvm-ffi"):
            raise spec.refuse("binding", "must be torch or tvm-ffi")
        sources = _sources(record, path.parent)
        file, _, function = spec.get("entry_point", str).partition("::")
        if not function.isidentifier():
            raise spec.refuse("entry_point", "must be like file::function")
        if (file := str(PurePosixPath(file))) not in sources:
            raise spec.refuse("entry_point", f"names {file}, which is not among the sources")
        if file.endswith(".py") != (languages[0] in _PYTHON_LANGUAGES):
            raise spec.refuse("entry_point", f"names {file}, which is not {languages[0]}")
        return cls(
            record.get("name", str),
            record.get("definition", str),
            Dialect.SOL if is_sol else Dialect.FLASHINFER,
            languages,
            sources,
            file,
            function,
            spec.get("destination_passing_style", bool, True),
            _compile_options(spec),
            binding,
        )

    @property
    def needs_gpu(self) -> bool:
        has_cuda_source = any(path.endswith(".cu") for path in self.sources)
        return has_cuda_source or not set(self.languages) <= set(_NEED_NO_GPU)

    def check_runs_here(self, on_gpu: bool) -> None:
        """What this machine lacks is no fault of the solution's, so it gets no verdict."""
        for language in self.languages:
            if (module := _PYTHON_LANGUAGES.get(language)) and not _is_installed(module):
                raise BadInput(f"{self.name} is in {language}, and {module} is not installed")
        if self.binding == "tvm-ffi":
            _check_tvm_ffi(self.name)
        if "cutlass" in self.languages and not (cutlass_folder() / "include").is_dir():
            raise BadInput(f"{self.name} needs CUTLASS: set CUTLASS_DIR to its folder")
        if self.needs_gpu and not on_gpu:
            raise BadInput(f"{self.name} is in {', '.join(self.languages)}, which needs a GPU")

    def to_json(self, author: str, description: str, hardware: str) -> dict[str, Any]:
        """Of a solution in Python."""
        if self.dialect is Dialect.SOL:  # it names one card, and calls any other LOCAL
            spec = {"languages": self.languages, "target_hardware": ["LOCAL"]}
        else:
            language: Any = "triton" if "triton" in self.languages else "python"
            spec = {"language": language, "target_hardware": [hardware]}
        return {
            "name": self.name,
            "definition": self.definition,
            "author": author,
            "description": description,
            "spec": {
                **spec,
                "entry_point": f"{self.entry_file}::{self.entry_function}",
                "dependencies": sorted(
                    {"torch", *map(_PYTHON_LANGUAGES.__getitem__, self.languages)}
                ),
                "destination_passing_style": self.passes_destinations,
            },
            "sources": [{"path": path, "content": text} for path, text in self.sources.items()],
        }


def cutlass_folder() -> Path:
    return Path(os.environ.get("CUTLASS_DIR") or "/usr/local/cutlass")


def _check_tvm_ffi(name: str) -> None:
    require(f"the tvm-ffi binding of {name}", "formats", "tvm_ffi")
    folder = str(home().resolve())
    if any(c.isascii() and shlex.quote(c) != c for c in folder):  # its build files quote nothing
        advice = "set KERNELWRIGHT_HOME to a path without spaces or shell characters"
        raise BadInput(f"tvm-ffi cannot build {name} in {folder}: {advice}")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent is missing
        return False


def _sources(solution: Record, folder: Path) -> dict[str, str]:
    sources: dict[str, str] = {}
    folders: set[PurePosixPath] = set()
    for source in solution.records("sources").values():
        path = PurePosixPath(source.get("path", str))
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
            raise source.refuse("path", "must be a file within the solution's folder")
        if len(str(path)) > LONGEST_PATH:
            raise source.refuse("path", f"is longer than {LONGEST_PATH} characters")
        if path in folders or any(str(each) in sources for each in (path, *path.parents)):
            raise source.refuse("path", f"is {path}, which an earlier source has taken")
        folders.update(path.parents)
        # SOL-ExecBench lets the text lie in a file beside the solution.
        is_beside = not source.fields.get("content") and os.path.isfile(folder / path)
        is_blank = source.fields.get("content") == ""
        text = read_text(folder / path) if is_beside else "" if is_blank else None
        sources[str(path)] = source.get("content", str) if text is None else text
    return sources


def _compile_options(spec: Record) -> dict[str, list[str]]:
    """SOL-ExecBench's defaults hold only where the object is present."""
    if spec.fields.get("compile_options") is None:
        return {}
    options = spec.record("compile_options")
    defaults = {"cflags": [], "cuda_cflags": ["-O3", "--use_fast_math"], "ld_flags": ["-lcuda"]}
    return {name: options.texts(name, default) for name, default in defaults.items()}

"""The tensors that workloads keep in safetensors files."""

import functools
import os
from pathlib import Path

import torch

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.extras import require

ROOT_VARIABLES = ("FLASHINFER_TRACE_DIR", "FIB_DATASET_PATH")  # the two projects' own


def locate(written: str, workloads: Path) -> Path:
    """Paths are relative to a data set's root, and some begin with that root's own name."""
    roots = [Path(os.environ[name]) for name in ROOT_VARIABLES if os.environ.get(name)]
    roots += [*workloads.absolute().parents, Path.cwd()]
    parts = Path(written).parts
    # A bare file name is too little to tell that a file is the one that was meant.
    for start in range(max(len(parts) - 1, 1)):
        for root in roots:
            if os.path.isfile(path := root.joinpath(*parts[start:])):
                return path.absolute()
    advice = f"set {ROOT_VARIABLES[0]} to the data set's root"
    raise BadInput(f"cannot find {written} in any folder above {workloads}; {advice}")


def load(path: str, key: str) -> torch.Tensor:
    """In host memory, and shared between calls."""
    try:
        return _load(path, key, os.stat(path).st_mtime_ns)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from error


@functools.lru_cache(maxsize=32)
def _load(path: str, key: str, _modified: int) -> torch.Tensor:
    require("a stored input", "formats", "safetensors")
    import safetensors

    with open(path, "rb") as raw:
        if raw.read(23) == b"version https://git-lfs":
            raise BadInput(f"{path} is only a Git LFS pointer; run git lfs pull")
    try:
        with torch.device("cpu"), safetensors.safe_open(path, "pt") as file:
            if key not in (keys := file.keys()):
                raise BadInput(f"{path} has no tensor {key}, only {', '.join(keys)[:200]}")
            return file.get_tensor(key)
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is not a safetensors file: {describe(error)}") from error

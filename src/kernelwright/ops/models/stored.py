"""Reading and writing safetensors files, with errors that name the cause."""

from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.extras import require
from kernelwright.base.files import drafting, flush, refuse_folders


def _safetensors() -> ModuleType:
    require("a model's file", "formats", "safetensors")
    import safetensors.torch

    return safetensors


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, which are mapped from the file, and its metadata."""
    library = _safetensors()
    try:
        if "\0" in str(path):
            raise BadInput(f"{path.name!r} is no file's name")
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise BadInput(f"{path.name} is only a Git LFS pointer; run git lfs pull")
        with torch.device("cpu"), library.safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except OSError as error:
        raise BadInput(f"cannot read {path.name}: {error.strerror or error}") from error
    except library.SafetensorError as error:
        raise BadInput(f"{path.name} is damaged, or is no safetensors file: {error}") from error


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """A reader sees the old file or the whole new one."""
    library = _safetensors()
    refuse_folders(path)
    with drafting(path) as folder:
        (draft := folder / "draft").touch()
        mode = draft.stat().st_mode  # the library's own would shut out other users
        try:
            library.torch.save_file(tensors, draft, metadata)
        except library.SafetensorError as error:
            raise BadInput(f"cannot write {path}: {error}") from error
        draft.chmod(mode)
        flush(draft)
        draft.replace(path)

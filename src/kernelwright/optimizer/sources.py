"""Tells what the command's argument names, and writes a problem file for it if it is not one."""

import glob
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, home, write_atomically, writing_to
from kernelwright.optimizer.archives import archive_problem
from kernelwright.optimizer.named import LIBRARIES, Example, library_of_checkpoint

ARCHIVE_SUFFIX = ".pt2"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.([a-z][a-z0-9]{0,4}|safetensors)$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    problem: Path
    name: str  # for the report
    is_archive: bool = False


def resolve_source(text: str, device: torch.device, example: Example) -> Source:
    if named := model_named(text):
        library, name = named
        return Source(_stored(LIBRARIES[library](name, example)), text)
    path = Path(text)
    if example != Example():
        flags = "--batch, --length, --dtype and --random-weights"
        raise BadInput(f"{flags} are for a model name; {path} brings its own weights and inputs")
    if path.suffix == ARCHIVE_SUFFIX:
        return Source(_stored(archive_problem(path, device)), path.stem, is_archive=True)
    return Source(path, path.stem)


def _stored(source: str) -> Path:
    path = home() / "problems" / f"{digest(source)}.py"
    with writing_to(home()):
        write_atomically({path: source})
    return path


def model_named(text: str) -> tuple[str, str] | None:
    """The library and its name for the model, or None for a file. This never uses the network."""
    library, colon, name = text.partition(":")
    path = Path(text)
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise BadInput(f"cannot read {text}: {error.strerror}") from error
    if is_folder:
        return library_of_checkpoint(path), text
    if exists:
        return None
    if colon and library in LIBRARIES:
        return library, name
    if not _HUB_NAME.fullmatch(text) or path.suffix in (".py", ARCHIVE_SUFFIX):
        return None
    # A name whose first part is a folder here, or that only lacks its suffix, was meant as a path.
    if not (Path(path.parts[0]).exists() or glob.glob(f"{text}.*")):
        if _is_in_timm(name := text.removeprefix("timm/")):
            return "timm", name
        if not _FILE_SUFFIX.search(text) and ("/" in text or _begins_with_an_architecture(text)):
            return "transformers", text
    advice = "for a model, write timm:NAME or transformers:NAME"
    raise BadInput(f"cannot read {text}: No such file or directory; {advice}")


def _is_in_timm(name: str) -> bool:
    if "/" in name or find_spec("timm") is None:
        return False
    import timm

    return timm.is_model(name) and ("." not in name or name in timm.list_pretrained())


def _begins_with_an_architecture(name: str) -> bool:
    """As the names without an owner do: gpt2, bert-base-uncased."""
    if find_spec("transformers") is None:
        return False
    from transformers import CONFIG_MAPPING

    # Iterating over the mapping itself would not list the architectures that are not imported yet.
    return any(f"{name}-".startswith(f"{kind}-") for kind in CONFIG_MAPPING.keys())  # noqa: SIM118

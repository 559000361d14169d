"""Reads a config file. Every refusal names the file and the key."""

import difflib
import math
import os
import tomllib
from dataclasses import MISSING, fields
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from kernelwright.base.errors import BadInput
from kernelwright.base.reading import check_format, read_text
from kernelwright.base.records import Record
from kernelwright.training.config import RECIPES, Config

FORMAT, LARGEST = 1, 2**16  # bytes
_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "text"}


def _checked(value: Any, kind: Any, folder: Path) -> Any:
    """Raises a ValueError that says what it must be."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # with None, which TOML cannot say
        return _checked(value, inner[0], folder)
    if origin is Annotated:
        value, (least, most) = _checked(value, inner[0], folder), inner[1]
        if not (least <= value <= most and math.isfinite(value)):
            raise ValueError(f"from {least:g} " + ("up" if most >= 2**31 else f"to {most:g}"))
        return value
    if origin is Literal:
        if value not in inner:
            raise ValueError(f"one of {', '.join(inner)}")
        return value
    if origin is tuple:
        if not isinstance(value, list):
            raise ValueError("a list")
        return tuple(_checked(each, inner[0], folder) for each in value)
    if kind is Path:
        try:
            path = (folder / Path(_checked(value, str, folder)).expanduser()).resolve()
            path.exists()
        except (OSError, RuntimeError):  # too long a name, a loop of links, or an unknown user
            raise ValueError("a path that can be used") from None
        return path
    if kind is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value) is not kind or (kind is str and (not value.strip() or "\0" in value)):
        raise ValueError(_KINDS[kind])
    return value


def _model(name: str, folder: Path, document: Record) -> str:
    """A name on the hub has at most two parts, and starts with neither a dot nor a slash."""
    local = os.path.realpath(folder / os.path.expanduser(name))
    if not (os.path.isdir(local) or name[0] in "./~" or name.count("/") > 1):
        return name
    if not os.path.isfile(os.path.join(local, "config.json")):
        raise document.refuse("model", f"must be a model's folder, and {local} is none")
    return local


def _document(path: Path) -> Record:
    try:
        return Record(tomllib.loads(read_text(path, LARGEST)), str(path))
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply") from None
    except BadInput:
        raise
    except ValueError as error:
        raise BadInput(f"{path} is not TOML: {error}") from error


def read_config(path: Path) -> Config:
    """Its paths start from its own folder."""
    document = _document(path)
    said, folder = dict(document.fields), path.absolute().parent
    try:
        check_format(said.pop("format", FORMAT), FORMAT)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if not (recipe := RECIPES.get(str(said.pop("recipe", "")))):
        raise document.refuse("recipe", f"must be one of {', '.join(RECIPES)}")
    known = {field.name: field for field in fields(recipe)}
    for key, value in said.items():
        if key not in known:
            near = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(key, known, 1))
            raise document.refuse(key, f"is no key of the recipe {recipe.recipe}{near}")
        try:
            said[key] = _checked(value, known[key].type, folder)
        except ValueError as error:
            raise document.refuse(key, f"must be {error}, not {repr(value)[:60]}") from None
    for key, field in known.items():
        if key not in said and field.default is MISSING:
            raise document.refuse(key, "is missing")
    if "model" in said:
        said["model"] = _model(said["model"], folder, document)
    return recipe(**said)

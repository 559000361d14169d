"""The examples that come with the package, so that a first search starts warm."""

import functools
import gzip
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kernelwright.base.store import Example

FILE = Path(__file__).with_name("prior.json.gz")


@functools.cache
def prior() -> list[Example]:
    return [Example(**fields) for fields in json.loads(gzip.decompress(FILE.read_bytes()))]


def write_prior(examples: Sequence[Example]) -> None:
    FILE.write_bytes(gzip.compress(json.dumps([*map(asdict, examples)]).encode(), mtime=0))

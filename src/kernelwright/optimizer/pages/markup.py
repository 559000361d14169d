"""Fills a template and writes the page. Every value is escaped, except for the plots."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernelwright.base.errors import describe
from kernelwright.base.files import write_atomically
from kernelwright.base.progress import LOGGER
from kernelwright.base.version import VERSION
from kernelwright.optimizer.pages import text
from kernelwright.optimizer.report import outline

PAGE_FILE = "report.html"


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("kernelwright.optimizer.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = text.amount, text.counted, text.duration, text.error, text.factor, text.percent
    others = text.width, text.activations, outline
    environment.filters.update({each.__name__: each for each in (*filters, *others)})
    environment.globals.update(version=VERSION, span=text.span)
    return environment


def filled(template: str, **values: Any) -> str:
    return text.visible(_environment().get_template(template).render(values))


def write_page(folder: Path, make: Callable[[], str]) -> None:
    """A page only shows results that are safe elsewhere, so its failure is a warning."""
    path = folder / PAGE_FILE
    try:
        path.unlink(missing_ok=True)  # it shows an earlier result
        write_atomically({path: make()})
    except Exception as error:
        LOGGER.warning("could not write %s: %s", path, describe(error))

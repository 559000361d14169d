"""Fills a template. Every value is escaped, except for the plots."""

import functools
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernelwright.base.version import VERSION
from kernelwright.optimizer.pages import text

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
    environment.filters.update({each.__name__: each for each in (*filters, text.width)})
    environment.globals["version"] = VERSION
    return environment


def filled(template: str, **values: Any) -> str:
    return text.visible(_environment().get_template(template).render(values))

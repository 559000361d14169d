"""Progress goes to the ``kernelwright`` logger, which the command line shows on stderr."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

LOGGER = logging.getLogger("kernelwright")


def progress(message: str) -> None:
    LOGGER.info("%s", message)


class _Elapsed(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self.began = time.time()

    def format(self, record: logging.LogRecord) -> str:
        return f"{record.created - self.began:5.0f} s  {record.getMessage()}"


@contextmanager
def progress_shown(stream: TextIO) -> Iterator[None]:
    handler, level = logging.StreamHandler(stream), LOGGER.level
    handler.setFormatter(_Elapsed())
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.setLevel(level)
        LOGGER.removeHandler(handler)

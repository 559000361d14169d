"""Progress goes to the ``kernelwright`` logger, which the command line shows on stderr."""

import logging

LOGGER = logging.getLogger("kernelwright")


def progress(message: str) -> None:
    LOGGER.info("%s", message)

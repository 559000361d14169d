"""Libraries that only an extra installs. A feature asks for them here before it imports them."""

from importlib.util import find_spec

from kernelwright.base.errors import BadInput


def require(feature: str, extra: str, *libraries: str) -> None:
    for library in libraries:
        if find_spec(library) is None:
            raise BadInput(f"{feature} needs {library}: pip install 'kernelwright[{extra}]'")

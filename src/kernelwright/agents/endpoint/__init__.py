"""Any OpenAI-compatible endpoint, within caps and on the record."""

from importlib.util import find_spec

from kernelwright.base.errors import BadInput

if not find_spec("openai"):
    raise BadInput("a language model needs the openai client: pip install 'kernelwright[agents]'")

from kernelwright.agents.endpoint.account import Spent
from kernelwright.agents.endpoint.client import Endpoint

__all__ = ["Endpoint", "Spent"]

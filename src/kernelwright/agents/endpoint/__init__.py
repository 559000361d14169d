"""Any OpenAI-compatible endpoint, within caps and on the record."""

from kernelwright.base.extras import require

require("a language model", "agents", "openai", "httpx2", "bm25s")

from kernelwright.agents.endpoint.account import Spent  # noqa: E402
from kernelwright.agents.endpoint.client import Endpoint  # noqa: E402

__all__ = ["Endpoint", "Spent"]

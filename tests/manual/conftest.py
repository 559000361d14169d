import shutil
import sys

import pytest
import torch

import kernelwright as kw
from kernelwright.optimizer.backend import backend
from tests.manual.blocks import ROOT
from tests.manual.reader import BUDGET, Reader
from tests.manual.stand_ins import shrink


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The current folder, with the repository's examples at smaller sizes, and with no hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if hub := sys.modules.get("huggingface_hub.constants"):
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    shutil.copytree(ROOT / "examples", "examples")
    shrink("examples/conv_block.py", {"16, 8, 128, 128": "2, 8, 16, 16"})


@pytest.fixture
def endpoint(monkeypatch):
    """A language model that never writes a kernel."""
    pytest.importorskip("openai")
    from tests.agents.server import serving

    with serving(lambda _: "I cannot.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


@pytest.fixture
def reader(request, device, scratch, monkeypatch):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the examples choose the card by themselves")
    if "kernelwright" not in torch.compiler.list_backends():  # a checkout that is not installed
        torch._dynamo.register_backend(backend, "kernelwright")
    optimize = kw.optimize
    monkeypatch.setitem(
        vars(kw), "optimize", lambda *given, **more: optimize(*given, **more | {"budget": BUDGET})
    )
    has_endpoint = "endpoint" in request.fixturenames
    url = request.getfixturevalue("endpoint").url if has_endpoint else ""
    yield Reader(device, url, monkeypatch)
    torch.compiler.reset()

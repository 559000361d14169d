import sys
from pathlib import Path

import pytest
import torch

from kernelwright.tasks.capture import capture


@pytest.fixture(autouse=True)
def bytecode_setting(monkeypatch):
    """Loading candidates changes it, since that is meant for a process of its own."""
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)


@pytest.fixture
def tasks(tmp_path):
    """The tasks of model.py, saved as Windows would save it."""
    text = Path(__file__).with_name("model.py").read_text()
    problem = tmp_path / "my model.py"
    problem.write_text(text, encoding="utf-8-sig", newline="\r\n")
    capture(str(problem), tmp_path / "it's tasks", torch.device("cpu"))
    return tmp_path / "it's tasks"

import importlib
import json
from types import SimpleNamespace

import pytest
import torch

from kernelwright.agents import evaluator
from kernelwright.search import workshop


class InThisProcess:
    """Stands in for a worker, each of which takes seconds to import torch and Inductor."""

    is_waiting = False

    def __init__(self, module, environment=None):
        self.module = importlib.import_module(module)

    def call(self, function, timeout, **arguments):
        with torch.enable_grad():  # which a worker turns off for good
            result = getattr(self.module, function)(**json.loads(json.dumps(arguments)))
        return json.loads(json.dumps(result))

    def start(self):
        pass

    def stop(self):
        pass


@pytest.fixture
def without_new_processes(judges, monkeypatch):
    """After a call, evaluators use the warm judge, and no worker starts, nor in these modules."""

    def warm_judge(device):
        return SimpleNamespace(check=judges(device).check, close=lambda: None)

    def apply(*modules):
        monkeypatch.setattr(evaluator, "Judge", warm_judge)
        for module in (evaluator, workshop, *modules):
            monkeypatch.setattr(module, "Worker", InThisProcess)

    yield apply
    torch.compiler.reset()

import pytest
import torch

from kernelwright.search.lab import Lab


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def given_ceilings(request, monkeypatch):
    """Probing the CPU's would start a worker for each test's empty store."""
    probed = Lab._found_ceiling

    def found(lab, name):
        return 1e15 if lab.device.type == "cpu" else probed(lab, name)

    if not request.node.get_closest_marker("long"):
        monkeypatch.setattr(Lab, "_found_ceiling", found)

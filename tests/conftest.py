import pytest
import torch

from kernelwright.base.settings import Settings


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """Each test has an empty store, a fixed seed and strict float32."""
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)
    Settings().apply()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)

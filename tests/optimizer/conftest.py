import pytest
import torch


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield
    torch.compiler.reset()

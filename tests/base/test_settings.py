import pytest
import torch

from kernelwright.base.settings import Settings, allow_tf32_in_templates


@pytest.mark.parametrize("matmul", [False, True])
@pytest.mark.parametrize("conv", [False, True])
def test_templates_get_tf32_only_where_nothing_else_would_gain_it(matmul, conv):
    Settings(matmul, conv).apply()
    undo = allow_tf32_in_templates()
    assert (torch.backends.cudnn.fp32_precision == "tf32") == (matmul and conv)
    assert Settings.current() == Settings(matmul, conv)
    undo()
    Settings().apply()
    assert Settings.current() == Settings()

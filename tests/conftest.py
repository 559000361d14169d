import contextlib
import functools
import gc
import typing

import pytest
import torch
import torch._export.utils

from kernelwright.base.settings import Settings
from kernelwright.judge import pool
from kernelwright.judge.client import Judge

# Of the extras. A machine that only runs the GPU tests need not have them all.
OPTIONAL = {
    *("accelerate", "bm25s", "compressed_tensors", "datasets", "httpx2", "kernels", "mcp"),
    *("openai", "peft", "ray", "safetensors", "tensorboard", "timm", "tokenizers"),
    *("huggingface_hub", "torch_geometric", "transformers", "trl", "tvm_ffi"),
}


class SkippedWithoutItsExtra(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
                pytest.skip(f"needs {cause.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return SkippedWithoutItsExtra.from_parent(parent, path=module_path)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_collection_finish():
    """Spares a quarter of the time that small graphs take. No result changes."""
    # Each export lists every composite operator dozens of times, and builds an annotation for each.
    exporting = torch._export.utils
    exporting._materialize_cpp_cia_ops = functools.cache(exporting._materialize_cpp_cia_ops)
    torch._ops.Callable = typing.Callable  # which remembers its subscripts
    gc.freeze()
    gc.set_threshold(50_000, 20)  # tracing makes many objects, and few of them are in cycles


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """Each test has an empty store, a fixed seed and strict float32."""
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)
    Settings().apply()


@pytest.fixture(autouse=True)
def card_memory_returned():
    """Tests run side by side on one card, so none may leave its cache to starve the others."""
    yield
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def judges():
    """One warm judge per device for all tests, as a pool would keep it."""
    started = {}
    yield lambda device: started.setdefault(str(device), Judge(str(device)))
    for judge in started.values():
        judge.close()


@pytest.fixture(scope="session")
def cpu_pool_and_home(tmp_path_factory):
    with pool.Pool("cpu") as started:
        yield started, tmp_path_factory.mktemp("home")


@pytest.fixture
def warm_pool(cpu_pool_and_home, private_state, monkeypatch):
    """Commands on the CPU get this pool. Starting their own would import torch three times."""
    (shared, home), new_pool = cpu_pool_and_home, pool.Pool

    def opened(device, ray):
        return contextlib.nullcontext(shared) if device == "cpu" else new_pool(device, ray)

    monkeypatch.setenv("KERNELWRIGHT_HOME", str(home))
    monkeypatch.setattr(pool, "Pool", opened)
    return shared


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)

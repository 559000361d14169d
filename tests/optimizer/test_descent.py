"""Inductor's own tuner, with made-up binaries and times. On a card, the real ones."""

import random
import types

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kernelwright.optimizer import descent
from kernelwright.optimizer.peers import inductors_toolchain, unrecorded

CARD = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


@triton.jit
def nothing():
    pass


class Launcher:
    store_cubin, cache_hash = False, None
    n_regs = n_spills = shared = 0

    def __init__(self, config):
        self.config = config

    def __call__(self, stream):
        return self.config


class Kernel(CachingAutotuner):
    """It cannot be compiled with two warps, and notes what it times."""

    def __init__(self, seed):
        start = triton.Config({"XBLOCK": 128}, num_warps=4)
        limits = {"warp_size": 32, "max_threads_per_block": 1024}
        super().__init__(
            nothing,
            triton_meta={"device": CARD, "signature": {}},
            configs=[start],
            save_cache_hook=None,
            mutated_arg_names=[],
            optimize_mem=False,
            heuristic_type=HeuristicType.POINTWISE,
            size_hints={"x": 2**20},
            inductor_meta={"coordinate_descent_tuning": True, **limits},
        )
        self.seed, self.timed, self.launchers = seed, [], [Launcher(start)]
        self.autotune_time_taken_ns = 0

    def _precompile_config(self, config):
        if config.num_warps == 2:
            raise RuntimeError("out of resources")
        binary = types.SimpleNamespace(config=config)
        binary.make_launcher = lambda: Launcher(binary.config)
        return binary

    def bench(self, launcher):
        self.timed.append(str(launcher.config))
        return random.Random(f"{self.seed} {launcher.config}").uniform(1, 2)


def test_all_kernels_descend_together_and_as_they_would_alone(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "unused")  # or the kernels would set it for good
    monkeypatch.setattr(descent, "_started", lambda *_: [])
    alone, together = ([Kernel(seed) for seed in range(12)] for _ in range(2))
    winners, calls = [kernel.run(stream=0) for kernel in alone], []
    descent.call_until_tuned(
        lambda: calls.append([kernel.run(stream=0) for kernel in together * 2])
    )
    assert [kernel.timed for kernel in together] == [kernel.timed for kernel in alone]
    assert calls[-1] == winners * 2
    assert all(config.found_by_coordesc for config in calls[-1])
    assert len(set(map(str, winners))) > 3
    assert len(calls) <= 3 + max(len(kernel.timed) for kernel in alone)


def test_a_model_with_nothing_to_tune_is_called_once():
    calls = []
    descent.call_until_tuned(lambda: calls.append(1))
    assert calls == [1]


@pytest.mark.gpu
def test_max_autotune_is_done_tuning_before_it_records_a_training_step():
    norm, x = torch.nn.LayerNorm(384).cuda(), torch.randn(512, 384, device="cuda")
    fast, steps = torch.compile(norm, mode="max-autotune"), []

    def step(module=fast):
        torch.compiler.cudagraph_mark_step_begin()
        steps.append(counters["inductor"]["coordesc_tuning_bench"])
        with torch.enable_grad():
            return torch.autograd.grad(module(x).sin().sum(), norm.weight)[0].clone()

    with inductors_toolchain(), torch._inductor.config.patch(force_disable_caches=True):
        descent.call_until_tuned(lambda: unrecorded(step))
        tuned = len(steps)
        for _ in range(3):
            torch.testing.assert_close(step(), step(norm), rtol=1e-3, atol=1e-3)
    assert tuned > 2
    assert len(set(steps[tuned:])) == 1

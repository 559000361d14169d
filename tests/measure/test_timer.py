import os
import random
import statistics
import threading
import time

import pytest
import torch
from torch._inductor.runtime.benchmarking import benchmarker

from kernelwright.base.settings import Settings
from kernelwright.measure.floor import BANDWIDTH, Floor, FlopCount, floor
from kernelwright.measure.lock import RESERVED_CORE, DeviceLock, leave_reserved_core
from kernelwright.measure.timer import (
    Estimate,
    peak_memory,
    speedup,
    time_calls,
    time_queued,
    time_replays,
)

CPU = torch.device("cpu")


def test_the_interval_covers_the_true_median_as_often_as_it_says():
    rng = random.Random(0)
    estimates = [Estimate.of([rng.lognormvariate(0, 1) for _ in range(15)]) for _ in range(2000)]
    assert 0.95 < statistics.mean(each.low <= 1 <= each.high for each in estimates) < 0.98


def test_a_speedup_cancels_drift_between_rounds():
    assert speedup([2, 4, 8], [1, 2, 4]) == Estimate(2, 2, 2)


def test_host_time_counts(device):
    samples = time_calls({"sleep": lambda: time.sleep(0.002)}, device, rounds=4)["sleep"]
    assert len(samples) == 4
    assert min(samples) > 1.5


@pytest.mark.gpu
def test_a_replay_counts_device_time_per_call_and_no_host_time():
    device = torch.device("cuda:0")

    def on_device():
        torch.cuda._sleep(10**6)  # cycles

    def on_both():
        time.sleep(0.002)
        on_device()

    expected = min(time_calls({"device": on_device}, device, rounds=15)["device"])
    samples = time_replays([on_both] * 4, device, rounds=15)
    assert len(samples) == 15
    # Other users of the card only ever add time.
    assert min(samples) == pytest.approx(expected, rel=0.2)
    queued = time_queued({"both": on_both}, device, rounds=15)["both"]
    assert min(queued) == pytest.approx(expected, rel=0.2)


@pytest.mark.gpu
def test_peak_memory_counts_what_is_freed_again():
    peak = peak_memory(lambda: torch.empty(2**20, device="cuda").numel(), torch.device("cuda:0"))
    assert peak == 2**22


def test_the_floor_is_the_slower_of_moving_and_computing():
    with FlopCount(Settings(conv_tf32=True)) as count:
        torch.conv1d(torch.ones(1, 2, 5), torch.ones(4, 2, 3)) @ torch.ones(3, 7)
    assert count.flops == {"tf32": 2 * 4 * 3 * 6, "float32": 2 * 4 * 7 * 3}
    ceilings = {BANDWIDTH: 1e3, "tf32": 1e4}.get
    assert floor({BANDWIDTH: 10, "tf32": 50}, ceilings) == Floor(10, "memory")
    assert floor({BANDWIDTH: 10, "tf32": 500}, ceilings) == Floor(50, "compute")


def test_the_lock_admits_one_holder_at_a_time():
    order, waiting = [], threading.Event()

    def second():
        with DeviceLock(CPU, lambda _: waiting.set()).held():
            order.append("second")

    first, thread = DeviceLock(CPU), threading.Thread(target=second)
    with first.held():
        with first.held():
            thread.start()
            waiting.wait()
        thread.join(0.2)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_a_brief_turn_overtakes_the_queue_of_long_ones():
    order = []

    def turn(brief):
        with DeviceLock(CPU).held(brief):
            order.append(brief)
            time.sleep(0.05)

    threads = [threading.Thread(target=turn, args=[brief]) for brief in [False] * 8 + [True]]
    with DeviceLock(CPU).held():
        for thread in threads:
            thread.start()
        time.sleep(0.3)
    for thread in threads:
        thread.join()
    assert order.index(True) < 3


def test_the_lock_is_free_while_dynamo_compiles():
    lock, seen = DeviceLock(CPU), {}

    def backend(module, _):
        seen["compiling"] = lock._hold is not None
        return lambda *given: (seen.update(running=lock._hold is not None), module(*given))[1]

    with lock.held_except_while_compiling():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert seen == {"compiling": False, "running": True}


def test_inductor_times_under_the_lock_in_a_backward_pass_too(device, monkeypatch):
    lock, seen = DeviceLock(device), []
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda: seen.append(lock._hold is not None))
    x = torch.ones(2, device=device, requires_grad=True)
    with lock.held_except_while_compiling(), torch.enable_grad():
        y = x * 2
        y.register_hook(lambda _: (lock._give(), benchmarker.benchmark_gpu())[1])
        y.sum().backward()
    assert seen == [True]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no core to spare")
def test_only_the_holder_runs_on_the_reserved_core(monkeypatch):
    cores, seen = os.sched_getaffinity(0), []
    monkeypatch.setenv(RESERVED_CORE, str(max(cores)))

    def work():
        leave_reserved_core()
        with DeviceLock(CPU).held():
            seen.append(os.sched_getaffinity(0))
        seen.append(os.sched_getaffinity(0))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [{max(cores)}, cores - {max(cores)}]


def test_heads_that_share_their_keys_count_in_full():
    query, key = (torch.empty(2, n, 32, 16, device="meta", dtype=torch.half) for n in (6, 2))
    with FlopCount(Settings()) as count:
        torch.ops.aten._scaled_dot_product_flash_attention(query, key, key)
    assert count.flops == {"float16": 2 * 2 * query.numel() * 32}

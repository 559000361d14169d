import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from kernelwright.judge.workers import (
    Worker,
    WorkerCrashed,
    WorkerError,
    WorkerStopped,
    WorkerTimeout,
)


@pytest.fixture
def worker(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    worker = Worker("tests.judge.requests")
    yield worker
    worker.stop()


def test_a_worker_outlives_an_exception(worker):
    first = worker.call("process_id", 30)
    with pytest.raises(WorkerError, match="KeyError: 'missing'"):
        worker.call("fail", 30)
    assert worker.call("process_id", 30) == first


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("hang", WorkerTimeout, "no answer within"),
        ("crash", WorkerCrashed, "Segmentation fault"),
        ("die_while_replying", WorkerCrashed, "Killed"),
    ],
)
def test_a_hang_or_a_crash_costs_one_request(worker, function, error, message):
    first = worker.call("process_id", 30)
    with pytest.raises(error, match=message):
        worker.call(function, 1)
    assert worker.call("process_id", 30) != first


def test_waiting_for_the_device_is_no_hang(worker):
    with ThreadPoolExecutor(1) as thread:
        reply, seen = thread.submit(worker.call, "wait_for_device", 0.5, seconds=1), set()
        while not wait([reply], 0.01).done:
            seen.add(worker.is_waiting)
    assert (reply.result(), True in seen, worker.is_waiting) == ("done", True, False)


def test_another_thread_can_stop_a_request(worker):
    worker.call("process_id", 30)
    threading.Timer(0.3, worker.stop).start()
    with pytest.raises(WorkerStopped):
        worker.call("hang", 30)

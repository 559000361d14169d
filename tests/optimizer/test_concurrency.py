"""Threads, streams, other cards and CUDA graphs."""

import contextlib
import contextvars
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import kernelwright as kw
from kernelwright.base.errors import describe
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.optimizer import accept, api, first_calls, peers
from kernelwright.optimizer.dropin import build_drop_in
from kernelwright.optimizer.graphs import WHOLE, Form, compile_apart
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.plan import AUTOTUNED, PEERS
from kernelwright.optimizer.planner import _can_replay
from kernelwright.runtime import build, replay
from kernelwright.runtime.capturing import captured_into
from kernelwright.runtime.program import Kernel
from tests.optimizer.models import Mlp, Pair, Residual, images, rows
from tests.support import Function


def calls_in_threads(pair, inputs):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(torch.no_grad()(lambda x: pair.fast(x)), inputs))
    torch.testing.assert_close(results, [*map(pair.eager, inputs)], rtol=1e-4, atol=1e-4)
    assert kw.report(pair.fast)["calls"]["fallbacks"] == {}


def test_threads_share_a_module(device):
    pair = Pair.of(Mlp().to(device).eval(), rows().to(device), budget=0)
    calls_in_threads(pair, [rows().to(device) for _ in range(12)])
    assert kw.report(pair.fast)["calls"]["planned"] == 12


def test_kernels_are_compiled_in_threads_but_loaded_by_one(monkeypatch):
    compiling, loading = set(), []

    def compiled(function, kernel):
        compiling.add(threading.current_thread())
        return SimpleNamespace(_init_handles=lambda: loading.append(threading.current_thread()))

    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    for module in (build, first_calls):
        monkeypatch.setattr(module, "compiled_for_launch", compiled)
    kernels = [Kernel(name, "", (), 4, 1) for name in "abc"]
    plan = SimpleNamespace(operators=[SimpleNamespace(program=SimpleNamespace(kernels=kernels))])
    first_calls.preload_kernels(plan, SimpleNamespace(namespace=dict.fromkeys("abc")), None)
    assert compiling - {threading.current_thread()}
    assert loading == [threading.current_thread()] * 3


@pytest.fixture
def recorder(device, monkeypatch):
    """On the CPU, a stand-in that ends a spoilt capture as PyTorch does."""
    if device.type != "cpu":
        return
    card = SimpleNamespace(stream="default")

    @contextlib.contextmanager
    def graph(*_, **__):
        before, card.stream = card.stream, "side"
        try:
            yield
        except RuntimeError:
            raise RuntimeError("operation failed due to a previous error during capture")  # noqa: B904
        card.stream = before

    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), {}))
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: card.stream)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: vars(card).update(stream=stream))
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: None)


def test_a_spoilt_recording_tells_its_cause_and_leaves_the_caller_as_it_was(device, recorder):
    def waits(x):
        with contextlib.suppress(RuntimeError):
            x.sum().item()
        raise RuntimeError("it waited for the card")

    x, stream = torch.ones(4, device=device), torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match="during capture") as raised:
        replay.Recording(waits, [x], None, None)
    assert describe(raised.value) == "RuntimeError: it waited for the card"
    assert torch.cuda.current_stream() == stream
    assert torch.rand(64, device=device).std() > 0


def test_a_dead_graph_outlives_a_recording(device, recorder):
    x = torch.ones(4, device=device)
    old = [replay.Recording(torch.neg, [x], None, None)]
    watched = weakref.ref(old[0])

    def litter(x):
        cycle = [old.pop()]
        cycle.append(cycle)
        del cycle
        kept = [[] for _ in range(20 * gc.get_threshold()[0])]
        return x + len(kept), watched() is not None

    assert replay.Recording(litter, [x], None, None).outputs[1]
    assert gc.isenabled()


def test_a_recording_leaves_the_collector_off_if_it_was(device, recorder, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with captured_into(torch.cuda.CUDAGraph()):
        torch.ones(1, device=device)
    assert not gc.isenabled()


class Redone:
    """Stands in for a CUDA graph: it works on the recorded tensors, into the same outputs."""

    def __init__(self, function, inputs, pool, stream):
        self.function, self.inputs = function, list(inputs)
        self.outputs = function(*inputs)

    def replay(self):
        for old, new in zip(self.outputs, self.function(*self.inputs), strict=True):
            old.copy_(new)


@pytest.fixture
def replayer(device, monkeypatch):
    if device.type == "cpu":
        cuda = {
            "is_current_stream_capturing": lambda: False,
            "device": lambda _: contextlib.nullcontext(),
            "current_stream": lambda _: SimpleNamespace(),
            "graph_pool_handle": lambda: None,
            "Stream": lambda: None,
            "get_sync_debug_mode": lambda: 0,
            "set_sync_debug_mode": lambda _: None,
        }
        for name, stand_in in cuda.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(replay, "Recording", Redone)
    return replay.Replayer


def test_replays_read_new_inputs_and_live_weights_and_keep_old_outputs(replayer, device):
    def function(x, weight):
        product = x * weight
        return product, product.t()[1:]

    run, weight, results, expected = replayer(function, [0]), rows().to(device), [], []
    for step in range(6):
        weight = weight.clone() if step == 4 else weight.add_(1)
        x = rows().to(device)
        results.append(run([x, weight]))
        expected.append(function(x, weight))
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
    assert (run.recorded, run.replayed) == (2, 5)
    whole, part = results[-1]
    whole.zero_()
    assert not part.any()


def test_each_task_of_an_event_loop_gets_replays(replayer, device):
    run, x = replayer(lambda x: (x + 1,), [0]), rows().to(device)
    for _ in range(4):
        contextvars.copy_context().run(run, [x])
    assert run.replayed == 3


@pytest.mark.parametrize(
    ("function", "replays"),
    [
        (lambda x, at: x[at] * 2, True),
        (lambda x, at: x.index_put([x[:, 0] > 0], x[0]), False),
        (lambda x, at: torch.linalg.inv(x), False),
        (lambda x, at: x.mul_(2) + 1, False),
    ],
)
def test_graphs_that_wait_or_update_an_argument_are_not_replayed(function, replays):
    aten = to_aten(Function(function), [rows(4, 4), torch.arange(3)])
    assert _can_replay(Form((), {WHOLE: aten})) == replays


def test_a_view_of_an_input_is_never_replayed(replayer, device):
    run = replayer(lambda x: (x[1:], x + 1), [0])
    for _ in range(3):
        x = rows(20).to(device)[4:]
        assert run([x])[0].data_ptr() == x[1:].data_ptr()
    assert run.recorded == 0


def test_weights_that_keep_moving_end_the_recording(replayer, device):
    run, weights = replayer(lambda w: (w + 1,), []), [rows().to(device) for _ in range(140)]
    for weight in weights:
        assert torch.equal(run([weight])[0], weight + 1)
    assert run.recorded == replay.MOST_RECORDINGS + 2
    assert len(run._recordings) == replay.MOST_RECORDINGS


@pytest.mark.parametrize("device", [torch.device("cpu")])
@pytest.mark.parametrize(("replay_ms", "final_ms"), [(1, 2), (9, 3), (2.9, 3.1)])
def test_cuda_graphs_are_chosen_on_whole_model_time(replayer, monkeypatch, replay_ms, final_ms):
    """The card is made up, and so are the times. The last replay's lead does not repeat."""

    def measure(self, calls, rounds):
        for call in calls.values():
            call()
        ms = {"eager": 5, "reduce-overhead": 2, "torch.compile as a plan": 3, accept.OURS: final_ms}
        ms[f"torch.compile{accept.REPLAYED} as a plan"] = replay_ms
        return {name: [ms.get(name, 4) / 100] * rounds for name in calls}, dict.fromkeys(calls)

    def build(*given):
        built = build_drop_in(*given)
        built.dispatchers[0].replayer = replayer
        return built

    monkeypatch.setattr(Job, "on_card", True)
    monkeypatch.setattr(accept.Acceptance, "_measure", measure)
    monkeypatch.setattr(api, "build_drop_in", build)
    monkeypatch.setattr(peers, "compile_apart", lambda f, **_: compile_apart(f, backend="eager"))
    model = Mlp().eval()
    pair = Pair(kw.optimize(model, rows(), budget=0), model)
    report = kw.report(pair.fast)
    assert (report["cuda_graphs"], report["best_peer"]) == (replay_ms == 1, "reduce-overhead")
    assert set(report["times_ms"]) == {*PEERS, accept.OURS} - {AUTOTUNED}
    assert (api.dispatchers_of(pair.fast)[0]._traced is None) == (replay_ms == 1)
    for _ in range(3):
        pair.planned(rows())
    [used] = api.dispatchers_of(pair.fast)[0].replays
    assert used.replayed == (2 if replay_ms == 1 else 0)


@pytest.fixture
def replayed(monkeypatch):
    """A plan with CUDA graphs, whichever is faster."""
    entries = accept.Acceptance._entries
    monkeypatch.setattr(accept.Acceptance, "_entries", lambda *given: entries(*given)[-1:])
    monkeypatch.setattr(accept, "_Entry", lambda *given, new=accept._Entry: new(*given[:2]))
    pair = Pair.of(Residual().cuda().eval(), images().cuda(), budget=0)
    report = kw.report(pair.fast)
    assert report["cuda_graphs"], report["rejected"]
    assert {"reduce-overhead", "max-autotune"} < report["times_ms"].keys()
    return pair


@pytest.mark.gpu
def test_a_replayed_plan_keeps_the_contract(replayed):
    inputs = [images().cuda() for _ in range(12)]
    calls_in_threads(replayed, inputs)
    replayed.both(lambda module: module.stem.weight.data.mul_(2))
    with torch.inference_mode():
        for x in inputs[:3]:
            replayed.planned(x)
    Pair(copy.deepcopy(replayed.fast), replayed.eager).planned(inputs[0])

    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for stream, x in zip(streams, inputs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # work on any other stream would come too early
            results.append(replayed.fast(x + 1))
    torch.cuda.synchronize()
    expected = [replayed.eager(x + 1) for x in inputs]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)

    graph, x = torch.cuda.CUDAGraph(), inputs[0]
    with torch.cuda.graph(graph):  # the user's own
        result = replayed.fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, replayed.eager(x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_card_other_than_the_current_one():
    pair = Pair.of(Residual().to("cuda:1").eval(), images().to("cuda:1"), budget=0)
    for _ in range(3):
        pair.planned(images().to("cuda:1"))
    assert torch.cuda.current_device() == 0

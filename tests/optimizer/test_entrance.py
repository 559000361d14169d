"""The short way into Dynamo: it is taken, and it notices all that ``torch.compile`` would."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kernelwright as kw
from kernelwright.optimizer.api import dispatchers_of
from kernelwright.optimizer.backend import backend
from tests.optimizer.models import BATCH, HIDDEN, WIDTH, Mlp, Pair, rows

OTHER_PATH = "path that was not planned"
pytestmark = pytest.mark.filterwarnings("ignore:Kernelwright runs the original code")


def warm(model):
    pair = Pair.of(model, rows())
    pair.planned(rows())
    return pair


@contextlib.contextmanager
def long_ways(pair):
    entrance, taken = dispatchers_of(pair.fast)[0]._traced, []
    tracing = entrance.tracing
    entrance.tracing = lambda *call: taken.append(call) or tracing(*call)
    yield taken
    entrance.tracing = tracing


class Negating(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return -result if function is torch.relu else result


def test_only_a_change_takes_the_long_way():
    pair = warm(Mlp())
    with long_ways(pair) as taken:
        pair.planned(rows())
        assert not taken
        pair.both(lambda module: setattr(module, "gain", 3.0))
        pair.falls_back(OTHER_PATH, rows())
        pair.falls_back(OTHER_PATH, rows())
        pair.both(lambda module: setattr(module, "gain", 1.5))
        pair.planned(rows())
        assert len(taken) == 1
        torch.compiler.reset()
        pair.planned(rows())
        pair.planned(rows())
        assert len(taken) == 2


def test_modes_and_stances_take_effect_on_a_warm_plan():
    pair = warm(Mlp())
    for count in (1, 1, 2, 3):
        with torch.device("cpu"), contextlib.ExitStack() as modes:
            for _ in range(count):
                modes.enter_context(Negating())
            pair._call((rows(),), {})
    pair.planned(rows())
    with FlopCounterMode(display=False) as counter:
        pair.fast(rows())
    assert counter.get_total_flops() == 2 * BATCH * WIDTH * HIDDEN
    pair = warm(Mlp())
    with torch.compiler.set_stance("force_eager"):
        pair.falls_back(OTHER_PATH, rows())
    pair.planned(rows())


def test_the_backend_applies_a_mode_once():
    model, x = Mlp(), rows()
    with Negating():
        compiled = torch.compile(model, backend=backend, options={"force": True})
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


def test_an_error_leaves_dynamo_switched_off(monkeypatch):
    pair = warm(Mlp())
    with long_ways(pair) as taken, monkeypatch.context() as patch:
        patch.setitem(
            dispatchers_of(pair.fast)[0].refusal.__globals__, "call_traced", lambda *_: 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            pair.fast(rows())
    assert not taken
    assert torch._C._dynamo.eval_frame.set_eval_frame(None) is None


def test_inner_frames_never_run_another_backends_code():
    class Breaking(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Mlp()

        def forward(self, x):
            torch._dynamo.graph_break()
            return self.inner(x)

    pair = warm(Breaking())

    def wrong(graph, _):
        return lambda *given: [-result for result in graph(*given)]

    for _ in range(2):
        x = rows()
        negated = torch.compile(Breaking.forward, backend=wrong)(pair.fast, x)
        torch.testing.assert_close(negated, -pair.eager(x))
        pair.planned(rows())
        pair.planned(rows())
        dispatchers_of(pair.fast)[0].trace_afresh()


def test_a_warm_call_with_breaks_raises_dynamos_limit_and_prepares_no_more(monkeypatch):
    limits = []

    @torch.compiler.disable
    def note_limit():
        limits.append(torch._dynamo.config.recompile_limit)

    class TwoGraphs(Mlp):
        def forward(self, x):
            x = x.tanh()
            note_limit()
            return super().forward(x)

    usual, pair = torch._dynamo.config.recompile_limit, warm(TwoGraphs())
    [dispatcher] = dispatchers_of(pair.fast)
    assert len(dispatcher.graphs) == 2
    monkeypatch.delitem(dispatcher.refusal.__globals__, "tracing_settings")
    pair.planned(rows())
    assert limits[-2:] == [256, usual]  # the drop-in's call, and then eager's


def test_a_recurrent_graph_that_the_first_calls_miss_is_still_planned(tmp_path):
    class LeavesEarly(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.recurrent = nn.Linear(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH)

        def forward(self, x):
            hidden = self.first(x).relu()
            if x.abs().sum() == 0:
                return hidden
            return self.recurrent(hidden)[0]

    pair = Pair.of(LeavesEarly(), rows(2))  # the interpreter pays for each step
    kw.export(pair.fast, tmp_path)
    torch.compiler.reset()
    loaded = Pair(kw.load(tmp_path, pair.eager), pair.eager)
    loaded.planned(rows(2) * 0)
    loaded.planned(rows(2))
    assert dispatchers_of(loaded.fast)[0]._recurs  # or Dynamo has left the layer to eager

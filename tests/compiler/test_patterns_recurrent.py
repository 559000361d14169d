import dataclasses
import threading
from unittest import mock

import pytest
import torch
from torch import nn

from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.patterns import find_patterns
from kernelwright.compiler.patterns.recurrent_kernels import EMPTY, Split
from kernelwright.optimizer.graphs import compile_apart
from kernelwright.runtime.recurrent import opaque_recurrences
from kernelwright.search.candidates import candidate_named, library_candidates
from kernelwright.search.unmeasured import excess, shrunk
from tests.compiler.patterns_support import (
    H100,
    check,
    compiled_for_h100,
    favourite,
    optimized_kinds,
    pattern_of,
)
from tests.support import STRICT, TF32, run


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield
    torch.compiler.reset()


def layers_of(module, steps, batch, settings=STRICT):
    """The pattern of a recurrent module, and its inputs."""
    first, count = module.weight_hh_l0, module.num_layers * (1 + module.bidirectional)
    x = torch.randn(batch, steps, module.input_size).to(first).transpose(0, 1)
    parts = 1 + isinstance(module, nn.LSTM)
    state = [torch.randn(count, batch, module.hidden_size).to(first) for _ in range(parts)]

    def layers(x, *rest):
        given = (module.mode.lower(), x, list(rest[:parts]), list(rest[parts:]), module.bias)
        return torch.ops.kernelwright.recurrent(*given, module.num_layers, module.bidirectional)

    inputs = (x, *state, *(weight.detach() for weight in module._flat_weights))
    if x.numel() > 10_000:  # too slow to run
        traced = to_aten(type("Layers", (nn.Module,), {"forward": staticmethod(layers)})(), inputs)
        return find_patterns(traced, settings)[0].region, inputs
    return pattern_of(layers, inputs, settings)


def traced(module, *inputs):
    graphs = []

    def record(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph.forward

    compiled = compile_apart(type(module).forward, backend=record)
    return lambda: compiled(type(module).forward, (module, *inputs), {}), graphs


class Tagger(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, state=None):
        output, last = self.layers(x * 2, state)
        return output + 1, last


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (3, 500, 4)),
        (lambda: nn.GRU(4, 6, bias=False), (5, 4)),
    ],
)
def test_our_tracing_sees_one_node_and_follows_new_weights(layers, shape):
    model, x = Tagger(layers()), torch.randn(shape)
    call, graphs = traced(model, x)
    with opaque_recurrences():
        call()
    model.layers.weight_hh_l0 = nn.Parameter(model.layers.weight_hh_l0 * 2)
    torch.testing.assert_close(call(), model(x), check_stride=False)
    assert [graph.count("kernelwright.recurrent") for graph in graphs] == [1]

    call, graphs = traced(model, x)  # as anyone else compiles it
    call()
    assert not any("kernelwright.recurrent" in graph for graph in graphs)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("case", ["projection", "dropout", "gradients", "wrong state"])
def test_other_uses_run_the_module_itself(case):
    options = {"projection": {"proj_size": 3}, "dropout": {"dropout": 1.0}}.get(case, {})
    model, x = Tagger(nn.LSTM(4, 6, 2, **options)), torch.randn(5, 3, 4)
    state = (torch.ones(2, 2, 6),) * 2 if case == "wrong state" else None
    call, graphs = traced(model, x, state)
    with opaque_recurrences(), torch.set_grad_enabled(case == "gradients"):
        if state:
            with pytest.raises(RuntimeError, match="Expected hidden"):
                call()
        else:
            torch.testing.assert_close(call(), model(x))
    assert not any("recurrent" in target or "lstm" in target for g in graphs for target in g)


def test_a_packed_sequence_runs_the_module_itself():
    layers = nn.GRU(4, 6)
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 4), [5, 2, 1])
    call, graphs = traced(layers, packed)
    with opaque_recurrences():
        torch.testing.assert_close(call()[1], layers(packed)[1])
    assert not any("recurrent" in target or "gru" in target for g in graphs for target in g)


@pytest.mark.parametrize(
    ("layers", "batch", "choice"),
    [
        (lambda: nn.LSTM(5, 20, 2), 3, "units(32) batch(16) layers(1) warps(4)"),
        (lambda: nn.LSTM(5, 9, 4), 3, "units(16) batch(16) layers(2) warps(4)"),
        (lambda: nn.GRU(5, 9, 3), 1, "units(16) batch(16) layers(3) warps(4)"),
        (lambda: nn.GRU(5, 20, 2, bidirectional=True), 2, "units(16) batch(16) layers(1) warps(4)"),
        (lambda: nn.LSTM(1, 7, bias=False, bidirectional=True), 17, None),
        (lambda: nn.RNN(5, 9, nonlinearity="relu"), 2, None),
        (lambda: nn.RNN(5, 20, 2, bias=False), 2, "units(16) batch(16) layers(2) warps(4)"),
        (lambda: nn.GRU(5, 16, 2).bfloat16(), 2, "units(16) batch(16) layers(2) warps(4)"),
    ],
)
def test_every_form_is_right(layers, batch, choice, device):
    check(*layers_of(layers().to(device), 2, batch), choice)


@pytest.mark.parametrize("units", [16, 32])
def test_nan_stays_in_its_sample_even_if_it_looks_like_an_empty_slot(units, device):
    region, inputs = layers_of(nn.GRU(5, 20).to(device), 3, 4)
    inputs[0][1, 0, 2], inputs[0][0, 3, 1] = torch.nan, torch.inf
    inputs[1].view(torch.int32)[0, 1, 3] = EMPTY
    check(region, inputs, f"units({units}) batch(16) layers(1) warps(4)")


def test_tf32_is_within_what_cudnn_is_allowed():
    TF32.apply()
    region, inputs = layers_of(nn.GRU(5, 20), 4, 3, TF32)
    check(region, inputs, "units(16) batch(16) layers(1) warps(4)", TF32)
    with pytest.raises(AssertionError, match="error"):
        check(region, inputs, None, STRICT)
    assert not layers_of(nn.GRU(5, 20), 4, 3, Settings(matmul_tf32=True))[0].tf32


def test_programs_that_run_at_once_wait_for_each_other():
    """One launch for all ticks, as on a card, with a thread for each program."""
    from triton.runtime import interpreter

    region, inputs = layers_of(nn.LSTM(5, 20, 2), 3, 2)
    program = candidate_named(region, "units(16) batch(16) layers(2) warps(4)").program
    at_once = program.launcher.replace("card and card.multi_processor_count >= 4", "True")
    assert at_once != program.launcher
    builder, local = interpreter.interpreter_builder, threading.local()
    launch = interpreter.GridExecutor.__call__

    def in_threads(self, *args, **keywords):
        function, threads = self.fn, []

        def as_program(number, given):
            local.number = number
            function(**given)

        def start(**given):
            number = builder.grid_idx[0]
            threads.append(threading.Thread(target=as_program, args=(number, given), daemon=True))
            if len(threads) == self.grid[0]:
                for thread in reversed(threads):  # those that must wait start first
                    thread.start()
                for thread in threads:
                    thread.join(60)
                    assert not thread.is_alive()

        start.__wrapped__, start.__globals__["tl"] = function, function.__globals__["tl"]
        with mock.patch("inspect.getcallargs", lambda _, *a, **k: bind(function, *a, **k)):
            self.fn = start
            launch(self, *args, **keywords)

    def program_id(axis):
        number = interpreter.np.array([local.number], dtype="int32")
        return interpreter.TensorHandle(number, interpreter.tl.int32)

    bind = interpreter.inspect.getcallargs
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", in_threads),
        mock.patch.object(builder, "create_get_program_id", program_id),
    ):
        results = run(dataclasses.replace(program, launcher=at_once), inputs)
    torch.testing.assert_close(results, library_candidates(region)[0].program.load()(*inputs))


def test_no_product_of_a_narrow_lstm_is_too_shallow_for_tensor_cores():
    region, _ = layers_of(nn.LSTM(8, 8).bfloat16(), 5, 64)
    assert {choice["units"] for choice in region.choices(H100)} == {16}


def test_a_deep_lstm_fits_an_h100_and_waits_only_among_resident_programs():
    TF32.apply()
    region, _ = layers_of(nn.LSTM(128, 256, 6), 512, 10, TF32)
    splits = [Split(region.layers, *choice.values()) for choice in region.choices(H100)]
    assert {split.depth for split in splits} == {1, 2, 3, 6}
    assert all(split.programs <= H100.multiprocessors for split in splits)
    assert excess(shrunk(region, TF32)) < 1 < excess(region)
    steps = compiled_for_h100(favourite(region).program)["steps"]
    assert "wgmma" in steps and "ld.volatile.global.v4" in steps


def test_a_whole_model_runs_the_kernels(device):
    model = Tagger(nn.LSTM(4, 6, 2, batch_first=True)).to(device)
    assert optimized_kinds(model, torch.randn(2, 3, 4, device=device)) == ["recurrence"]

"""Builds regions from plain functions, and checks generated kernels against them."""

import contextlib
from unittest import mock

import torch
from torch import fx

from kernelwright.base.settings import Settings
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import find_regions
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.judge.verify import AS_GIVEN, verify
from kernelwright.runtime.interpreter import interpreting
from kernelwright.runtime.program import Program

STRICT, TF32 = Settings(), Settings(matmul_tf32=True, conv_tf32=True)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def sites_of(function, inputs, settings=STRICT, **options):
    aten = to_aten(Function(function), inputs)
    return aten, *find_regions(aten, settings, **options)


def values_of(aten, inputs):
    runner = fx.Interpreter(fx.GraphModule({}, aten.graph), garbage_collect_values=False)
    runner.run(*inputs)
    return runner.env


def region_of(function, inputs, settings=STRICT):
    """The function's one region, which must reach to its end, and the region's inputs."""
    aten, sites, skipped = sites_of(function, inputs, settings)
    assert (len(sites), skipped, sites[0].stopped_by) == (1, [], None)
    values = values_of(aten, [each.clone() if each.is_contiguous() else each for each in inputs])
    return sites[0].region, tuple(values[node] for node in sites[0].inputs)


def check_graph(graph, inputs, sites, schedule=None):
    """Run a graph with each site's kernels where its last node stands, against the plain graph."""
    graph.lint()
    plain = fx.Interpreter(fx.GraphModule({}, graph), garbage_collect_values=False)
    plain.run(*inputs)
    values = {node: plain.env[node] for node in graph.find_nodes(op="placeholder")}
    last, inside = {s.nodes[-1]: s for s in sites}, {node for s in sites for node in s.nodes}
    for node in graph.nodes:
        if site := last.get(node):
            given = tuple(values[source] for source in site.inputs)
            results = run(check(site.region, given, schedule or Schedule((16, 32, 16))), given)
            values |= zip(site.outputs, results, strict=True)
        elif node.op == "call_function" and node not in inside:
            args, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **keywords)
    for node in graph.output_node().all_input_nodes:
        torch.testing.assert_close(values[node], plain.env[node], rtol=1e-3, atol=1e-4)


@contextlib.contextmanager
def vectors_checked():
    """The interpreter ignores a promise of adjacent lanes, while a card relies on it."""
    from triton.runtime import JITFunction

    def checked(function, *args, **keywords):
        if function.fn.__name__ in ("load_flat", "store_flat"):
            offsets, width = torch.tensor(args[1].handle.data), int(args[-1])
            mask = torch.tensor(keywords["mask"].handle.data if "mask" in keywords else True)
            mask = mask.expand_as(offsets).reshape(-1, width)
            vectors = offsets.reshape(-1, width)[mask.any(1)]
            assert (mask == mask[:, :1]).all()
            assert (vectors == vectors[:, :1] // width * width + torch.arange(width)).all()
        return call(function, *args, **keywords)

    with interpreting():
        call = JITFunction.__call__
        with mock.patch.object(JITFunction, "__call__", checked):
            yield


def fresh_buffers_poisoned():
    """They hold NaN, so that an element that is never written shows."""
    allocate = torch.empty_strided

    def poisoned(*args, **options):
        tensor = allocate(*args, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

    return mock.patch("torch.empty_strided", poisoned)


def run(program, inputs, **keywords):
    on_cpu = inputs[0].device.type == "cpu"
    running = vectors_checked() if on_cpu else contextlib.nullcontext()
    with fresh_buffers_poisoned(), running:
        given = list(inputs)
        if program.packed:
            given[program.packed_input] = program.load("_pack")(given[program.packed_input])
        return program.load()(*given, **keywords)


def check(region, inputs, schedule, settings=STRICT, **options):
    """Generate, run and verify. Returns the program."""
    schedule = Schedule.parse(schedule) if isinstance(schedule, str) else schedule
    program = generate(region, schedule, **options)
    return verified(program, region, inputs, settings, schedule)


def verified(program, region, inputs, settings, name):
    """Runs the program against the region's specification."""
    reference = Program("reference", region.source("reference")).load()
    verdict = verify(
        lambda _, given: run(program, given),
        lambda _, given: reference(*given),
        {},
        inputs,
        inputs[0].device,
        settings,
        [AS_GIVEN],
    )
    assert verdict.failure is None, f"{region.operations}, {name}: {verdict.failure}"
    return program

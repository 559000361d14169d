"""Graph layers beside PyG's, sums beside cuSPARSE's, and what blocks and reordering gain."""

import copy
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.library import cusparse
from benchmarks.library.graph_inputs import GRAPHS, LOCALLY_DENSE, described, power_law
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.rows import race_against_fastest, require_agreement
from kernelwright.base.progress import progress
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import Call, peak_memory, time_calls, time_span
from kernelwright.ops import gnn
from kernelwright.ops.gnn import reference
from kernelwright.ops.gnn.structure import Structure
from kernelwright.optimizer.criteria import OURS

WIDTH, HEADS, SUMMED_WIDTHS, ROUNDS = 128, 4, (32, 64, 128, 256), 7
CHECKED_SHARE = 16  # of the targets, since float64 for every edge would not fit the card
EAGER, COMPILED, ROWS = "PyG", "PyG compiled", "rows"


class Layer(NamedTuple):
    name: str
    options: Mapping[str, Any]
    trains: bool = True


ATTENTION = [
    Layer(name, {"out_channels": WIDTH // HEADS, "heads": HEADS})
    for name in ("GATv2Conv", "TransformerConv")
]
MAX = [Layer("SAGEConv", {"out_channels": WIDTH, "aggr": "max"}, each) for each in (False, True)]


def _step(function: Any, edges: Any, inputs: Sequence[Tensor], gradient: Tensor | None) -> Any:
    """The result. With a ``gradient``, those of the inputs follow, and then the parameters'."""
    with torch.set_grad_enabled(gradient is not None):
        out = function(*inputs, edges)
    if gradient is None:
        return (out,)
    parameters = function.parameters() if isinstance(function, nn.Module) else ()
    return out.detach(), *torch.autograd.grad(out, [*inputs, *parameters], gradient)


class Check:
    """Ours runs on the whole graph, and the references on the edges into some of the targets."""

    def __init__(self, plain: Any, edges: Tensor, inputs: Sequence[Tensor], gradient: Any) -> None:
        nodes = len(inputs[0])
        self.chosen = torch.arange(nodes, device=edges.device) % CHECKED_SHARE == 0
        self.chosen[edges[1].bincount().argmax()] = True
        self.inputs, self.gradient = inputs, None if gradient is None else gradient.clone()
        if self.gradient is not None:
            self.gradient[~self.chosen] = 0
        some = edges[:, self.chosen[edges[1]]]
        wide = copy.deepcopy(plain).double() if isinstance(plain, nn.Module) else plain
        doubled = [each.detach().double().requires_grad_() for each in inputs]
        self.expected = self._found(plain, some, inputs), self._found(wide, some, doubled)

    def _found(self, function: Any, edges: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        gradient = None if self.gradient is None else self.gradient.to(inputs[0])
        out, *gradients = _step(function, edges, inputs, gradient)
        return [out[self.chosen], *gradients[: len(inputs)]]

    def __call__(self, name: str, ours: Any, edges: Any) -> None:
        for each in zip(self._found(ours, edges, self.inputs), *self.expected, strict=True):
            require_agreement(name, *each)


def _race(calls: Mapping[str, Call], peers: Sequence[str], device: torch.device) -> Result:
    return race_against_fastest(time_calls(calls, device, ROUNDS), peers)


def _layer_row(layer: Layer, graph: str, device: torch.device) -> Result:
    import torch_geometric.nn as pyg

    edges = power_law(GRAPHS[graph], device)
    theirs, ours = (getattr(at, layer.name)(WIDTH, **layer.options).to(device) for at in (pyg, gnn))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(GRAPHS[graph].nodes, WIDTH, device=device, requires_grad=True)
    gradient = torch.randn_like(x) if layer.trains else None
    torch.compiler.reset()
    field = {EAGER: theirs, COMPILED: torch.compile(theirs, dynamic=False), OURS: ours}
    calls = {name: partial(_step, each, edges, [x], gradient) for name, each in field.items()}
    calls[COMPILED]()
    # Ours is a first call, so the structure that it builds and keeps is counted.
    peaks = {name: peak_memory(call, device) for name, call in calls.items()}
    Check(theirs, edges, [x], gradient)(layer.name, ours, edges)
    work = f"{layer.name}, {'both passes' if layer.trains else 'forward'}"
    row = described(graph, GRAPHS[graph], edges) | {"work": work, "peak_bytes": peaks}
    return row | _race(calls, (EAGER, COMPILED), device)


def _layer_rows(layers: Sequence[Layer], device: torch.device) -> Iterator[Result]:
    return (_layer_row(layer, graph, device) for layer in layers for graph in GRAPHS)


def _normalized(edges: Tensor, nodes: int, dtype: torch.dtype) -> Tensor:
    """GCN's matrix."""
    j, i = reference.with_loops(edges, nodes)
    scales = i.bincount().to(dtype).rsqrt()
    with warnings.catch_warnings(action="ignore"):
        listed = torch.sparse_coo_tensor(torch.stack([i, j]), scales[i] * scales[j], (nodes, nodes))
        return listed.coalesce().to_sparse_csr()


def _sum_rows(device: torch.device) -> Iterator[Result]:
    for name, shape in GRAPHS.items():
        edges = power_law(shape, device)
        matrix, exact = (_normalized(edges, shape.nodes, t) for t in (torch.float32, torch.float64))
        graph = gnn.Graph(edges, shape.nodes)
        for width in SUMMED_WIDTHS:
            x = torch.randn(shape.nodes, width, device=device)
            peers: dict[str, Any] = {"torch.sparse": partial(torch.mm, matrix, x)}
            for each in cusparse.ALGORITHMS if device.type == "cuda" else ():
                peers[each] = cusparse.CachedProduct(matrix, x, each)
            calls = peers | {OURS: partial(gnn.aggregate, x, graph, "gcn", self_loops=True)}
            expected = matrix @ x, exact @ x.double()
            for each in (OURS, *peers):
                require_agreement(each, calls[each](), *expected)
            row = described(name, shape, edges) | {"work": f"{width} features"}
            yield row | _race(calls, list(peers), device)


def _build_ms(edges: Tensor, nodes: int, reorder: bool, blocks: bool) -> float:
    def build() -> None:
        structure = Structure(edges, nodes, nodes, reorder)
        for transposed in (False, True):
            structure.adjacency(False, transposed)
            if blocks:
                structure.blocks(transposed)

    return time_span(build, build, edges.device)


def _block_rows(device: torch.device) -> Iterator[Result]:
    """Ours is what a user gets by default, and where nodes are shuffled by ``reorder=True``."""
    for (kind, shape), shuffled in itertools.product(LOCALLY_DENSE.items(), (False, True)):
        nodes, edges = shape.nodes, power_law(shape, device)
        edges = torch.randperm(nodes, device=device)[edges] if shuffled else edges
        made = partial(gnn.Graph, edges, nodes)
        field = {ROWS: made(blocks=False), "blocks": made(blocks=True)}
        field |= {"reordered rows": made(blocks=False, reorder=True), OURS: made(reorder=shuffled)}
        built = {ROWS: _build_ms(edges, nodes, False, False)}
        built[OURS] = _build_ms(edges, nodes, shuffled, True)
        for dtype in ("float32", "bfloat16"):
            size = 4, nodes, HEADS, WIDTH // HEADS
            gradient, *inputs = torch.randn(size, dtype=getattr(torch, dtype), device=device)
            inputs = [each.requires_grad_() for each in inputs]
            check, calls = Check(reference.dot_attention, edges, inputs, gradient), {}
            for name, graph in field.items():
                check(name, gnn.dot_attention, graph)
                calls[name] = partial(_step, gnn.dot_attention, graph, inputs, gradient)
            work = f"{dtype}, {'shuffled' if shuffled else 'in order'}"
            row = described(kind, shape, edges) | {"work": work, "build_ms": built}
            yield row | _race(calls, [ROWS], device)


class Figure(NamedTuple):
    rows: Callable[[torch.device], Iterator[Result]]
    peer: str
    target: float | None = None
    memory_target: float | None = None


FIGURES = {
    "gnn-attention": Figure(partial(_layer_rows, ATTENTION), "the faster PyG", 3.0, 5.0),
    "gnn-max": Figure(partial(_layer_rows, MAX), "the faster PyG", 2.5),
    "gnn-spmm": Figure(_sum_rows, "the fastest cached cuSPARSE", 1.0),
    "gnn-blocks": Figure(_block_rows, "our own kernels for rows"),
}


def measure(name: str, request: Request) -> Result:
    figure, device, rows = FIGURES[name], torch.device(request.device), []
    torch.manual_seed(0)
    with DeviceLock(device).held():
        for row in figure.rows(device):
            progress(f"{name}: {row['graph']}: {row['work']}: {row['speedup']:.2f}x")
            rows.append(row)
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    targets = {"target": figure.target, "memory_target": figure.memory_target}
    return {"value": value, **targets, "peer": figure.peer, "rows": rows}


def _memory_saving(row: Result, peers: Sequence[str] = (EAGER, COMPILED)) -> float | None:
    """Against the leaner of the peers, even if that is the slower."""
    if not (peaks := row.get("peak_bytes", {})).get(OURS):
        return None
    return min(peaks[peer] for peer in peers) / peaks[OURS]


def headline(result: Result) -> str:
    def target(name: str) -> str:
        return f" (target {result[name]}x)" if result[name] else ""

    line = f"{result['value']:.2f}x the speed of {result['peer']}{target('target')}, "
    line += f"{min(row['speedup'] for row in result['rows']):.2f}x in the slowest row"
    if savings := [each for each in map(_memory_saving, result["rows"]) if each]:
        eager = [_memory_saving(row, [EAGER]) or 0.0 for row in result["rows"]]
        line += f"; {statistics.geometric_mean(savings):.1f}x less memory than the leaner PyG"
        line += f"{target('memory_target')}, {min(savings):.1f}x in the worst row, and "
        line += f"{statistics.geometric_mean(eager):.0f}x less than eager PyG"
    return line


def _cells(row: Result) -> dict[str, object]:
    cells = {"Graph": row["graph"], "Work": row["work"]}
    cells |= {f"{name}, ms": f"{ms:.2f}" for name, ms in row["ms"].items()}
    cells["Speedup"] = f"{row['speedup']:.2f}x"
    if _memory_saving(row):
        cells |= {f"{name}, GB": f"{peak / 1e9:.2f}" for name, peak in row["peak_bytes"].items()}
    return cells | {f"{k}, ms to build": f"{ms:.0f}" for k, ms in row.get("build_ms", {}).items()}


def section(results: list[Result]) -> list[str]:
    graphs = {
        row["graph"]: {key.title(): f"{row[key]:,}" for key in ("nodes", "edges", "hub")}
        for result in results
        for row in result["rows"]
    }
    lines = ["## The library's graph layers", ""]
    lines += ["[The method](graph-kernels.md#benchmarks). The hub is the highest degree.", ""]
    lines += table([{"Graph": name} | sizes for name, sizes in graphs.items()])
    for result in results:
        lines += [f"`{result['name']}`: {headline(result)}. {provenance(result)}.", ""]
        lines += table([_cells(row) for row in result["rows"]])
    return lines

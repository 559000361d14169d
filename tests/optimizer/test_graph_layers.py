"""PyG's layers, swapped for the library's."""

import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Batch, Data

import kernelwright as kw
from kernelwright.base.errors import BadInput
from kernelwright.base.files import import_file
from kernelwright.ops import gnn
from kernelwright.ops.gnn import structure
from kernelwright.ops.gnn.layers import attending
from kernelwright.ops.gnn.layers.swapping import Swapper
from kernelwright.optimizer import accept, graph_layers, pipeline
from kernelwright.optimizer.api import saved_of
from kernelwright.optimizer.graphs import Capture, capture
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.planner import _is_work_of_the_card
from tests.ops.gnn_support import awkward_edges

WIDTH = 4


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, edge_index, *more):
        for layer in self.layers[:-1]:
            x = F.dropout(layer(x, edge_index).tanh(), 0.2, self.training)
        return self.layers[-1](x, edge_index, *more)


class Pooled(Stack):
    def forward(self, data):
        return pyg.global_add_pool(super().forward(data.x, data.edge_index), data.batch, 2)


class Doubling(pyg.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def layer(name="SAGEConv", **options):
    return getattr(pyg, name)(WIDTH, WIDTH, **options)


def graph(nodes=12, device="cpu"):
    edges = awkward_edges(nodes, nodes, nodes + 4, seed=nodes, hub=2)
    return torch.randn(nodes, WIDTH, device=device), edges.to(device)


def batch(nodes):
    return Batch.from_data_list([Data(*graph(nodes)), Data(*graph(nodes + 1))])


@pytest.fixture
def untraced(monkeypatch):
    """Tracing PyG takes most of the time, and the swap does not depend on it."""
    monkeypatch.setattr(pipeline, "capture", lambda *_: Capture())
    monkeypatch.setattr(accept.Acceptance, "_peers", lambda *_, **__: {})


def forced(model, example, **options):
    return kw.optimize(model, example, force=True, budget=0, **options)


def calls(fast):
    return kw.report(fast)["calls"]


def test_all_four_are_swapped_and_the_model_is_not_changed(untraced, device):
    names = "GCNConv", "SAGEConv", "GATv2Conv", "TransformerConv"
    model = Stack(*map(layer, names)).to(device).eval()
    before = [(type(each), dict(vars(each))) for each in model.modules()]
    fast = forced(model, graph(device=device))
    report = kw.report(fast)
    assert report["graph_layers"] == {f"layers.{at}": name for at, name in enumerate(names)}
    assert report["verified"] and len(report["errors"]) == 3 and not report["cuda_graphs"]
    assert "graph layers" in report["summary"] and "layers.2 (GATv2Conv)" in str(report)
    other = graph(19, device)
    model.layers[0].bias.add_(1)
    torch.testing.assert_close(fast(*other), model(*other))
    assert calls(fast) == {"planned": 1, "fallbacks": {}}
    assert before == [(type(each), dict(vars(each))) for each in model.modules()]
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))


def test_training_follows_pyg(untraced, device):
    model = Stack(layer("GATv2Conv", dropout=0.3), layer(aggr="max")).to(device)
    twin, example = copy.deepcopy(model), graph(device=device)
    with torch.enable_grad():
        fast = forced(model, example, backward=True)
        for each in (fast, twin):
            optimizer = torch.optim.SGD(each.parameters(), 0.1)
            torch.manual_seed(1)
            each(*example).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert calls(fast) == {"planned": 1, "fallbacks": {}}


def test_a_wrong_kernel_is_caught(untraced, monkeypatch):
    right = attending.dot_attention
    monkeypatch.setattr(
        attending, "dot_attention", lambda q, k, v, *a, **o: right(k, q, v, *a, **o)
    )
    model, example = Stack(layer("TransformerConv")).eval(), graph()
    report = kw.report(fast := forced(model, example))
    assert not report["graph_layers"] and "signed inputs" in report["rejected"]["graph layers"]
    assert fast(*example).equal(model(*example))


def test_only_layers_that_are_exactly_pygs_are_swapped(untraced):
    replaced, watched = layer(), layer()
    replaced.update = lambda inputs: inputs + 1
    watched.register_forward_hook(lambda *_: None)
    others = [Doubling(WIDTH, WIDTH), replaced, watched, layer("GraphConv"), layer(aggr="std")]
    model = Stack(layer(), *others, layer("GATv2Conv", edge_dim=2)).eval()
    model.unused = layer()
    x, edges = graph()
    example = x, edges, torch.randn(edges.shape[1], 2)
    report = kw.report(fast := forced(model, example))
    assert report["graph_layers"] == {"layers.0": "SAGEConv"}
    reasons = "subclass", "update was", "hooks", "no kernels", "by std", "features", "does not call"
    assert all(a in b for a, b in zip(reasons, report["left_to_pytorch"], strict=True))
    torch.testing.assert_close(fast(*example), model(*example))


def test_later_changes_are_followed_and_counted(untraced):
    model, example = Stack(layer()).eval(), graph()
    fast = forced(model, example)
    model.layers[0].register_message_forward_hook(lambda _, given, out: 3 * out)
    torch.testing.assert_close(fast(*example), model(*example))
    model.layers[0] = Doubling(WIDTH, WIDTH)
    torch.testing.assert_close(fast(*example), model(*example))
    fast.double()(example[0].double(), example[1])
    reasons = "hooks on its messages", "none of the planned", "inputs differ"
    assert all(a in b for a, b in zip(reasons, calls(fast)["fallbacks"], strict=True))
    assert calls(fast)["planned"] == 0


def test_edge_weights_and_a_cache_pass_the_proof(untraced):
    x, edges = graph()
    example = x, edges, torch.rand(edges.shape[1])
    model = Stack(layer("GCNConv", cached=True), layer("GCNConv", improved=True)).eval()
    fast = forced(model, example)
    assert len(kw.report(fast)["graph_layers"]) == 2 and model.layers[0]._cached_edge_index is None
    torch.testing.assert_close(fast(*example), model(*example))


def test_batches_of_any_size_take_the_plan(untraced):
    model = Pooled(layer()).eval()
    fast, later = forced(model, batch(9)), batch(14)
    torch.testing.assert_close(fast(later), model(later))
    assert calls(fast) == {"planned": 1, "fallbacks": {}}


def test_a_compiled_plan_does_not_trace_each_batch_again():
    model = Pooled(layer("GraphConv")).eval()
    fast, later = forced(model, batch(9)), batch(14)
    assert saved_of(fast).plans[0].graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        assert fast(later).equal(model(later))
    assert "inputs differ" in next(iter(calls(fast)["fallbacks"]))


def hetero():
    kinds = [("a", "to", "a"), ("a", "by", "a")]
    x, edges = graph()
    model = pyg.HeteroConv({kind: layer() for kind in kinds})
    return model, ({"a": x}, dict.fromkeys(kinds, edges)), 2


def sequential():
    steps = [(layer(), "x, edges -> x"), nn.Tanh(), (layer("GCNConv"), "x, edges -> x")]
    return Stack(pyg.Sequential("x, edges", steps)), graph(), 2


CONTAINERS = {
    "hetero": hetero,
    "sequential": sequential,
    "shared": lambda: (Stack(*[layer()] * 3), graph(), 3),
    "basic": lambda: (pyg.GCN(WIDTH, WIDTH, 2, jk="cat"), graph(), 2),
    "alone": lambda: (layer(), graph(), 1),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_layers_are_reached_through_containers(name):
    model, example, count = CONTAINERS[name]()
    swapper = Swapper([*graph_layers.pyg_layers(model.eval())])
    result, seen = swapper.run(type(model).forward, model, example, {})
    assert [why for _, why in seen] == [None] * count
    torch.testing.assert_close(result, model(*example))


@pytest.mark.parametrize("alone", [False, True])
def test_the_plan_is_pickled_exported_and_loaded(untraced, tmp_path, alone):
    model, example = (layer() if alone else Stack(layer())).eval(), graph()
    fast = forced(model, example)
    folder = kw.export(fast, tmp_path / "out")
    kw.export(fast, tmp_path / "package", format="kernels")
    for each in (pickle.loads(pickle.dumps(fast)), kw.load(folder, model), copy.deepcopy(fast)):
        torch.testing.assert_close(each(*example), model(*example))
        assert calls(each) == {"planned": 1, "fallbacks": {}}
    kind = import_file(folder / "model_new.py", f"swapped_{alone}").ModelNew
    exported = kind(WIDTH, WIDTH) if alone else kind(layer())
    exported.load_state_dict(model.state_dict())
    torch.testing.assert_close(exported.eval()(*example), model(*example))
    assert kind.dispatchers[0].planned_calls == 1
    assert json.loads((folder / "report.json").read_text())["graph_layers"]
    assert "On the graph kernels" in (folder / "report.html").read_text()


@pytest.mark.parametrize("new_graph_ms", [0.5, 2.0])
def test_it_is_timed_and_serves_other_sizes_if_sorting_pays(untraced, monkeypatch, new_graph_ms):
    def on_new_graphs(calls, *given):
        first = next(structure._numbers)
        calls["kernelwright"](), calls["kernelwright"]()
        assert next(structure._numbers) == first + 3  # each call has sorted
        return {"eager": [1.0] * 5, "kernelwright": [new_graph_ms] * 5}

    def ranked(calls, device, rounds):
        return {name: [2.0 if name == "eager" else 1.0] * rounds for name in calls}

    monkeypatch.setattr(graph_layers, "time_calls", on_new_graphs)
    monkeypatch.setattr(accept, "time_calls", ranked)
    model, example, other = Stack(layer(), layer("GATv2Conv")).eval(), graph(), graph(15)
    gnn.aggregate(*example)
    fast = kw.optimize(model, example, budget=0)
    report = kw.report(fast)
    assert report["summary"] == "2.00x the speed of eager, with graph layers"
    assert report["graph_layers"] == {"layers.0": "SAGEConv"}
    assert [each["causes"] for each in report["gains"]["factors"]] == [["kernels"]]
    for given in (example, other):
        torch.testing.assert_close(fast(*given), model(*given))
    assert calls(fast)["planned"] == 1 + (new_graph_ms < 1)
    assert ("graphs of other sizes" in str(report)) == (new_graph_ms > 1)


def test_a_reference_that_does_not_fit_is_said_to(untraced, monkeypatch):
    message = pyg.SAGEConv.message

    def too_large(self, x_j):
        if x_j.dtype == torch.float64:
            raise torch.OutOfMemoryError("out of memory")
        return message(self, x_j)

    model = Stack(layer(), layer()).eval()
    model.layers[1].message = too_large.__get__(model.layers[1])
    with pytest.raises(BadInput, match=r"ran out of memory.*kernelwright\.ops\.gnn directly"):
        forced(model, graph())


def test_a_model_of_our_own_layers_is_never_replayed(device):
    model = Stack(gnn.SAGEConv(WIDTH, WIDTH)).to(device).eval()
    example = graph(device=device)
    [captured] = capture(Job(model, (example, {}))).graphs.values()
    [aten] = captured.forms[0].stages.values()
    assert not _is_work_of_the_card(aten)
    fast = forced(model, example)
    example[1].copy_(example[1].flip(0))
    torch.testing.assert_close(fast(*example), model(*example))
    assert kw.report(fast)["verified"] and calls(fast) == {"planned": 1, "fallbacks": {}}


@pytest.mark.gpu
def test_attention_wins_on_a_large_graph():
    model = Stack(pyg.GATv2Conv(64, 16, heads=4)).cuda()
    edges = torch.randint(50_000, (2, 2_000_000), device="cuda")
    with torch.enable_grad():
        example = torch.randn(50_000, 64, device="cuda"), edges
        report = kw.report(kw.optimize(model, example, budget=0, backward=True))
    print(report)
    assert report["plan"] == "graph layers" and report["verified"], report["rejected"]

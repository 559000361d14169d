"""The examples of the library, of decoding and of overlap."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import kernelwright as kw
from kernelwright import ops
from tests.manual import stand_ins
from tests.manual.reader import follows
from tests.overlap.conftest import alone  # noqa: F401

pytestmark = pytest.mark.long

SMALL_LAYERS = {"examples=calls": "examples=calls, min_weights=0"}
INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"


def drawn(device, dtype=torch.float32, **shapes):
    return {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}


def is_converted(model):
    return any(isinstance(each, ops.PackedLinear) for each in model.modules())


@follows("README.md", "ops.convert(")
def test_the_readmes_conversion(reader):
    pytest.importorskip("safetensors")
    model = nn.Sequential(nn.Linear(128, 64)).to(reader.device)
    reader.run(SMALL_LAYERS, model=model, calls=[torch.randn(64, 128, device=reader.device)])
    assert is_converted(model) and Path("model.safetensors").exists()


@follows("convert.md", "ops.convert(", "rotary_emb")
def test_converting(reader):
    model = stand_ins.checkpoint(hidden_size=128).to(reader.device)
    given = {"tokenizer": stand_ins.tokenizer(), "texts": ["the cat sat on a hat. " * 20]}
    names = reader.run(SMALL_LAYERS, model=model, **given)
    with torch.no_grad():
        assert torch.equal(names.model(**names.calls[0]).logits, model(**names.calls[0]).logits)
    assert is_converted(names.model)
    names.model.model.rotary_emb.to("meta")
    assert not reader.run().model.model.rotary_emb.inv_freq.is_meta


@follows("library.md", "ops.pack(", "ops.quantize_input(")
@torch.no_grad()
def test_linear_layers(reader):
    layer = nn.Linear(1024, 1024).to(reader.device, torch.bfloat16)
    x = torch.randn(8, 1024).to(layer.weight)
    names = reader.run(layer=layer, x=x, model=nn.Sequential(layer).eval())
    assert torch.equal(names.y, names.packed(x)) and kw.report(names.fast)["verified"]
    assert torch.equal(names.y, F.linear(x, names.weight, layer.bias))
    packed = ops.PackedLinear(ops.pack(layer.weight, "int8"))
    layers = dict.fromkeys(("q", "k", "v", "up", "gate", "down"), packed)
    assert reader.run(norm=nn.RMSNorm(1024).to(x), **layers).queries.shape == x.shape


@follows("attention.md", "attention_route(", "select_blocks(")
def test_attention(reader):
    shapes = {"q": (1, 4, 40, 32), "k": (1, 2, 40, 32), "v": (1, 2, 40, 32)}
    shapes |= {"cached_k": (1, 2, 90, 32), "cached_v": (1, 2, 90, 32), "mask": (40, 40)}
    given = drawn(reader.device, torch.bfloat16, **shapes)
    assert reader.run(**given).out.shape == shapes["q"]
    indices = drawn(reader.device, torch.bfloat16, index_q=(1, 2, 40, 32), index_k=(1, 40, 32))
    assert reader.run(**indices).out.shape == shapes["q"]


@follows("attention.md", "use_sparse_attention(")
def test_sparse_attention_in_transformers(reader):
    from tests.ops.test_sparse_attention_transformers import tiny_model

    prompt = torch.randint(50, (1, 14), device=reader.device)
    call = {"...": "prompt, max_new_tokens=2"}
    names = reader.run(call, model=tiny_model(reader.device), prompt=prompt)
    assert names.model.config._attn_implementation == "kernelwright"


@follows("graph-kernels.md", "gnn.aggregate(")
def test_graph_kernels(reader):
    heads = dict.fromkeys(("source", "target", "q", "k", "v"), (9, 2, 16))
    given = drawn(reader.device, x=(9, 16), att=(2, 16), **heads)
    edges = torch.randint(9, (2, 30), device=reader.device)
    names = reader.run(edge_index=edges, nodes=9, **given)
    again = names.gnn.dot_attention(names.q, names.k, names.v, names.graph)
    torch.testing.assert_close(again, names.y)


@follows("graphs.md", "GATv2Conv(", "kw.optimize(")
def test_graph_layers(reader):
    pyg = pytest.importorskip("torch_geometric.nn")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2 = pyg.GCNConv(128, 16), pyg.GCNConv(16, 4)

        def forward(self, x, edge_index):
            return self.conv2(self.conv1(x, edge_index).relu(), edge_index)

    theirs = pyg.GATv2Conv(128, 32, heads=4).to(reader.device)
    x, edges = torch.randn(9, 128).to(reader.device), torch.randint(9, (2, 30)).to(reader.device)
    names = reader.run(pyg_conv=theirs, x=x, edge_index=edges)
    torch.testing.assert_close(names.out, theirs(x, edges), atol=1e-4, rtol=1e-4)
    forced = {"edge_index))": "edge_index), force=True)"}  # since so small a graph gains nothing
    fast = reader.run(forced, model=Network().to(reader.device).eval()).fast
    assert kw.report(fast)["graph_layers"] == {"conv1": "GCNConv", "conv2": "GCNConv"}


@follows("graphs.md", "examples/cora.py")
def test_cora(reader):
    pytest.importorskip("torch_geometric")
    nodes = np.arange(12)
    arrays = {"x": np.eye(12), "y": nodes % 3, "edge_index": np.stack([nodes, nodes[::-1]])}
    np.savez("cora.npz", train_idx=nodes[:6], test_idx=nodes[6:], **arrays)
    assert "GATv2" in reader.run({"DIR/cora.npz": "cora.npz --epochs 2 --seeds 1"})[0]


@follows("tables.md", "PackedTable(")
def test_tables(reader):
    features, indices = torch.randint(9, (300, 64)).float(), torch.tensor([7, 299, 0])
    names = reader.run(features=features, indices=indices)
    assert torch.equal(names.rows.cpu(), features[indices])
    assert torch.equal(names.table[indices], names.rows)


@follows("overlap.md", "linear_all_reduce", "def summed")
def test_overlap(reader, alone):  # noqa: F811
    """In a group of one. tests/overlap has two ranks."""
    given = drawn(reader.device, torch.bfloat16, x=(512, 64), weight=(64, 64))
    names = reader.run(group=dist.group.WORLD, **given)
    torch.testing.assert_close(names.y, F.linear(names.x, names.weight))
    names = reader.run(mlp=nn.Linear(64, 64).to(names.x))
    torch.testing.assert_close(names.y, names.mlp(names.x))


@follows("README.md", "kernelwright generate")
def test_the_readmes_decoding(reader, capfd):
    stand_ins.checkpoint(INSTRUCT)
    reader.run()
    assert capfd.readouterr().out.strip()  # the text is streamed to the descriptor itself


@follows("generate.md", "France", "kw.generate(", "--prompt-file", "calibrate-reset")
def test_generating(reader, capfd):
    stand_ins.checkpoint(INSTRUCT, BASE, "MODEL")
    Path("question.txt").write_text("Where is the cat?\n")
    Path("problems.txt").write_text("the cat\nthe rat\n")
    for _ in range(3):
        reader.run()
        assert capfd.readouterr().out.strip()
    assert "of 32 tokens" in reader.run({"4096": "16"})[0]


@follows("sampling.md", "generator.generate(", "ReSETLogitsProcessor(")
def test_sampling(reader):
    from kernelwright.decode import Generator

    model, tokenizer = stand_ins.checkpoint().to(reader.device), stand_ins.tokenizer()
    reader.run(generator=Generator(model, tokenizer=tokenizer), prompt="the cat")
    inputs = tokenizer("the cat", return_tensors="pt").to(reader.device)
    reader.run(model=model, tokenizer=tokenizer, inputs=inputs)


@follows("decode.md", "decode-schedule")
def test_schedules(reader):
    stand_ins.checkpoint("MODEL", max_position_embeddings=4096)
    assert "accepted" in reader.run()[1]


@follows("decode-floor.md", "decode-floor")
def test_the_decode_floor(reader):
    stand_ins.checkpoint(BASE, "Qwen/Qwen2.5-7B")
    briefly = {"--random-weights": "--random-weights --contexts 64 --processes 1 --json"}
    first, second = reader.run(briefly)
    assert json.loads(first)["rows"] and "ours executor" in second

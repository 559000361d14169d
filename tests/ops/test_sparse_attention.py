"""Selection and block-sparse attention, tested apart since a near tie changes the selection."""

import contextlib

import pytest
import torch

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.measure.compare import compare
from kernelwright.measure.timer import captured
from kernelwright.ops import (
    SparseAttention,
    block_sparse_attention,
    select_blocks,
    sparse_attention,
    sparse_attention_route,
)
from kernelwright.ops.attention import reference, selection, sparse
from kernelwright.ops.attention.problems import Selection, Sparse
from kernelwright.ops.attention.routes import target_of
from kernelwright.runtime.interpreter import interpreting
from tests.ops.test_attention import (
    BFLOAT,
    CACHED,
    HALF,
    SINGLE,
    failure,
    fresh_memory_holds_nan,  # noqa: F401
    tensors,
)

KEY_OUTER = {"key_outer": 1, "rows": 64, "warps": 4, "stages": 2, "span": 5, "chunk": 20}
QUERY_OUTER = {"key_outer": 0, "rows": 16, "keys": 16, "warps": 4, "stages": 2, "splits": 1}


def kernels_on(device):
    return interpreting() if device.type == "cpu" else contextlib.nullcontext()


def index_tensors(device, dtype, queries, keys, heads=2, depth=24, batch=1):
    """Small integers, whose products are exact in any order, and often tie."""
    shapes = (batch, queries, heads, depth), (batch, keys, depth)
    q, k = (torch.randint(-3, 4, shape).to(device, dtype) for shape in shapes)
    return q.transpose(1, 2), k


def padding_and_start(device, queries, keys):
    """One sample is padded on the left, past its first query. The other has unused cache."""
    key_mask = torch.ones(2, keys, dtype=torch.bool, device=device)
    key_mask[0, : keys - queries + 1] = False
    return {"key_mask": key_mask, "query_start": torch.tensor([keys - queries, 30], device=device)}


def sparse_failure(got, q, k, v, picks, block_size, key_mask=None, query_start=None):
    """Against dense attention under the mask that the picks stand for."""
    queries, key = q.shape[2], torch.arange(k.shape[2], device=q.device)
    start = len(key) - queries if query_start is None else query_start.view(-1, 1, 1, 1)
    mask = (picks[..., None] == key // block_size).any(3)
    mask &= key <= start + torch.arange(queries, device=q.device)[:, None]
    if key_mask is not None:
        mask &= key_mask[:, None, None]
    return failure(got, q, k, v, mask.repeat_interleave(q.shape[1] // k.shape[1], 1))


def test_the_reference_selects_by_the_best_visible_key():
    k = torch.tensor([1.0, 5, -2, -3, 5, 0, -9, 7]).view(1, 8, 1)
    picks = select_blocks(torch.ones(1, 1, 8, 1), k, block_size=2, top_k=3)[0, 0].tolist()
    assert picks[::2] == [[0, -1, -1], [1, 0, -1], [2, 0, 1], [3, 0, 2]]
    picks = select_blocks(torch.ones(1, 1, 2, 1), k, block_size=2, top_k=1, local_blocks=0)
    assert picks.flatten().tolist() == [0, 3]


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "block_size", "local_blocks"),
    [
        (BFLOAT, 21, 21, 4, 1),
        (HALF, 3, 75, 12, 2),
        (SINGLE, 2, 700, 150, 0),
        (BFLOAT, 1, 900, 128, 1),
    ],
)
def test_selection(device, dtype, queries, keys, block_size, local_blocks):
    given = index_tensors(device, dtype, queries, keys)
    options = {"block_size": block_size, "top_k": 3, "local_blocks": local_blocks}
    expected = reference.select_blocks(*given, None, None, *options.values())
    assert torch.equal(select_blocks(*given, **options, force=True), expected)


@pytest.mark.parametrize("is_padded", [False, True])
def test_selection_in_chunks(device, is_padded):
    q, k = index_tensors(device, HALF, 5, 67, heads=1, batch=2)
    k[1, 3, 0], k[1, 20] = torch.nan, -k[1, 20].abs()
    positions = padding_and_start(device, 5, 67).values() if is_padded else (None, None)
    problem = Selection.of(q, k, *positions, 16, 4, 1)
    expected = reference.select_blocks(q, k, *positions, 16, 4, 1)
    choice = selection.choice_for(problem, target_of(device)) | {"tokens": 3, "programs": 4}
    with kernels_on(device):
        assert torch.equal(selection.launch(problem, choice, q, k, *positions), expected)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("choice", "dtype"),
    [(KEY_OUTER, BFLOAT), (QUERY_OUTER, SINGLE), (QUERY_OUTER | {"splits": 2}, HALF)],
    ids=["key-outer", "query-outer", "split"],
)
def test_any_picks_give_the_attention_of_their_mask(device, choice, dtype, is_padded):
    """They repeat, lie in the future or name no block. Chunks cross heads, and jobs split lists."""
    queries = 13 if choice["key_outer"] else 3
    q, k, v = tensors(device, dtype, queries, 70, (6, 2), depth=20, width=12, batch=2)
    picks = torch.randint(-2, 6, (2, 2, queries, 3), device=device)
    picks[0, 0, 0] = 2**32
    positions = padding_and_start(device, queries, 70) if is_padded else {}
    given = q, k, v, picks, positions.get("key_mask"), positions.get("query_start")
    with kernels_on(device):
        got = sparse.launch(Sparse.of(*given, 20), choice, *given, 20**-0.5)
    for result in got, reference.block_sparse_attention(*given, 20, 20**-0.5):
        assert sparse_failure(result, q, k, v, picks, 20, **positions) is None


@pytest.mark.parametrize("choice", [KEY_OUTER, QUERY_OUTER])
def test_unused_cache_is_never_read(device, choice):
    q, k, v = tensors(device, HALF, 2, 32)
    picks = torch.arange(2, device=device).expand(1, 1, 2, 2)
    dirty = (x.index_fill(2, torch.arange(20, 32, device=device), torch.nan) for x in (k, v))
    given = q, *dirty, picks, None, torch.tensor([18], device=device)
    with kernels_on(device):
        got = sparse.launch(Sparse.of(*given, 16), choice, *given, 32**-0.5)
    assert failure(got, q, k[:, :, :20], v[:, :, :20], **CACHED) is None


def test_decode_with_the_published_sizes(device):
    q, k, v = tensors(device, BFLOAT, 1, 2500, (16, 1), 128)
    index = index_tensors(device, BFLOAT, 1, 2500, heads=1, depth=128)
    picks = reference.select_blocks(*index, None, None, 128, 16, 1)
    got = sparse_attention(q, k, v, *index, force=True)
    assert sparse_failure(got, q, k, v, picks, 128) is None


def test_while_every_block_fits_it_is_dense_attention(device):
    given = *tensors(device, HALF, 3, 32), *index_tensors(device, HALF, 3, 32, heads=1)
    options = {"block_size": 16, "top_k": 2}
    for force, route in (False, "dense"), (True, "kernel"):
        assert sparse_attention_route(*given, **options, force=force).name == route
        got = sparse_attention(*given, **options, force=force)
        assert failure(got, *given[:3], **CACHED) is None
    longer = sparse_attention_route(*given, block_size=15, top_k=2)
    assert longer.name == ("reference" if device.type == "cpu" else "kernel")


def test_prefill_holds_blocks_and_decode_splits_them():
    target = target_of(torch.device("cpu"))
    for queries, keys in (2**17, 2**17), (2**20, 2**20):
        problem = Sparse(1, 64, 4, queries, keys, 128, 128, BFLOAT)
        choice = sparse.choice_for(problem, target)
        assert choice["key_outer"] and choice["chunk"] * 16 * 16 * 264 <= sparse.SCRATCH_BYTES
    assert sparse.choice_for(Sparse(8, 64, 4, 1, 2**17, 128, 128, BFLOAT), target)["splits"] > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index_key": torch.ones(1, 1, 9, 8)}, "3 dimensions"),
        ({"index_key": torch.ones(1, 9, 4)}, "index_query must be"),
        ({"index_key": torch.ones(1, 8, 8)}, "index branch"),
        ({"index_query": torch.ones(1, 2, 3, 8)}, "index branch"),
        ({"index_key": torch.ones(1, 9, 8).half()}, "index_key must be float32"),
        ({"index_key": torch.ones(1, 2, 8)}, "cannot be the last"),
        ({"key_mask": torch.ones(1, 9)}, "key_mask must be bool"),
        ({"key_mask": torch.ones(1, 8).bool()}, r"key_mask must be \[1, 9\]"),
        ({"query_start": torch.zeros(2).long()}, "query_start must be"),
        ({"query_start": 3}, "takes tensors"),
        ({"block_size": 0}, "block_size"),
        ({"top_k": 0}, "top_k"),
    ],
)
def test_bad_input(change, message):
    index = {"index_query": torch.ones(1, 1, 3, 8), "index_key": torch.ones(1, 9, 8)}
    with pytest.raises(BadInput, match=message):
        sparse_attention(*tensors("cpu", SINGLE, 3, 9), **index | change)


def test_bad_block_indices():
    given = tensors("cpu", SINGLE, 3, 9)
    for picks in torch.zeros(1, 1, 3, 2), torch.zeros(1, 2, 3, 2).int():
        with pytest.raises(BadInput, match="block_indices must be"):
            block_sparse_attention(*given, picks)


@pytest.mark.parametrize("force", [False, True])
def test_the_operators_pass_opcheck(device, force):
    qkv, index = tensors(device, HALF, 2, 20), index_tensors(device, HALF, 2, 20, heads=1)
    picks = select_blocks(*index, block_size=16, top_k=1)
    for name, arguments in {
        "select_blocks": (*index, None, None, 16, 1, 1, force),
        "block_sparse_attention": (*qkv, picks, None, None, 16, None, force),
        "sparse_attention": (*qkv, *index, None, None, 16, 1, 1, None, force),
    }.items():
        checks = torch.library.opcheck(getattr(torch.ops.kernelwright, name), arguments)
        assert set(checks.values()) == {"SUCCESS"}


def test_the_module_compiles_whole_and_refuses_a_backward_pass(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    module = torch.compile(SparseAttention(block_size=8, top_k=2), fullgraph=True, backend=backend)
    q, k, v = tensors(device, SINGLE, 3, 40, batch=2)
    index = index_tensors(device, SINGLE, 3, 40, heads=1, batch=2)
    positions = padding_and_start(device, 3, 40)
    picks = reference.select_blocks(*index, *positions.values(), 8, 2, 1)
    got = module(q.clone().requires_grad_(), k, v, *index, **positions)
    assert sparse_failure(got.detach(), q, k, v, picks, 8, **positions) is None
    with pytest.raises(KernelwrightError, match="no backward pass"):
        got.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 700])
def test_both_orders_and_a_cuda_graph_at_the_published_sizes(queries):
    device, keys, results = torch.device("cuda:0"), 5000, []
    q, k, v = tensors(device, BFLOAT, queries, keys, (32, 2), 128, batch=2)
    index = index_tensors(device, BFLOAT, queries, keys, depth=128, batch=2)
    graph = captured([lambda: results.append(sparse_attention(q, k, v, *index))], device)
    index[0].random_(-3, 4)
    graph.replay()
    picks = reference.select_blocks(*index, None, None, 128, 16, 1)
    assert sparse_failure(results[-1], q, k, v, picks, 128) is None
    assert torch.equal(select_blocks(*index), picks)
    given = q, k, v, picks, None, None
    problem = Sparse.of(*given, 128)
    for choose in sparse.choice_for, sparse.query_outer_choice:
        choice = choose(problem, target_of(device))
        got = sparse.launch(problem, choice, *given, 128**-0.5)
        assert sparse_failure(got, q, k, v, picks, 128) is None, choice


@pytest.mark.parametrize("choice", [KEY_OUTER, QUERY_OUTER])
def test_offsets_beyond_32_bits(device, choice):
    """On the CPU, only the pages that are touched take any memory."""
    storage = torch.empty(2**31 + 2**10, dtype=HALF, device=device)
    strides = 0, 16, 2**30, 1
    q, k = (storage.as_strided((1, 1, 3, 16), strides, at).normal_() for at in (0, 16))
    picks = torch.arange(3, device=device).expand(1, 1, 3, 3)
    given = q, k, k, picks, None, None
    with kernels_on(device):
        got = sparse.launch(Sparse.of(*given, 1), choice, *given, 0.25)
    exact = reference.block_sparse_attention(
        q.double(), k.double(), k.double(), *given[3:], 1, 0.25
    )
    assert compare(got, exact.half(), exact).failure is None

"""Einsums become products that give PyTorch's values in PyTorch's layout."""

import random

import pytest
import torch
from torch import fx

from kernelwright.compiler.graph.builder import operation
from tests.support import check_graph, sites_of


def random_einsum(rng):
    sizes = {label: rng.choice([1, 2, 3, 9]) for label in "abcAZ"}
    dots = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 0, 1, 2]))]
    terms, inputs = [], []
    for _ in range(rng.randint(2, 4)):
        labels = rng.sample(sorted(sizes), rng.randint(0, 4))
        shape = [sizes[label] for label in labels]
        if rng.random() < 0.5:
            at = rng.randint(0, len(labels))
            labels.insert(at, "...")
            shape[at:at] = dots[rng.randint(0, len(dots)) :]
        shape = [1 if rng.random() < 0.1 else size for size in shape]
        order = rng.sample(range(len(shape)), len(shape))
        stored = torch.randn([shape[dim] for dim in order])
        inputs.append(stored.permute([order.index(dim) for dim in range(len(shape))]))
        terms.append(labels)
    equation = " , ".join(map("".join, terms))
    if rng.random() < 0.75:
        used = sorted({label for labels in terms for label in labels})
        equation += "->" + "".join(rng.sample(used, rng.randint(0, len(used))))
    pairs = [rng.sample(range(left), 2) for left in range(len(terms), 1, -1)]
    return equation, inputs, [at for pair in pairs for at in pair] if rng.random() < 0.3 else None


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_random_equations_keep_their_values_and_layout(first_seed):
    cases = [random_einsum(random.Random(seed)) for seed in range(first_seed, first_seed + 20)]
    inputs = [tensor for _, tensors, _ in cases for tensor in tensors]

    def einsums(*given):
        left = iter(given)
        return [
            torch.ops.aten.einsum(equation, [next(left) for _ in tensors], path=path)
            for equation, tensors, path in cases
        ]

    aten, _, _ = sites_of(einsums, inputs)
    assert "einsum" not in map(operation, aten.graph.nodes)
    assert "matmul" in map(operation, aten.graph.nodes)
    wide = [tensor.double() for tensor in inputs]
    results = fx.GraphModule({}, aten.graph)(*wide)
    for got, wanted, (equation, *_) in zip(results, einsums(*wide), cases, strict=True):
        torch.testing.assert_close(got, wanted, msg=equation)
        assert got.squeeze().stride() == wanted.squeeze().stride(), equation


def test_factors_are_read_in_place_and_a_pointwise_factor_joins_the_tail(device):
    def chunked(queries, keys, decay, values):
        equation = "blhn,bshn,bhls,bshp->blhp"
        return torch.ops.aten.einsum(equation, [queries, keys, decay.exp(), values])

    shapes = (2, 20, 3, 16), (2, 24, 3, 16), (2, 3, 20, 24), (2, 24, 3, 8)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    aten, sites, skipped = sites_of(chunked, inputs)
    assert (skipped, [site.region.operations[-1] for site in sites]) == ([], ["mul", "matmul"])
    outside = set(aten.graph.nodes).difference(*(site.nodes for site in sites))
    assert set(map(operation, outside)) == {"", "permute", "alias"}
    check_graph(aten.graph, inputs, sites)


@pytest.mark.parametrize(("dtype", "products"), [(torch.float32, 0), (torch.bfloat16, 1)])
def test_a_short_sum_is_no_product_unless_its_terms_would_be_rounded(dtype, products):
    inputs = [torch.randn(5, 3, dtype=dtype), torch.randn(3, 40, dtype=dtype)]
    _, sites, skipped = sites_of(lambda a, b: torch.einsum("ik,kj", a, b), inputs)
    assert (len(sites), skipped) == (products, [])


@pytest.mark.parametrize(
    ("equation", "dtypes", "reason"),
    [
        ("ii,ij->j", [torch.float32] * 2, "a diagonal"),
        ("ij->ji", [torch.float32], "it has no product"),
        ("ij,ij->ij", [torch.float32, torch.float16], "operands of different dtypes or devices"),
    ],
)
def test_what_stays_an_einsum_is_reported(equation, dtypes, reason):
    inputs = [torch.randn(9, 9, dtype=dtype) for dtype in dtypes]
    aten, sites, skipped = sites_of(lambda *given: torch.einsum(equation, *given), inputs)
    assert (sites, skipped) == ([], [f"einsum: {reason}"])
    assert "einsum" in map(operation, aten.graph.nodes)

"""The index, beside a search of every vector."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.library import ivf as figure
from kernelwright.apps.mixture import IVFIndex, index_files
from kernelwright.apps.mixture import index as searching
from kernelwright.base.errors import BadInput
from kernelwright.ops import settings

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(searching, "EM_ITERATIONS", 3)


def filled(x, nlist, **options):
    index = IVFIndex(x.shape[1], nlist, **options)
    index.train(x)
    index.add(x)
    return index


def assert_nearest(found, queries, x, allowed):
    distances = (queries[:, None].double() - x).square().sum(2).where(allowed, torch.inf)
    padded = torch.nn.functional.pad(distances, (0, found[0].shape[1]), value=torch.inf)
    nearest, ids = padded.topk(found[0].shape[1], largest=False)
    torch.testing.assert_close(found[0], nearest.float())
    assert torch.equal(found[1], ids.where(nearest.isfinite(), -1))


@pytest.mark.parametrize("seed", range(6))
def test_a_search_finds_the_nearest_in_the_probed_lists_once_each(device, seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(searching, "CANDIDATES_AT_ONCE", 500)
    depth, nlist = draw.randint(2, 20), draw.randint(2, 17)
    x, queries = (torch.randn(220, depth, device=device) + 100 * (seed % 2)).tensor_split([200])
    index = IVFIndex(depth, nlist, nprobe=draw.randint(1, nlist), device=device)
    index.train(x)
    for end in (3, 3, 200):  # most lists are empty at first
        index.add(x[index.ntotal : end])
        homes, probes = index._joined()[1], index._trained().probes(queries, index.nprobe)
        allowed = (homes[None, :, :, None] == probes[:, None, None]).flatten(2).any(2)
        assert_nearest(index.search(queries, draw.randint(1, 40)), queries, x[:end], allowed)
    assert 0 < (homes[:, 1] >= 0).sum() < len(x)


def test_probing_every_list_is_exact_through_the_kernel(device, monkeypatch):
    x = torch.randn(90, 5, device=device)
    index = filled(x, 4, nprobe=99, device=device)
    monkeypatch.setattr(settings, "has_kernels", lambda device: True)
    assert_nearest(index.search(x[:3], 100), x[:3], x, torch.tensor(True, device=device))


def test_one_probe_finds_a_stored_vector_beside_tighter_lists(device):
    x = torch.randn(400, 8, device=device) * torch.rand(400, 1, device=device)
    assert filled(x, 20, device=device).search(x, 1)[1].flatten().tolist() == list(range(400))


def test_only_border_vectors_join_a_second_list():
    index = IVFIndex(2, 2)
    index.train(
        np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[-9, 0], [9, 0]], 100, 0)
    )
    index.add(np.array([[-9, 0], [9, 0], [0, 30]]))
    assert index.search([[-9, 0], [9, 0]], 3)[1].tolist() == [[0, 2, -1], [1, 2, -1]]


def test_arrays_give_arrays_and_the_index_keeps_its_own_copy():
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    index, queries = filled(x, 3, nprobe=3), x.copy()
    x[:] = 0
    distances, ids = index.search(queries, 1)
    assert (distances.dtype, ids.dtype) == (np.float32, np.int64)
    assert not distances.any() and ids[:, 0].tolist() == list(range(60))
    assert index.search(x[:0], 4)[1].shape == (0, 4)


def test_an_empty_index_and_one_of_equal_vectors():
    index, x = IVFIndex(2, 3), np.ones((5, 2))
    index.train(x)
    assert index.is_trained and index.search(x[:1], 2)[1].tolist() == [[-1, -1]]
    index.add(x)
    index.nprobe = 3
    assert sorted(index.search(x[:1], 5)[1][0]) == list(range(5))


def test_bad_input_names_its_cause():
    x = np.random.default_rng(0).normal(size=(20, 3))
    index, huge = filled(x, 2), np.array([[0, 0, 0], [0, 1e300, 0]])
    calls = {
        "nlist must be an integer of at least 1": lambda: IVFIndex(3, 0),
        "not trained": lambda: IVFIndex(3, 2).add(x),
        "20 vectors are too few to train 21 lists": lambda: IVFIndex(3, 21).train(x),
        "already holds vectors": lambda: index.train(x),
        "2 features, and the index 3": lambda: index.add(x[:, :2]),
        "too large for float32, in row 1, column 1": lambda: index.add(huge),
        "NaN in row 0": lambda: index.search(x * np.nan, 1),
        "k must be": lambda: index.search(x, 1.5),
    }
    for message, call in calls.items():
        with pytest.raises(BadInput, match=message):
            call()
    assert index.ntotal == 20


def test_a_saved_index_searches_and_grows_alike(device, tmp_path):
    x = torch.randn(80, 6)
    index = filled(x[:60], 5, nprobe=2, device=device)
    index.save(path := tmp_path / "new" / "vectors.ivf")
    loaded = IVFIndex.load(path, device=device)
    for each in (index, loaded):
        each.add(x[60:])
    torch.testing.assert_close(loaded.search(x, 7), index.search(x, 7), atol=0, rtol=0)
    assert [*path.parent.iterdir()] == [path]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    filled(torch.randn(9, 2), 2).save("~/vectors.ivf")
    assert (tmp_path / "vectors.ivf").is_file() and IVFIndex.load("~/vectors.ivf").ntotal == 9
    with pytest.raises(BadInput, match="path must be a string or a path, not a NoneType"):
        IVFIndex.load(None)


def test_damaged_files_are_refused(tmp_path, monkeypatch):
    filled(torch.randn(200, 6), 3).save(path := tmp_path / "index")
    whole, stored = path.read_bytes(), index_files.read(path)

    def refused(message):
        with pytest.raises(BadInput, match=f"cannot load.*{message}"):
            IVFIndex.load(path)

    for damaged in (b"", whole[:-30], whole[:3000] + bytes([whole[3000] ^ 1]) + whole[3001:]):
        path.write_bytes(damaged)
        refused("damaged")
    changes = {
        "does not exist": {"homes": stored.homes + 3},
        "sizes": {"vectors": stored.vectors[1:]},
        "types": {"means": stored.means.astype(np.float32)},
        "NaN": {"spreads": stored.spreads * np.nan},
        "allow_pickle": {"nprobe": np.array([{}])},
    }
    for message, change in changes.items():
        index_files.write(path, stored._replace(**change))
        refused(message)
    with monkeypatch.context() as later:
        later.setattr(index_files, "FORMAT", 2)
        index_files.write(path, stored)
    refused("newer")
    path.unlink()
    refused("no such file")


def test_the_benchmark_counts_means_and_copies():
    homes, order = torch.tensor([[0, -1], [0, 1], [1, -1], [2, 1]]), torch.tensor([[1, 0, 2]])
    recalls, costs = figure.curve(homes, order, truth := torch.tensor([[0, 3]]))
    assert (recalls.tolist(), costs.tolist()) == ([0.5, 1, 1], [6, 7, 7])
    assert figure.curve(homes, order, truth, skips=False)[1].tolist() == [6, 8, 9]
    result = figure.measured({"normal": np.random.default_rng(0).normal(size=(300, 8))}, 1, CPU)
    page = figure.section([result | {"device": "cpu", "commit": "0", "software": {}}])
    assert any(line.startswith("| k-means | 1.00 |") for line in page)


@pytest.mark.skipif("KERNELWRIGHT_DATA" not in os.environ, reason="needs KERNELWRIGHT_DATA")
def test_sift_has_its_published_neighbours(device):
    folder = Path(os.environ["KERNELWRIGHT_DATA"])
    index = filled(figure.originals(folder)["sift-5k"], 64, nprobe=24, device=device)
    distances, ids = index.search(np.loadtxt(folder / "sift-query-3.tsv")[:1], 5)
    assert (ids[0] + 1).tolist() == [3031, 4079, 3164, 3718, 157]
    assert distances[0, 0] ** 0.5 == pytest.approx(239.332, abs=1e-3)


@pytest.mark.gpu
def test_a_million_vectors_find_themselves():
    x = torch.randn(10**6, 16, device="cuda") @ torch.randn(16, 128, device="cuda")
    distances, ids = filled(x, 1024, nprobe=32).search(x[-5000:], 10)
    assert torch.equal(ids[:, 0].cpu(), torch.arange(len(x))[-5000:]) and not distances[:, 0].any()
    assert ids.sort().values.diff().all()

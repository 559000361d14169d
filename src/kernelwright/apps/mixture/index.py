"""Approximate nearest neighbours, in the lists of a spherical mixture."""

import os
import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from torch import Tensor

from kernelwright.apps.arrays import (
    Device,
    Matrix,
    check_count,
    computing,
    device_for,
    refusals_as_bad_input,
    returned_like,
)
from kernelwright.apps.mixture import index_files
from kernelwright.apps.mixture.estimator import GaussianMixture
from kernelwright.apps.mixture.lists import Cells, Lists
from kernelwright.apps.mixture.rows import Rows, as_matrix
from kernelwright.apps.mixture.starts import sample_of
from kernelwright.base.errors import BadInput
from kernelwright.base.files import path_of
from kernelwright.ops import settings
from kernelwright.ops.mixture import operators, reference

EM_ITERATIONS = 50
RELATIVE_REGULARIZATION, LEAST_REGULARIZATION = 1e-6, 1e-30
CANDIDATES_AT_ONCE = 2**23


def _count(name: str, number: Any) -> int:
    check_count(name, number)
    return int(number)


class IVFIndex:
    """Float32 vectors of ``d`` features in ``nlist`` lists, of which a query scans ``nprobe``.

    A vector's id is its place in the order of adding. Distances are squared and Euclidean.
    """

    def __init__(
        self,
        d: int,
        nlist: int,
        *,
        nprobe: int = 1,
        random_state: int | np.random.RandomState | None = 0,
        device: Device = None,
    ) -> None:
        self.d, self.nlist = _count("d", d), _count("nlist", nlist)
        self.nprobe, self.device = _count("nprobe", nprobe), device_for(device)
        self._random_state = random_state
        self._cells: Cells | None = None
        self._lists: Lists | None = None
        # Pieces are joined when they are needed, so that many small additions copy nothing twice.
        self._vectors = [torch.empty(0, self.d, dtype=torch.float32, device=self.device)]
        self._homes = [torch.empty(0, 2, dtype=torch.int32, device=self.device)]

    @property
    def is_trained(self) -> bool:
        return self._cells is not None

    @property
    def ntotal(self) -> int:
        return sum(map(len, self._vectors))

    def _trained(self) -> Cells:
        if self._cells is None:
            raise BadInput("the index is not trained; call train first")
        return self._cells

    def _matrix(self, given: Any) -> Matrix:
        matrix = as_matrix(given, least_rows=0)
        if matrix.shape[1] != self.d:
            raise BadInput(f"the vectors have {matrix.shape[1]} features, and the index {self.d}")
        return matrix

    def _rows(self, matrix: Matrix) -> Rows:
        return Rows(matrix, self.device, torch.float32)

    def _joined(self) -> tuple[Tensor, Tensor]:
        if len(self._vectors) > 1:
            self._vectors, self._homes = [torch.cat(self._vectors)], [torch.cat(self._homes)]
        return self._vectors[0], self._homes[0]

    @computing()
    def train(self, x: Any) -> None:
        """Fits the lists to ``x``, or to a sample of it. It adds nothing."""
        if self.ntotal:
            raise BadInput("the index already holds vectors, which new lists would lose")
        if len(matrix := self._matrix(x)) < max(self.nlist, 2):
            raise BadInput(f"{len(matrix)} vectors are too few to train {self.nlist} lists")
        with refusals_as_bad_input():
            random = check_random_state(self._random_state)
        sample = sample_of(self._rows(matrix), self.nlist, random)
        variance = float(sample.var(0).mean())
        mixture = GaussianMixture(
            self.nlist,
            covariance_type="spherical",
            reg_covar=max(RELATIVE_REGULARIZATION * variance, LEAST_REGULARIZATION),
            max_iter=EM_ITERATIONS,
            random_state=random,
            device=self.device,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture.fit(sample)
        means, variances = (
            torch.from_numpy(each).to(self.device, torch.float64)
            for each in (mixture.means_, mixture.covariances_)
        )
        self._cells = Cells(means, variances * self.d)

    @computing()
    def add(self, x: Any) -> None:
        cells = self._trained()
        if len(matrix := self._matrix(x)):
            blocks = [block.clone() for _, block in self._rows(matrix).blocks()]
            self._homes += [cells.homes(block) for block in blocks]
            self._vectors += blocks
            self._lists = None

    def _nearest(self, queries: Tensor, candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
        route = operators if settings.has_kernels(self.device) else reference
        distances = route.candidate_distances(queries, self._joined()[0], candidates)
        nearest, slots = distances.topk(min(k, distances.shape[1]), largest=False)
        return nearest, candidates.gather(1, slots)

    @computing()
    def search(self, x: Any, k: int) -> tuple[Any, Any]:
        """Distances and ids, [queries, k], nearest first. A missing neighbour has the id -1."""
        cells, matrix, k = self._trained(), self._matrix(x), _count("k", k)
        nprobe = min(_count("nprobe", self.nprobe), self.nlist)
        shape = len(matrix), k
        distances = torch.full(shape, torch.inf, dtype=torch.float32, device=self.device)
        ids = torch.full(shape, -1, device=self.device)
        if self._lists is None:
            self._lists = Lists.of(self._joined()[1], self.nlist)
        most_slots = int(self._lists.sizes.topk(nprobe).values.sum())
        batch = max(CANDIDATES_AT_ONCE // max(most_slots, self.nlist, self.d), 1)
        for some, block in self._rows(matrix).blocks() if len(matrix) else ():
            batches = (each.split(batch) for each in (block, distances[some], ids[some]))
            for queries, *results in zip(*batches, strict=True):
                candidates = self._lists.candidates(cells.probes(queries, nprobe))
                for result, found in zip(
                    results, self._nearest(queries, candidates, k), strict=True
                ):
                    result[:, : found.shape[1]] = found
        return returned_like(x, distances), returned_like(x, ids)

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays = (each.cpu().numpy() for each in (*self._trained(), *self._joined()))
        nprobe = np.array(_count("nprobe", self.nprobe), dtype=np.int64)
        index_files.write(path_of(path), index_files.Stored(nprobe, *arrays))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Device = None) -> Self:
        nprobe, *arrays = index_files.read(path_of(path))
        nlist, d = arrays[0].shape
        index = cls(d, nlist, nprobe=int(nprobe), device=device)
        means, spreads, vectors, homes = (torch.from_numpy(a).to(index.device) for a in arrays)
        index._cells, index._vectors, index._homes = Cells(means, spreads), [vectors], [homes]
        return index

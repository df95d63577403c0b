"""What is made of neighbour lists: Scanpy's two matrices."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from ..._dispatch import device_primitive
from ..._parallel import compile_kernel, map_slices
from .search import Neighbors


def _build_csr(values: np.ndarray, indices: np.ndarray) -> sp.csr_matrix:
    n, k = indices.shape
    return sp.csr_matrix(
        (np.asarray(values, np.float32).ravel(), indices.flatten(), np.arange(n + 1) * k), shape=(n, n)
    )


def build_distance_matrix(neighbors: Neighbors) -> sp.csr_matrix:
    """Distances to all neighbours but the cell itself, each row nearest first."""
    # Scanpy reads a stored zero as no edge, which would cut duplicate cells apart.
    return _build_csr(np.maximum(neighbors.distances[:, 1:], 1e-30, dtype=np.float32), neighbors.indices[:, 1:])


@compile_kernel(fastmath=True)
def _compute_memberships(distances: np.ndarray, out: np.ndarray) -> None:
    """``exp(-(d - nearest) / width)``, with the width at which a row sums to ``log2(k)``."""
    n, others = distances.shape
    target = np.log2(others + 1)
    for i in range(n):
        row, nearest, mean = distances[i], 0.0, 0.0
        for j in range(others):
            mean += row[j] / (others + 1)
            if nearest == 0:
                nearest = row[j]
        # The sum is convex and falling in the rate, so Newton's steps from zero rise to the root without overshoot.
        rate, limit = 0.0, 1e3 / mean if mean > 0 else 0.0
        for _ in range(64):
            total = slope = 0.0
            for j in range(others):
                gap = max(row[j] - nearest, 0.0)
                out[i, j] = np.exp(-gap * rate)
                total += out[i, j]
                slope += gap * out[i, j]
            if total - target < 1e-5 or slope == 0 or rate == limit:
                break
            rate = min(rate + total / slope * np.log(total / target), limit)


@device_primitive
def compute_connectivities(neighbors: Neighbors) -> sp.csr_matrix:
    """The fuzzy union of UMAP (McInnes et al. 2018), equal to Scanpy's, without the ten seconds to compile UMAP."""
    shape = neighbors.indices[:, 1:].shape
    log_complements, indices = np.empty(shape, np.float32), np.empty(shape, neighbors.indices.dtype)

    def fill_rows(rows: slice) -> None:
        distances = np.ascontiguousarray(neighbors.distances[rows, 1:])
        memberships = np.empty_like(distances)
        _compute_memberships(distances, memberships)
        order = np.argsort(neighbors.indices[rows, 1:], axis=1)  # SciPy adds matrices with sorted rows faster
        indices[rows] = np.take_along_axis(neighbors.indices[rows, 1:], order, axis=1)
        with np.errstate(divide="ignore"):
            log_complements[rows] = np.log1p(-np.take_along_axis(memberships, order, axis=1))

    map_slices(fill_rows, len(indices), 1024)
    # The union 1 - (1 - a) (1 - b) is a sum of logarithms, so SciPy's serial part is one transposition and one sum.
    directed = _build_csr(log_complements, indices)
    union = sp.csr_matrix(directed + directed.T.tocsr())
    map_slices(lambda part: np.negative(np.expm1(union.data[part]), out=union.data[part]), union.nnz, 2**16)
    return union

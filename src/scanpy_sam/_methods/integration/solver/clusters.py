"""Overlapping clusters, within which corrections are linear."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from ...._numerics.kmeans import fit_kmeans
from ...._numerics.neighbors import as_euclidean
from ...._parallel import imap_parallel, map_slices

_CELLS_PER_CLUSTER, _MAX_CLUSTERS, _MAX_KMEANS_CELLS = 100, 100, 5000
#: The softmax temperature on cosine similarity, as in Harmony (Korsunsky et al. 2019).
_TEMPERATURE = 0.1
#: Memberships below this fraction of a cell's largest are dropped.
_MIN_RELATIVE_MEMBERSHIP = 0.05


def assign_soft_clusters(points: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> sp.csc_matrix:
    """Return cells × clusters memberships of spherical k-means, whose rows sum to ``weights``."""
    rows = np.flatnonzero(weights >= weights.max() / 2)
    directions = as_euclidean(points - points.mean(axis=0), "cosine")
    n_clusters = int(np.clip(len(rows) // _CELLS_PER_CLUSTER, 2, _MAX_CLUSTERS))
    centers = as_euclidean(fit_kmeans(directions[rng.permutation(rows)[:_MAX_KMEANS_CELLS]], n_clusters, rng), "cosine")

    def assign_cells(part: slice) -> sp.csr_matrix:
        similarities = directions[part] @ centers.T
        memberships = np.exp((similarities - similarities.max(axis=1, keepdims=True)) / _TEMPERATURE)
        memberships[memberships < _MIN_RELATIVE_MEMBERSHIP] = 0
        return sp.csr_matrix(memberships * (weights[part] / memberships.sum(axis=1))[:, None], dtype=np.float32)

    return sp.csc_matrix(sp.vstack(map_slices(assign_cells, len(points), 4096)))


def blend_corrections(
    memberships: sp.csc_matrix, n_dimensions: int, correct_cluster: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Sum ``correct_cluster(rows, weights)`` over the clusters, weighted by ``memberships``."""
    bounds = zip(memberships.indptr[:-1], memberships.indptr[1:], strict=True)
    clusters = [(memberships.indices[a:b], memberships.data[a:b]) for a, b in bounds if b > a]
    total = np.zeros((memberships.shape[0], n_dimensions), np.float32)
    corrections = imap_parallel(lambda cluster: correct_cluster(*cluster) * cluster[1][:, None], clusters)
    for (rows, _), correction in zip(clusters, corrections, strict=True):
        total[rows] += correction
    return total

"""The sequential search of Tseng and Wong (2005): remove a cluster that survives a change of k, and start again."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...._numerics.partitions import count_overlaps

MIN_REMAINING = 30
_MIN_K = 3
_MAX_K_INCREASE = 10


def run_sequential_search(
    cluster: Callable[[np.ndarray, int], np.ndarray], n_cells: int, k0: int, beta: float
) -> np.ndarray:
    """Label stable clusters in the order found; what is left over gets -1.

    ``cluster(cells, k)`` labels the given cells by decreasing cluster size. A cluster is stable if its Jaccard index
    with a cluster at the previous k is at least ``beta``.
    """
    labels = np.full(n_cells, -1, np.int32)
    remaining, start = np.arange(n_cells), k0
    # Data that start below the limit still get searched, down to half of their cells.
    while len(remaining) >= (MIN_REMAINING if n_cells >= MIN_REMAINING else n_cells // 2):
        stable = _find_stable_cluster(
            cluster, remaining, range(start, min(k0 + _MAX_K_INCREASE, len(remaining) - 1) + 1), beta
        )
        if stable is None:
            break
        labels[remaining[stable]] = labels.max() + 1
        remaining, start = remaining[~stable], max(start - 1, min(_MIN_K, k0))
    return labels


def _find_stable_cluster(
    cluster: Callable[[np.ndarray, int], np.ndarray], cells: np.ndarray, ks: range, beta: float
) -> np.ndarray | None:
    before = None
    for k in ks:
        after = _keep_largest_clusters(cluster(cells, k))
        if before is not None and before.max() >= 0 and after.max() >= 0:
            shared = count_overlaps(after, before)
            union = np.bincount(after + 1)[1:, None] + np.bincount(before + 1)[1:] - shared
            jaccard = shared / union
            if jaccard.max() >= beta:
                return after == jaccard.argmax() // jaccard.shape[1]
        before = after
    return None


def _keep_largest_clusters(labels: np.ndarray) -> np.ndarray:
    """Keep the clusters with 1% of the cells, and five at least; failing that, the ten largest."""
    large = np.count_nonzero(np.bincount(labels + 1)[1:] >= max(5, len(labels) // 100))
    return np.where(labels < (large or 10), labels, -1)

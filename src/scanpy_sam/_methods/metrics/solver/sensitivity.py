"""How much the distances between cells depend on the choice of genes."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from ...._matrix import Block, gather_rows, index_columns
from ...._numerics.neighbors import as_euclidean
from ...._numerics.svd import compute_truncated_svd
from ...._parallel import map_parallel


def compute_row_error(first: np.ndarray, second: np.ndarray) -> float:
    """The mean correlation distance between matching rows of ``1 - first @ first.T`` and of the same for ``second``.

    The covariance of two such rows is ``first[i] @ cov(first, second) @ second[i]``, so neither matrix is formed.
    """

    def compute_covariances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", a @ ((a - a.mean(axis=0)).T @ b), b)

    lengths = np.sqrt(np.maximum(compute_covariances(first, first) * compute_covariances(second, second), 0))
    correlations = np.divide(compute_covariances(first, second), lengths, out=np.zeros(len(first)), where=lengths > 0)
    return float(1 - np.minimum(correlations, 1).mean())


def compute_sensitivity(block: Block, samples: list[np.ndarray], n_comps: int) -> float:
    """The mean :func:`compute_row_error` between the correlation distances of the PCs of each two samples of genes."""

    def embed_sample(genes: np.ndarray) -> np.ndarray:
        values = gather_rows(block, index_columns(genes, block.n_genes))
        values -= values.mean(axis=0, dtype=np.float64).astype(values.dtype)
        scores = compute_truncated_svd(values, n_comps, rough=True).scores
        return as_euclidean(scores.astype(np.float64), "correlation")

    embeddings = map_parallel(embed_sample, samples, label="Gene samples")
    return float(np.mean(map_parallel(lambda pair: compute_row_error(*pair), combinations(embeddings, 2))))

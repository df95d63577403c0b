"""Principal components of expression."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...._matrix import Matrix, compute_gene_moments, load_dense, multiply_right
from ...._numerics.svd import compute_truncated_svd

# Loadings come from at most this many cells, evenly spaced; every cell gets scores.
_MAX_SAMPLE_SIZE = 5000
#: A sample of more entries than this is held in single precision.
_MIN_FLOAT32_ENTRIES = 500_000


def compute_expression_pcs(matrix: Matrix, mask: np.ndarray, n_comps: int, n_top_genes: int) -> np.ndarray:
    """Scores on the leading components of the most variable genes in ``mask``, standardised. There may be fewer."""
    n_cells, n_genes = matrix.shape
    moments = compute_gene_moments(matrix)
    mean, std = moments.mean[0], np.sqrt(moments.squares[0] / max(n_cells - 1, 1)) * mask
    genes = np.sort(np.argsort(-std, kind="stable")[: min(n_top_genes, np.count_nonzero(std))])
    if not len(genes):
        return np.zeros((n_cells, 0))
    cells = np.linspace(0, n_cells - 1, min(n_cells, _MAX_SAMPLE_SIZE)).round().astype(np.int64)
    dtype = np.float32 if len(cells) * len(genes) > _MIN_FLOAT32_ENTRIES else np.float64
    sample = load_dense(replace(matrix, dtype=dtype), cells, genes)
    sample -= mean[genes].astype(dtype)
    sample /= std[genes].astype(dtype)
    svd = compute_truncated_svd(sample, n_comps, rough=True)
    weights = np.zeros((n_genes, np.count_nonzero(svd.s)))
    weights[genes] = svd.v[:, svd.s > 0] / std[genes, None]
    return multiply_right(matrix, weights) - mean @ weights

"""Group centers from which the marker dendrogram is built."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...._matrix import Matrix, Transform, load_dense
from ...._numerics.dendrogram import compute_median_centers

_N_CELLS, _MIN_CELLS_PER_GROUP, _N_CANDIDATE_GENES = 1000, 30, 2000


def compute_group_centers(
    matrix: Matrix, codes: np.ndarray, squares: np.ndarray, library_sizes: np.ndarray | None
) -> np.ndarray:
    """Median log expression over evenly spaced cells of each group, in one pass on any storage.

    The candidate genes are those with the largest sums of ``squares``. ``library_sizes`` is ``None`` if ``matrix``
    stores logarithms.
    """
    genes, n_groups = np.sort(np.argsort(-squares, kind="stable")[:_N_CANDIDATE_GENES]), codes.max() + 1
    max_cells = max(_MIN_CELLS_PER_GROUP, _N_CELLS // n_groups)
    members = (np.flatnonzero(codes == code) for code in range(n_groups))
    rows = np.concatenate([cells[:: -(-len(cells) // max_cells)] for cells in members])
    values = load_dense(replace(matrix, dtype=np.float32, transform=Transform()), rows, genes)
    if library_sizes is not None:
        totals = np.maximum(library_sizes[rows], 1e-30)
        values *= (np.median(totals) / totals)[:, None]
        np.log1p(values, out=values)
    return compute_median_centers(values, codes[rows])

"""Sensitivity of cell distances to gene selection."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata, _matrix
from ...._anndata import public_function
from ...._parallel import get_thread_count, limit_threads
from ..solver.sensitivity import compute_sensitivity

if TYPE_CHECKING:
    from anndata import AnnData

_DEFAULT_N_GENES, _MIN_SIZE = 2000, 3


@public_function
def sensitivity(
    adata: AnnData,
    *,
    n_genes: int | None = None,
    n_comps: int = 15,
    n_repeats: int = 20,
    max_cells: int | None = 10_000,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    mask_var: Any = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> float:
    """Network sensitivity: how much the distances between cells change between random samples of genes.

    It is high where few genes carry the signal, which is where the choice of genes matters most. No cells × cells
    matrix is formed. See :doc:`/methods/metrics`.

    Parameters
    ----------
    adata
        Counts, linear values or logarithms; in memory, backed or Dask.
    n_genes
        The size of a sample, drawn from the genes that vary. By default 2,000, but at most half of them.
    n_comps
        The number of principal components of each sample.
    n_repeats
        The number of samples.
    max_cells
        Larger data are measured on this many random cells. ``None`` uses all.
    layer, units
        The matrix, and its units; by default ``X``, and inferred from its values.
    mask_var
        The genes to draw from. By default all.

    Returns
    -------
    0 if every sample gives the same distances, and 1 if they are unrelated. Noise stays below 1 by as much as
    the samples overlap.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> sam.metrics.sensitivity(sam.datasets.noise(100, 1000), n_repeats=3) > 0.5
    True
    """
    _anndata.check_min_integer("n_comps", n_comps, _MIN_SIZE)
    _anndata.check_min_integer("n_repeats", n_repeats, 2)
    for name, value in (("n_genes", n_genes), ("max_cells", max_cells)):
        if value is not None:
            _anndata.check_min_integer(name, value, _MIN_SIZE)
    if adata.n_obs < _MIN_SIZE:
        raise ValueError(f"Sensitivity needs at least {_MIN_SIZE} cells, and adata has {adata.n_obs}.")
    mask, generator = _anndata.read_gene_mask(adata, mask_var), _anndata.create_generator(rng)
    rows = np.sort(generator.permutation(adata.n_obs)[:max_cells])
    with limit_threads(n_jobs):
        expression = _anndata.read_expression(adata, layer, units, need="log", dtype=np.float32, out_of_core=True)
        varying = np.flatnonzero(mask & (_matrix.compute_gene_moments(expression.matrix).within > 0))
        size = n_genes or max(min(_DEFAULT_N_GENES, len(varying) // 2), _MIN_SIZE)
        if size >= len(varying):
            raise ValueError(f"Samples of {size:,} genes need more than the {len(varying):,} that vary. Lower n_genes.")
        matrix_bytes = 16 * expression.scan.n_nonzero / adata.n_obs if expression.matrix.is_sparse else 8 * adata.n_vars
        bytes_per_cell = matrix_bytes + 8 * (size * get_thread_count() + n_comps * n_repeats)
        _anndata.require_memory(len(rows) * bytes_per_cell, f"Measuring {len(rows):,} cells", "Lower max_cells.")
        samples = [generator.choice(varying, size, replace=False) for _ in range(n_repeats)]
        return compute_sensitivity(_matrix.load_rows(expression.matrix, rows), samples, n_comps)

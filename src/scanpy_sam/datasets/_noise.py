"""Counts without any structure."""

from __future__ import annotations

import numpy as np
from anndata import AnnData

from .. import _anndata
from .._anndata import public_function
from . import _counts

_SHAPE = 0.5
#: The fraction of entries that are not zero.
_DENSITY = 1 - 2**-_SHAPE


@public_function
def noise(n_cells: int = 500, n_genes: int = 5000, *, rng: int | np.random.Generator | None = 0) -> AnnData:
    """Simulate cells that differ by chance alone: the negative control of the SAM paper.

    Each gene has one mean, drawn from a gamma distribution of shape 0.5 and scale 1, and its counts are Poisson.

    Parameters
    ----------
    n_cells, n_genes
        The size of the matrix.

    Returns
    -------
    Raw counts as a float32 CSR matrix, with each gene's mean in ``var['true_mean']``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> sam.datasets.noise(200, 1000).shape
    (200, 1000)
    """
    _anndata.check_min_integer("n_cells", n_cells, 1)
    _anndata.check_min_integer("n_genes", n_genes, 1)
    _counts.check_simulation_memory(n_cells, n_genes, _DENSITY)
    generator = _anndata.create_generator(rng)
    means = generator.gamma(_SHAPE, 1, n_genes)
    return _counts.build_adata(_counts.sample_poisson(means, n_cells, generator), {}, {"true_mean": means})

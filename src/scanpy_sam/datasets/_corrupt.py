"""Real data with some of its signal destroyed."""

from __future__ import annotations

from copy import deepcopy

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .. import _anndata
from .._anndata import get_source, public_function
from .._parallel import limit_threads
from ._permutation import permute_entries

_BYTES_PER_ENTRY = 64


@public_function
def corrupt(
    adata: AnnData, fraction: float = 0.5, *, layer: str | None = None, rng: int | np.random.Generator | None = 0
) -> AnnData:
    """Permute a fraction of all entries of the matrix, zeros included, across cells and genes.

    Time and memory follow the number of non-zeros. See :doc:`/methods/metrics`.

    Parameters
    ----------
    adata
        In memory, in any units. It is not changed.
    fraction
        The probability that an entry is permuted, from 0 (a plain copy) to 1 (no structure is left).
    layer
        The matrix to corrupt; ``None`` is ``X``.

    Returns
    -------
    A new AnnData whose ``X`` holds the same values at other indices: CSR if the matrix was sparse, else dense. It keeps
    ``obs``, ``var``, and from ``uns`` the colours, ``log1p`` and single values. Layers, embeddings, graphs, fits and
    gene selections describe the clean data, so they are left behind.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.datasets.corrupt(adata, 0.5).X.nnz == adata.X.nnz
    True
    """
    _anndata.check_range("fraction", fraction, 0, 1)
    generator = _anndata.create_generator(rng)
    with limit_threads():
        expression = _anndata.read_expression(adata, layer, need="any")
    count, stored = expression.scan.n_nonzero, expression.matrix.stored
    _anndata.require_memory(_BYTES_PER_ENTRY * count, f"Permuting {count:,} non-zero values", "Pass fewer cells.")
    # SciPy has no sparse matrices of half precision.
    dtype = np.float32 if stored.dtype == np.float16 else stored.dtype
    permuted = permute_entries(sp.csr_matrix(stored.astype(dtype, copy=False)), fraction, generator)
    uns = {
        key: deepcopy(value)
        for key, value in adata.uns.items()
        if key == "log1p" or str(key).endswith("_colors") or np.isscalar(value)
    }
    if expression.source.units == "log":
        uns["log1p"] = {
            "base": None if expression.base == np.e else expression.base
        }  # no longer evident from the values
    matrix = permuted if sp.issparse(stored) else permuted.toarray()
    # sc.pp.pca would otherwise use, unasked, the genes that were chosen on the clean data.
    fitted = [key for key in adata.var if str(key).startswith("highly_variable") or get_source(adata, "var", key)]
    return AnnData(matrix, obs=adata.obs.copy(), var=adata.var.drop(columns=fitted), uns=uns)

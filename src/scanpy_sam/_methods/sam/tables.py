"""Gene weights, and expression averaged over neighbourhoods."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata, _matrix
from ..._anndata import get_source, public_function
from ..._parallel import limit_threads, map_slices
from .storage import SamKeys, read_fit

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def gene_weights(adata: AnnData, *, n_genes: int | None = None, key: str | None = None) -> pd.DataFrame:
    """The genes by SAM weight, in descending order.

    Parameters
    ----------
    adata
        With a fit of :func:`scanpy_sam.tl.sam`.
    n_genes
        Return only this many.
    key
        The fit's ``key_added``.

    Returns
    -------
    A table of ``names``, ``scores`` (the weights), ``dispersions`` and ``rank``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> sam.get.gene_weights(adata, n_genes=3)["scores"].tolist()
    [1.0, 1.0, 1.0]
    """
    if n_genes is not None:
        _anndata.check_min_integer("n_genes", n_genes, 1)
    keys, _ = read_fit(adata, key)
    columns = {"scores": keys.weight, "dispersions": keys.dispersion, "rank": keys.rank}
    table = pd.DataFrame({"names": adata.var_names} | {new: adata.var[old].to_numpy() for new, old in columns.items()})
    return table.sort_values("rank", ignore_index=True).iloc[:n_genes]


@public_function
def smoothed(
    adata: AnnData,
    genes: Any = None,
    *,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    neighbors_key: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Log expression, averaged over each cell and its neighbours.

    Parameters
    ----------
    adata
        With a neighbour graph, SAM's or Scanpy's.
    genes
        Names, or a Boolean ``var`` column. By default all, if that fits in memory.
    layer, units
        By default the matrix that SAM's graph came from.
    neighbors_key
        The graph's ``key_added``.

    Returns
    -------
    A dense float32 table of cells × genes.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> sam.get.smoothed(adata, adata.var_names[:2]).shape
    (200, 2)
    """
    gene_indices = np.arange(adata.n_vars) if genes is None else _anndata.select_genes(adata, genes, "genes")
    description = f"A dense table of {adata.n_obs:,} cells × {len(gene_indices):,} genes"
    _anndata.require_memory(8 * adata.n_obs * len(gene_indices), description, "Name fewer genes.")
    neighborhoods = _anndata.add_self_edges(_anndata.read_graph(adata, neighbors_key))
    source = get_source(adata, "obsp", SamKeys.from_key(neighbors_key).distances)
    with limit_threads(n_jobs):
        expression = _anndata.read_expression(
            adata, layer, units, need="log", inherit=source, dtype=np.float32, out_of_core=True
        )
        values = _matrix.load_dense(expression.matrix, genes=gene_indices)
        means, sizes = np.empty_like(values), np.diff(neighborhoods.indptr).astype(np.float32)[:, None]
        map_slices(
            lambda part: np.divide(neighborhoods[part] @ values, sizes[part], out=means[part]), adata.n_obs, 1024
        )
    return pd.DataFrame(means, index=adata.obs_names, columns=adata.var_names[gene_indices], copy=False)

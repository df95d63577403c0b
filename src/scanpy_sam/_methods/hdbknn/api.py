"""Density clusters that leave no cell out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import pandas as pd

from ... import _anndata
from ..._anndata import Outputs, public_function
from ..._numerics.neighbors import METRICS
from ..._parallel import limit_threads
from .solver import fit_hdbknn
from .storage import HDBKNN, get_outlier_key

if TYPE_CHECKING:
    from anndata import AnnData

#: The adaptive flavour gives its components nearly even spreads, which suits neighbours and not densities.
_SAM_STD_EXPONENT = 1.5


@public_function
def hdbknn(
    adata: AnnData,
    *,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    metric: Literal["cosine", "correlation", "euclidean"] | None = None,
    min_cluster_size: int | None = None,
    min_samples: int | None = None,
    n_neighbors: int = 20,
    smooth: bool = True,
    emphasis: float | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Cluster cells by HDBSCAN, and give each outlier the commonest cluster among its clustered neighbours.

    It finds groups with gaps between them, and needs no resolution. If the cells may be one population, it
    warns and puts all in one cluster. Nothing in it is random. See :doc:`/methods/hdbknn`.

    Parameters
    ----------
    adata
        With an embedding.
    use_rep, n_pcs
        The ``obsm`` key, by default ``X_sam``, else ``X_pca``; and how many of its columns to use.
    metric
        By default that of the embedding.
    min_cluster_size
        By default 10, rising to 30 from 1,600 to 14,400 cells, and less for fewer than 60.
    min_samples
        Density is measured by the distance to this neighbour. By default 10, but at most ``min_cluster_size``.
    n_neighbors
        The number of clustered cells that vote on an outlier.
    smooth
        Average each cell with its neighbours before measuring density, and merge the clusters whose split is not
        significant.
    emphasis
        Each column is multiplied by its standard deviation to this power: higher gives broader clusters. By default
        1.5 for SAM's cosine embedding, else 0. ``smooth=False, emphasis=0`` is the paper's method.
    key_added
        Replaces ``"hdbknn"`` in the names of the outputs.

    Returns
    -------
    ``None``, or the copy, with

    ``obs['hdbknn']``
        Categorical, from ``"0"`` for the largest cluster; never missing.
    ``obs['hdbknn_outlier']``
        Whether the cell's cluster came from the vote.
    ``uns['hdbknn']``
        ``params``.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scanpy_sam as sam
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> sam.tl.hdbknn(adata)
    >>> adata.obs["hdbknn"].value_counts().index[0]
    '0'
    """
    out, key = Outputs(adata, "hdbknn", key_added, copy=copy), key_added or HDBKNN
    if not adata.n_obs:
        raise ValueError("adata has no cells to cluster.")
    embedding = _anndata.read_embedding(adata, use_rep, n_pcs)
    distance = embedding.metric if metric is None else metric
    if emphasis is None:
        emphasis = _SAM_STD_EXPONENT if embedding.metric == "cosine" else 0.0
    _anndata.check_option("metric", distance, METRICS)
    _anndata.check_range("emphasis", emphasis, 0, 10)
    _anndata.check_min_integer("n_neighbors", n_neighbors, 1)
    if min_cluster_size is not None:
        _anndata.check_min_integer("min_cluster_size", min_cluster_size, 2)
    if min_samples is not None:
        _anndata.check_min_integer("min_samples", min_samples, 1)
    n_listed = min(max(n_neighbors, min_samples or 0), adata.n_obs)
    _anndata.require_memory(
        64 * adata.n_obs * n_listed, f"Listing {n_listed:,} neighbours", "Lower min_samples or n_neighbors."
    )

    with limit_threads(n_jobs):
        result = fit_hdbknn(
            embedding.values,
            distance,
            min_cluster_size=min_cluster_size,
            min_samples=min_samples,
            n_neighbors=n_neighbors,
            std_exponent=emphasis,
            smooth=smooth,
        )
    if not result.codes.any():
        _anndata.warn_user(
            f"HDBSCAN found no separate groups of {result.min_cluster_size:,} or more cells; all are in one cluster. "
            "For small groups lower min_cluster_size; to cut up a continuum use `sc.tl.leiden`."
        )
    out.obs[key] = pd.Categorical.from_codes(result.codes, [str(code) for code in range(result.codes.max() + 1)])
    out.obs[get_outlier_key(key)] = result.outliers
    out.uns[key] = {
        "params": {"use_rep": embedding.key, "n_pcs": embedding.values.shape[1], "metric": distance}
        | {"min_cluster_size": result.min_cluster_size, "min_samples": result.min_samples}
        | {"n_neighbors": n_neighbors, "smooth": bool(smooth), "emphasis": emphasis}
    }
    return out.write(embedding.source)

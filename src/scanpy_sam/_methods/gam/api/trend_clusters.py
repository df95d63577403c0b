"""Clusters of genes whose trends have the same shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Outputs, check_key_available, public_function
from ...._parallel import limit_threads
from .. import storage
from ..solver.shapes import cluster_shapes, standardize_trends
from ..tables import evaluate_log_trends
from . import lineage_inputs

if TYPE_CHECKING:
    from anndata import AnnData

STEP = "trend_clusters"
_N_POINTS = 20


@public_function
def trend_clusters(
    adata: AnnData,
    genes: Any = None,
    *,
    n_clusters: int | None = None,
    lineages: Any = None,
    pval_cutoff: float = 0.05,
    gam_key: str = "gam",
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Group genes by the shape of their trends, whatever their level and amplitude.

    Each gene's log trends on all lineages and conditions are standardised together, and clustered by k-means. Draw the
    result with :func:`~scanpy_sam.pl.trend_clusters`.

    Parameters
    ----------
    adata
        With a fit of :func:`~scanpy_sam.tl.fit_gam`.
    genes
        Names, a mask or a Boolean column of ``var``. By default, the significant genes of the latest
        :func:`~scanpy_sam.tl.lineage_genes`.
    n_clusters
        By default, the number up to 12 with the highest silhouette, among those that explain 75% of the variance.
    lineages
        Use only these, by name.
    pval_cutoff
        The adjusted p-value below which genes are used, if none are named.
    gam_key
        The ``key_added`` of the fit.
    key_added
        Replaces ``'trend_cluster'`` in ``var``.

    Returns
    -------
    ``None``, or the copy.

    ``var['trend_cluster']``
        ``'0'``, ``'1'`` and so on, from the earliest peak to the latest. Other genes have NaN.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> sam.tl.lineage_genes(adata)
    >>> sam.tl.trend_clusters(adata, n_clusters=3)
    >>> adata.var["trend_cluster"].cat.categories.tolist()
    ['0', '1', '2']
    """
    out = Outputs(adata, STEP, None if key_added == storage.CLUSTER_KEY else key_added, copy=copy)
    check_key_available(adata, "var", key_added, STEP)
    _anndata.check_range("pval_cutoff", pval_cutoff, 0, 1)
    generator, fit = _anndata.create_generator(rng), storage.read_fit(adata, gam_key)
    fit.require_same_pseudotime()
    indices, curves = lineage_inputs.select_fitted_genes(fit, genes), lineage_inputs.select_curves(fit, lineages)
    if genes is None:
        if (adjusted := fit.get_latest_column("pvals_adj")) is None:
            raise ValueError("Name the genes to cluster, or run `sam.tl.lineage_genes(adata)` first to select them.")
        indices = indices[adjusted[indices] < pval_cutoff]
        if not len(indices):
            raise ValueError(
                f"No gene is below pval_cutoff={pval_cutoff} in the latest test. Name the genes to cluster."
            )
    if n_clusters is not None:
        _anndata.check_min_integer("n_clusters", n_clusters, 1)
        if n_clusters > len(indices):
            raise ValueError(f"n_clusters={n_clusters} exceeds the number of genes, {len(indices):,}.")
    codes = np.full(adata.n_vars, -1)
    with limit_threads(n_jobs):
        shapes = standardize_trends(evaluate_log_trends(fit, indices, curves, _N_POINTS, 0.5)[1][0])
        codes[indices] = cluster_shapes(shapes, n_clusters, generator)
    names = list(map(str, range(codes.max() + 1)))
    out.var[key_added or storage.CLUSTER_KEY] = pd.Categorical.from_codes(codes, names)
    return out.write(fit.source)

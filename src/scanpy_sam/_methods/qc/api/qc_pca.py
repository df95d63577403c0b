"""``pp.qc_pca``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Outputs, public_function
from ...._numerics.correlation import compute_correlations
from ...._numerics.standardized_pca import compute_standardized_pca
from ...._numerics.svd import standardize_columns
from ...._parallel import limit_threads
from ..columns import read_qc
from ..solver.expression_pcs import compute_expression_pcs
from ..storage import get_qc_pca_keys

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def qc_pca(
    adata: AnnData,
    qc_keys: str | Iterable[str] | None = None,
    *,
    n_comps: int | None = None,
    n_pcs: int = 5,
    method: Literal["pearson", "spearman"] = "pearson",
    use_rep: str | None = None,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    mask_var: Any = None,
    n_top_genes: int = 2000,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Take principal components of the standardised QC metrics, and correlate both with those of expression.

    Strong correlations mean that quality shapes the data. Run it again on a normalised layer to see what is left.

    Parameters
    ----------
    adata
        Cells by genes.
    qc_keys
        Numeric columns of ``obs``. By default those with the names of an aligner's and Picard's metrics, or of
        :func:`scanpy.pp.calculate_qc_metrics`.
    n_comps
        The maximum number of QC components to keep; by default all that carry variance.
    n_pcs
        The maximum number of expression components to compare with.
    method
        The kind of correlation.
    use_rep
        An embedding to compare with. By default, components of the matrix are computed.
    layer, units
        That matrix, and what it holds. Counts are read normalised and logged.
    mask_var, n_top_genes
        Its components come from this many of the most variable genes in the mask, standardised.
    key_added
        Replaces ``X_qc_pca``, and ``qc_pca`` in the other keys.

    Returns
    -------
    ``None``, or the copy, with

    ``obsm['X_qc_pca']``, ``obsm['qc_pca_expression']``
        Components of the QC metrics, and of expression.
    ``uns['qc_pca_fit']``
        ``variance``, ``variance_ratio``, ``params``, and three tables: ``loadings`` (metrics by QC components),
        ``correlation`` (metrics by expression components) and ``pc_correlation`` (QC by expression components).

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 100)
    >>> sam.pp.qc_pca(adata)
    >>> adata.uns["qc_pca_fit"]["correlation"].shape
    (8, 5)
    """
    out, keys = Outputs(adata, "qc_pca", key_added, copy=copy), get_qc_pca_keys(key_added)
    _anndata.check_option("method", method, ("pearson", "spearman"))
    for name, value in (("n_comps", 1 if n_comps is None else n_comps), ("n_pcs", n_pcs), ("n_top_genes", n_top_genes)):
        _anndata.check_min_integer(name, value, 1)
    if use_rep is not None and (layer is not None or mask_var is not None):
        raise ValueError("use_rep replaces the components of the matrix, so layer and mask_var cannot go with it.")
    metrics, mask = read_qc(adata, qc_keys), _anndata.read_gene_mask(adata, mask_var)
    if adata.n_obs < 2 or not standardize_columns(metrics.to_numpy()).any():
        raise ValueError(
            f"None of {_anndata.format_first_values(metrics)} differs between cells. Name other metrics in qc_keys."
        )
    with limit_threads(n_jobs):
        components = compute_standardized_pca(metrics.to_numpy())
        if use_rep is None:
            logs = _anndata.read_expression(adata, layer, units, need="log", out_of_core=True)
            source, expression = logs.source, compute_expression_pcs(logs.matrix, mask, n_pcs, n_top_genes)
            if not expression.size:
                raise ValueError(f"No chosen gene of {logs.name} differs between cells. Use another layer or mask.")
        else:
            embedding = _anndata.read_embedding(adata, use_rep)
            source, expression = embedding.source, embedding.values[:, :n_pcs].copy()
        scores = components.scores[:, :n_comps].copy()
        correlations = compute_correlations(np.hstack([metrics, scores]), expression, ranks=method == "spearman")
    names = [f"QC PC{i + 1}" for i in range(scores.shape[1])]
    table = pd.DataFrame(correlations, [*metrics, *names], [f"PC{i + 1}" for i in range(expression.shape[1])])
    out.obsm[keys.scores], out.obsm[keys.expression] = scores, expression
    out.uns[keys.record] = {
        "params": {"method": method, "layer": source.layer, "use_rep": use_rep},
        "variance": components.variance[:n_comps],
        "variance_ratio": components.variance_ratio[:n_comps],
        "loadings": pd.DataFrame(components.loadings[:, :n_comps], list(metrics), names),
        "correlation": table.iloc[: metrics.shape[1]].copy(),
        "pc_correlation": table.iloc[metrics.shape[1] :].copy(),
    }
    out.sources["obsm", keys.expression] = source
    return out.write()

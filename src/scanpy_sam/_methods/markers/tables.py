"""The marker table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import public_function
from .storage import STATISTICS, MarkerTable, read_markers

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def markers(
    adata: AnnData,
    group: Any = None,
    *,
    key: str | None = None,
    n_genes: int | None = None,
    pval_cutoff: float | None = None,
    log2fc_min: float | None = None,
    log2fc_max: float | None = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """The results of :func:`~scanpy_sam.tl.markers`, with a row for each contrast and gene, best genes first.

    Parameters
    ----------
    adata
        With stored markers.
    group
        One or more contrasts, named as in the ``group`` column. For pairs and dendrogram nodes, a label selects
        every contrast that involves it.
    key
        The ``key_added`` of the call.
    n_genes
        Keep this many genes of each contrast, from those that pass the cutoffs.
    pval_cutoff
        Keep adjusted p-values below this.
    log2fc_min, log2fc_max
        Keep fold changes above or below these.
    gene_symbols
        A column of ``var`` to add.

    Returns
    -------
    The columns of :func:`scanpy.get.rank_genes_groups_df`. ``group`` names the contrast: ``'A'`` for one against all,
    ``'A vs B'``, ``'A, B vs C'``, or ``'F'``. ``scores`` is the moderated t or F statistic. ``logfoldchanges`` is
    log2 of the first side over the second; for F, of the highest group over the lowest. ``pct_nz_group`` and
    ``pct_nz_reference`` are the fractions of each side's cells that express the gene, and are absent for F.
    ``attrs['note']`` says how far the p-values can be trusted.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> adata = AnnData(np.random.default_rng(0).poisson(5, (60, 40)), obs={"type": list("ABC") * 20})
    >>> adata.X[::3, 7] *= 3
    >>> sam.tl.markers(adata, "type", contrast="pairs")
    >>> sam.get.markers(adata, "A", n_genes=1)[["group", "names"]]
        group names
    0  A vs B     7
    1  A vs C     7
    """
    table, params = read_markers(adata, key)
    if n_genes is not None:
        _anndata.check_min_integer("n_genes", n_genes, 1)
    selected = select_contrasts(table, params["groupby"], group, "group")
    keep = np.ones((len(selected), table.genes.shape[1]), bool)
    for name, limit, values, passes in (
        ("pval_cutoff", pval_cutoff, table.pvals_adj, np.less),
        ("log2fc_min", log2fc_min, table.logfoldchanges, np.greater),
        ("log2fc_max", log2fc_max, table.logfoldchanges, np.less),
    ):
        if limit is not None:
            _anndata.check_range(name, limit, -np.inf)
            keep &= passes(values[selected], limit)
    if n_genes is not None:
        keep &= keep.cumsum(axis=1, dtype=np.int32) <= n_genes
    _anndata.require_memory(150 * keep.sum(), "This table", "Narrow it with group, n_genes or pval_cutoff.")
    rows, ranks = np.nonzero(keep)
    genes = table.genes[selected[rows], ranks]
    columns = {"group": pd.Categorical(table.contrast_names[selected], pd.unique(table.contrast_names[selected]))[rows]}
    columns["names"] = table.gene_names[genes]
    columns |= {name: getattr(table, name)[selected[rows], ranks] for name in STATISTICS}
    if params["contrast"] != "F":
        for name, sign in (("pct_nz_group", 1), ("pct_nz_reference", -1)):
            columns[name] = table.compute_detection_rates(selected, sign)[rows, genes]
    if gene_symbols is not None:
        columns[gene_symbols] = get_gene_symbols(adata, table.gene_names, gene_symbols)[genes]
    frame = pd.DataFrame(columns)
    frame.attrs["note"] = params["note"]
    return frame


def select_contrasts(table: MarkerTable, groupby: str, requested: Any, argument: str) -> np.ndarray:
    """Indices of the contrasts that the user names, directly or through a label that they involve."""
    if requested is None:
        return np.arange(len(table.contrast_names))
    n_contrasts = len(table.contrast_names)
    involved = np.flatnonzero(
        table.contrasts.any(axis=0) & (not np.isin(table.contrast_names, table.group_names).all())
    )
    labels = _anndata.Labels(groupby, np.zeros(0, int), [*table.contrast_names, *table.group_names[involved]])
    selected: list[int] = []
    for code in labels.find_all(requested, argument):
        selected += (
            [code] if code < n_contrasts else list(np.flatnonzero(table.contrasts[:, involved[code - n_contrasts]]))
        )
    if not selected:
        raise ValueError(f"{argument} selects no contrasts. Pass None for all of them.")
    return np.array(list(dict.fromkeys(selected)))


def get_gene_symbols(adata: AnnData, names: np.ndarray, column: str) -> np.ndarray:
    """``var[column]`` for the genes ``names``. Those without a symbol, or since dropped, keep their names."""
    if column not in adata.var:
        raise ValueError(
            f"adata.var[{column!r}] is missing. Columns present: {_anndata.format_first_values(adata.var) or 'none'}."
        )
    values = adata.var[column].astype(object)
    if not np.array_equal(values.index, names):
        values = values[~values.index.duplicated()].reindex(names)
    return np.where(values.isna(), names, values)

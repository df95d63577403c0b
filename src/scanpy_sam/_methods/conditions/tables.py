"""Tables of the comparisons between conditions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import public_function
from ..markers.tables import get_gene_symbols
from .solver.comparisons import TESTED
from .storage import DIFFERENTIAL_ABUNDANCE, DIFFERENTIAL_EXPRESSION, read_record

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def differential_expression(
    adata: AnnData,
    group: Any = None,
    *,
    condition: Any = None,
    key: str | None = None,
    n_genes: int | None = None,
    pval_cutoff: float | None = None,
    log2fc_min: float | None = None,
    log2fc_max: float | None = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """The results of :func:`~scanpy_sam.tl.differential_expression`, most significant genes first.

    Parameters
    ----------
    adata
        With stored results.
    group, condition
        One or more cell types, and conditions. By default all.
    key
        The ``key_added`` of the call.
    n_genes
        Keep this many genes of each comparison, from those that pass the cutoffs.
    pval_cutoff
        Keep adjusted p-values below this.
    log2fc_min, log2fc_max
        Keep fold changes above or below these.
    gene_symbols
        A column of ``var`` to add.

    Returns
    -------
    One row for each ``group``, ``condition`` and tested gene (``names``). ``scores`` is the moderated t statistic, and
    ``logfoldchanges`` is log2 of the condition over the reference. ``pvals`` is two-sided, ``pvals_adj`` is the false
    discovery rate, and ``mean_log_cpm`` is the mean log2 count per million. ``attrs['skipped']`` lists the groups with
    an untested comparison.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> obs = {"donor": np.repeat(list("uvwx"), 30), "drug": [0, 1] * 60}
    >>> adata = AnnData(np.random.default_rng(0).poisson(5, (120, 100)), obs=obs)
    >>> adata.X[1::2, 7] *= 3
    >>> sam.tl.differential_expression(adata, None, condition_key="drug", sample_key="donor", reference=0)
    >>> sam.get.differential_expression(adata, n_genes=1)["names"].tolist()
    ['7']
    """
    table = select_rows(read_record(adata, DIFFERENTIAL_EXPRESSION, key), group, condition, pval_cutoff)
    for name, cutoff, sign in (("log2fc_min", log2fc_min, 1), ("log2fc_max", log2fc_max, -1)):
        if cutoff is not None:
            _anndata.check_range(name, cutoff, -np.inf)
            table = table[sign * table["logfoldchanges"] > sign * cutoff]
    if n_genes is not None:
        _anndata.check_min_integer("n_genes", n_genes, 1)
        table = table.groupby(["group", "condition"], observed=True).head(n_genes)
    table = table.reset_index(drop=True)
    if gene_symbols is not None:
        table[gene_symbols] = get_gene_symbols(adata, table["names"].to_numpy(object), gene_symbols)
    return table


@public_function
def differential_abundance(
    adata: AnnData,
    group: Any = None,
    *,
    condition: Any = None,
    key: str | None = None,
    pval_cutoff: float | None = None,
) -> pd.DataFrame:
    """The results of :func:`~scanpy_sam.tl.differential_abundance`, with each condition's most significant type first.

    Parameters
    ----------
    adata
        With stored results.
    group, condition
        One or more cell types, and conditions. By default all.
    key
        The ``key_added`` of the call.
    pval_cutoff
        Keep adjusted p-values below this.

    Returns
    -------
    One row for each tested ``group`` and ``condition``. ``logfoldchanges`` is the log2 change of the group's abundance
    relative to the groups marked ``is_baseline``, and ``scores`` is its moderated t statistic. ``pvals`` is two-sided,
    and ``pvals_adj`` is the false discovery rate within the condition. ``proportion`` and ``proportion_reference`` are
    means over the samples. ``attrs['skipped']`` lists the groups with an untested comparison.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> types = np.random.default_rng(0).choice(list("ABC"), 600)
    >>> adata = AnnData(obs={"type": types, "mouse": np.arange(600) // 100, "drug": np.arange(600) // 300})
    >>> sam.tl.differential_abundance(adata, "type", condition_key="drug", sample_key="mouse", reference=0)
    >>> len(sam.get.differential_abundance(adata))
    3
    """
    return select_rows(read_record(adata, DIFFERENTIAL_ABUNDANCE, key), group, condition, pval_cutoff)


def select_rows(record: dict[str, Any], group: Any, condition: Any, pval_cutoff: float | None = None) -> pd.DataFrame:
    """A copy of the results of the requested groups and conditions; raise ``ValueError`` if all were skipped."""
    table, comparisons = record["results"], record["comparisons"]
    for column, requested, obs_key in (("group", group, "groupby"), ("condition", condition, "condition_key")):
        if requested is not None:
            labels = _anndata.Labels(record["params"][obs_key], np.zeros(0, int), list(table[column].cat.categories))
            names = [labels.names[code] for code in labels.find_all(requested, column)]
            table, comparisons = table[table[column].isin(names)], comparisons[comparisons[column].isin(names)]
    if table.empty:
        reasons = ", ".join(comparisons["status"].unique()) or "not in `groups`"
        raise ValueError(f"group={group!r} with condition={condition!r} was not tested: {reasons}.")
    if pval_cutoff is not None:
        _anndata.check_range("pval_cutoff", pval_cutoff, 0)
        table = table[table["pvals_adj"] < pval_cutoff]
    table = table.reset_index(drop=True)
    for column in ("group", "condition"):
        table[column] = table[column].cat.remove_unused_categories()
    table.attrs["skipped"] = list(comparisons.loc[comparisons["status"] != TESTED, "group"].unique())
    return table

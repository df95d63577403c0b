"""The table of ``tl.lineage_abundance``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import pandas as pd

from ..._anndata import check_option, public_function
from .lineage_abundance import read_record

if TYPE_CHECKING:
    from anndata import AnnData

_COLUMNS = ("test", "group", "condition", "difference", "pvals", "pvals_adj")


@public_function
def lineage_abundance(
    adata: AnnData, test: Literal["progression", "fate"] | None = None, *, key: str = "lineage_abundance"
) -> pd.DataFrame:
    """The results of :func:`~scanpy_sam.tl.lineage_abundance`.

    Parameters
    ----------
    adata
        With stored results.
    test
        Only this test; by default both.
    key
        The ``key_added`` of the call.

    Returns
    -------
    One row for each ``test``, lineage (``group``) and ``condition`` other than the reference.

    ``difference``
        The condition minus the reference. For ``'progression'``, in the cells' mean quantile of pseudotime, from 0
        to 1. For ``'fate'``, in the lineage's fraction of the cells that have passed a branch point.
    ``pvals``, ``pvals_adj``
        The p-value, and its Benjamini-Hochberg adjustment within the test. NaN where there are too few samples.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> adata = sam.datasets.branching(600, 20, n_lineages=1)
    >>> adata.obs["mouse"], adata.obs["drug"] = np.arange(600) % 6, np.arange(600) % 2
    >>> sam.tl.lineage_abundance(adata, condition_key="drug", sample_key="mouse", pseudotime="true_time")
    >>> sam.get.lineage_abundance(adata).shape
    (1, 6)
    """
    check_option("test", test, (None, "progression", "fate"))
    results = read_record(adata, key)["results"]
    table = pd.DataFrame({column: list(results[column]) for column in _COLUMNS})
    return table if test is None else table[table["test"] == test].reset_index(drop=True)

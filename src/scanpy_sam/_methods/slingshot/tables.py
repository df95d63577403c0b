"""Slingshot's lineages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._anndata import public_function
from . import storage
from .api.inputs import read_current_record

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def lineages(adata: AnnData, *, key: str = storage.KEY) -> dict[str, list[str]]:
    """List the clusters of each lineage, from root to end.

    Parameters
    ----------
    adata
        The result of :func:`~scanpy_sam.tl.slingshot` or :func:`~scanpy_sam.tl.slingshot_lineages`.
    key
        The ``key_added`` of that call.

    Returns
    -------
    ``{name: [cluster, …]}``, in the order of the pseudotime columns and of the weights. Labels are strings,
    and follow a renaming of the clusters. Without ``groupby`` they are those of ``obs['slingshot_segment']``.

    Examples
    --------
    >>> import scanpy as sc, scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 200)
    >>> sc.pp.normalize_total(adata)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=5)
    >>> sam.tl.slingshot_lineages(adata, "cluster", start="0")
    >>> sam.get.lineages(adata)
    {'1': ['0', '1', '2', '3', '4'], '2': ['0', '1', '2', '5', '6']}
    """
    return storage.get_paths(read_current_record(adata, key)[0])

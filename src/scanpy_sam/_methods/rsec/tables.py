"""Tables from RSEC."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import public_function
from ..._parallel import limit_threads
from . import storage
from .solver import tight

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def coclustering(
    adata: AnnData, cells: Any = None, *, key: str = storage.KEY, n_jobs: int | None = None
) -> pd.DataFrame:
    """For each pair of cells, the fraction of the clusterings that put them together.

    Only clusterings that assign both cells count, and a pair with none gets 0. The clusterings are those of the
    consensus, or all candidates if there is no consensus yet.

    Parameters
    ----------
    adata
        Annotated data after :func:`~scanpy_sam.tl.rsec` or one of its first two steps.
    cells
        Names of cells, or a Boolean mask; by default all. The result takes 4 bytes for each pair.
    key
        The ``key_added`` of the run.

    Returns
    -------
    A cells × cells DataFrame of float32, with ones on its diagonal.

    Examples
    --------
    >>> import anndata as ad
    >>> import scanpy_sam as sam
    >>> adata = ad.AnnData(obs={"a": list("xxy"), "b": list("ppp")})
    >>> sam.tl.rsec_consensus(adata, ["a", "b"], min_size=1)
    >>> sam.get.coclustering(adata)
         0    1    2
    0  1.0  1.0  0.5
    1  1.0  1.0  0.5
    2  0.5  0.5  1.0
    """
    votes = storage.read_votes(adata, key)
    if cells is not None:
        votes = votes.iloc[_get_cell_indices(adata.obs_names, cells)]
    _anndata.require_memory(
        4 * len(votes) ** 2,
        f"The co-clustering of {len(votes):,} cells",
        "Choose some with cells=..., or look at `sam.pl.coclustering(adata)`, which draws a sample.",
    )
    with limit_threads(n_jobs):
        return pd.DataFrame(tight.compute_coclustering(votes.to_numpy()), votes.index, votes.index, copy=False)


def _get_cell_indices(names: pd.Index, cells: Any) -> np.ndarray:
    selection = np.atleast_1d(cells)
    if selection.dtype == bool:
        if selection.shape != names.shape:
            raise ValueError(f"cells is a mask of length {len(selection):,}, and adata has {len(names):,} cells.")
        return np.flatnonzero(selection)
    if len(unknown := selection[~pd.Index(selection).isin(names)]):
        raise ValueError(
            f"{len(unknown):,} of the cells are not in adata.obs_names: {_anndata.format_first_values(unknown)}."
        )
    return names.get_indexer_for(selection)

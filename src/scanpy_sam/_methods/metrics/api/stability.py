"""Agreement between SAM fits from different random initial graphs."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .... import _anndata
from ...._anndata import PROVENANCE_KEY, public_function
from ...._parallel import show_progress
from ...sam.api.sam import sam
from ...sam.storage import IN_MASK, SamKeys
from .graph import adjacency_error


@public_function
def stability(
    adata: AnnData, *, n_starts: int = 5, rng: int | np.random.Generator | None = 0, **options: Any
) -> pd.Series:
    """Run SAM from several random graphs, and compare the results pair by pair.

    See :doc:`/methods/metrics`.

    Parameters
    ----------
    adata
        As for :func:`scanpy_sam.tl.sam`. It is not changed, and needs no earlier fit.
    n_starts
        The number of fits.
    **options
        For :func:`scanpy_sam.tl.sam`, such as ``flavor``, ``layer``, ``batch_key`` or ``n_jobs``.

    Returns
    -------
    The means over all pairs of fits of

    ``weight_rmse``
        The root mean square difference of the gene weights.
    ``adjacency_error``
        The fraction of edges that differ.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> result = sam.metrics.stability(sam.datasets.branching(200, 300), n_starts=3)
    >>> bool(result["weight_rmse"] < 0.05)
    True
    """
    _anndata.check_min_integer("n_starts", n_starts, 2)
    if unsupported := sorted({"init", "key_added", "copy"} & set(options)):
        names = _anndata.format_first_values(unsupported)
        raise ValueError(f"stability uses random graphs and stores nothing. Leave out {names}.")
    keys, shallow_copy = SamKeys.from_key(None), _create_shallow_copy(adata)
    weights, graphs = [], []
    for seed in show_progress(_anndata.create_generator(rng).integers(2**63, size=n_starts), "Random starts"):
        sam(shallow_copy, init="random", rng=int(seed), **options)
        weights.append(shallow_copy.var[keys.weight].to_numpy()[shallow_copy.varm[keys.moments][:, IN_MASK] > 0])
        graphs.append(shallow_copy.obsp[keys.distances])
    return pd.Series(
        {
            "weight_rmse": np.mean([np.sqrt(np.mean((a - b) ** 2)) for a, b in combinations(weights, 2)]),
            "adjacency_error": np.mean([adjacency_error(a, b) for a, b in combinations(graphs, 2)]),
        }
    )


def _create_shallow_copy(adata: AnnData) -> AnnData:
    """Return an AnnData for temporary fits that references the matrices of ``adata`` without copying them."""
    return AnnData(
        adata.X,
        obs=adata.obs.set_axis(pd.RangeIndex(adata.n_obs).astype(str)).copy(),
        var=adata.var.copy(),
        layers={key: adata.layers[key] for key in adata.layers if key is not None},
        raw=None if adata.raw is None else {"X": adata.raw.X, "var": adata.raw.var},
        uns={key: adata.uns[key] for key in ("log1p", PROVENANCE_KEY) if key in adata.uns},
    )

"""The tree over the groups that ``tl.markers`` compares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from natsort import natsorted

from .... import _anndata
from ...._anndata.dendrogram import follow_renamed_clusters, get_dendrogram_key, pack_dendrogram, unpack_dendrogram
from ...._numerics.dendrogram import Dendrogram, build_dendrogram
from ..solver.tree import compute_group_centers
from ..storage import METHOD, is_marker_entry

if TYPE_CHECKING:
    from anndata import AnnData


def get_group_tree(
    adata: AnnData, labels: _anndata.Labels, expression: _anndata.Expression, squares: np.ndarray
) -> tuple[Dendrogram, dict[str, Any]]:
    """The tree that RSEC or Scanpy has stored for these groups, or else a new one; and its entry in ``uns``.

    A new tree chooses its genes among those with the largest sums of ``squares``.
    """
    existing: Any = adata.uns.get(get_dendrogram_key(labels.key))
    existing = follow_renamed_clusters(adata, existing, labels.key)
    linkage = None if is_marker_entry(existing) else unpack_dendrogram(existing, labels.names)
    if linkage is not None:
        return Dendrogram(linkage), existing
    library_sizes = None if expression.source.units == "log" else expression.library_sizes
    centers = compute_group_centers(expression.matrix, labels.codes, squares, library_sizes)
    column = adata.obs[labels.key]
    # Scanpy's plots make text categorical in natural order, and take the tree's leaves to be in that order.
    names = labels.names if isinstance(column.dtype, pd.CategoricalDtype) else natsorted(labels.names)
    ordered = centers[[labels.names.index(name) for name in names]]
    entry = pack_dendrogram(labels.key, names, build_dendrogram(ordered).linkage, ordered, method=METHOD)
    linkage = unpack_dendrogram(entry, labels.names)
    assert linkage is not None
    return Dendrogram(linkage), entry

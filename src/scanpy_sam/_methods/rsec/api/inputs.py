"""What the consensus and the merging both need: the run's embedding, and assigning every cell."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .... import _anndata
from ...._anndata.clusters import read_clustered_embedding
from ...._numerics.partitions import fill_by_distance
from .. import storage
from ..solver.consensus import find_closest_clusters
from ..solver.space import Geometry, Space

if TYPE_CHECKING:
    from anndata import AnnData


def read_geometry(
    adata: AnnData, run: storage.Run, use_rep: str | None
) -> tuple[Geometry | None, _anndata.Source | None]:
    """Return the :func:`read_clustered_embedding` and its source; without an embedding, ``None`` and the run's."""
    if use_rep is None and not {run.params.get("use_rep"), "X_sam", "X_pca", "pca"} & set(adata.obsm):
        return None, run.source
    embedding = read_clustered_embedding(adata, run.params, use_rep)
    coordinates = _anndata.read_embedding(adata, embedding.key, embedding.values.shape[1]).values
    return Geometry(coordinates, run.space or Space(embedding.values)), embedding.source


def assign_all(labels: np.ndarray, run: storage.Run, geometry: Geometry | None) -> np.ndarray:
    """Give unassigned cells the cluster that they were most often clustered with, else the nearest or the largest."""
    if labels.min() >= 0:
        return labels
    if labels.max() < 0:
        return np.zeros_like(labels)  # no stable split: the cells are one population
    if (votes := run.get_votes()) is not None:
        labels = np.where(labels < 0, find_closest_clusters(votes.to_numpy(), labels)[0], labels)
    if geometry is not None:
        return fill_by_distance(geometry.points, labels)
    if n_unassigned := np.count_nonzero(labels < 0):
        _anndata.warn_user(
            f"{n_unassigned:,} cells joined the largest cluster: no clustering puts them with an assigned cell, and "
            "there is no embedding. Run `sam.tl.sam(adata)` first, or pass assign=False."
        )
    return np.where(labels < 0, np.bincount(labels[labels >= 0]).argmax(), labels)

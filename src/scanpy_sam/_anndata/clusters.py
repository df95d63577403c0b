"""Columns of clusters, in which some cells, or all, may be unassigned; and the space that RSEC clustered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._numerics.neighbors import as_euclidean
from .annotations import Labels, read_labels
from .embedding import Embedding, read_embedding

if TYPE_CHECKING:
    from anndata import AnnData


def read_clusters(adata: AnnData, key: str) -> Labels:
    """:func:`read_labels` of a column in which all cells may be unassigned."""
    if isinstance(key, str) and key in adata.obs:
        values = adata.obs[key].dropna().unique()
        if all(str(value).strip() in {"-1", "-1.0"} for value in values):
            return Labels(key, np.full(adata.n_obs, -1), [])
    return read_labels(adata, key)


def read_clustered_embedding(
    adata: AnnData, params: Mapping[str, Any], use_rep: str | None, n_pcs: int | None = None
) -> Embedding:
    """The named embedding, else that of the candidates with these ``params``, else the default one.

    Its values are such that Euclidean distance follows the metric of the run.
    """
    recorded_key = params.get("use_rep")
    embedding = read_embedding(
        adata, recorded_key if use_rep is None and recorded_key in adata.obsm else use_rep, n_pcs
    )
    params = params if embedding.key == recorded_key else {}
    values = embedding.values[:, : n_pcs or params.get("n_pcs")]
    return replace(embedding, values=as_euclidean(values, params.get("metric", embedding.metric)))

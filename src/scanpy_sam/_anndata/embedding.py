"""Finding the embedding that a step works on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy.sparse as sp

from .._numerics.neighbors import METRICS
from .context import register_input
from .lazy import load_value
from .provenance import PCA_EMBEDDINGS, SAM_EMBEDDING, SAM_METRIC, Source, get_source
from .validation import check_min_integer, format_first_values

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True)
class Embedding:
    """Finite float64 coordinates, with their ``obsm`` key and the source that later steps inherit."""

    values: np.ndarray
    key: str
    source: Source

    @property
    def metric(self) -> str:
        """The distance that the embedding was made for."""
        return self.source.metric or "euclidean"


def get_metric_column(key: str) -> str:
    """The ``obs`` column with the metric of ``obsm[key]``, if that is not :func:`get_unrecorded_metric`."""
    return f"{key.removeprefix('X_')}_metric"


def get_unrecorded_metric(key: str) -> str:
    """The metric of an embedding of which only the key is known."""
    return SAM_METRIC if key == SAM_EMBEDDING else "euclidean"


def _read_source(adata: AnnData, key: str) -> Source:
    if source := get_source(adata, "obsm", key):
        return source
    if key in PCA_EMBEDDINGS:
        return Source(adata.uns.get("pca", {}).get("params", {}).get("layer"))
    metrics = [metric for metric in pd.unique(adata.obs.get(get_metric_column(key), pd.Series())) if metric in METRICS]
    return Source(metric=metrics[0] if len(metrics) == 1 else get_unrecorded_metric(key))


def find_embedding_key(adata: AnnData, use_rep: str | None) -> str:
    """The ``obsm`` key for ``use_rep``, with or without ``X_``; by default SAM's embedding, else the PCA."""
    spellings = (use_rep, f"X_{use_rep}", str(use_rep).removeprefix("X_"))
    for key in (SAM_EMBEDDING, *PCA_EMBEDDINGS) if use_rep is None else spellings:
        if isinstance(key, str) and key in adata.obsm:
            return key
    if use_rep is None:
        raise ValueError(
            "adata.obsm has neither 'X_sam' nor 'X_pca'. "
            "Run `sam.tl.sam(adata)` or `sc.pp.pca(adata)` first, or name an embedding with use_rep=..."
        )
    raise ValueError(
        f"adata.obsm[{use_rep!r}] is missing. Embeddings present: {format_first_values(adata.obsm) or 'none'}."
    )


def read_embedding(adata: AnnData, use_rep: str | None = None, n_pcs: int | None = None) -> Embedding:
    """Read ``obsm[use_rep]`` (``"umap"`` also finds ``"X_umap"``), or its first ``n_pcs`` columns."""
    key = find_embedding_key(adata, use_rep)
    register_input(adata, "obsm", key)
    values = load_value(adata.obsm[key])
    values = np.asarray(values.toarray() if sp.issparse(values) else values).reshape(adata.n_obs, -1)
    if n_pcs is not None:
        check_min_integer("n_pcs", n_pcs, 1)
        if n_pcs > values.shape[1]:
            raise ValueError(f"n_pcs={n_pcs}, but adata.obsm[{key!r}] has {values.shape[1]} columns. Lower n_pcs.")
    values = np.array(values[:, :n_pcs], np.float64, order="C")
    if bad := int((~np.isfinite(values)).any(axis=1).sum()):
        raise ValueError(
            f"adata.obsm[{key!r}] has NaN or infinite values in {bad:,} cells. Drop them, or recompute it."
        )
    return Embedding(values, key, _read_source(adata, key))

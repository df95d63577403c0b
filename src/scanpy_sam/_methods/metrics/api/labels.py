"""Labels passed as a column name or as values."""

from __future__ import annotations

from typing import Any

import pandas as pd
from anndata import AnnData

from .... import _anndata


def read_labels(data: Any, labels: Any, argument: str, n_cells: int | None = None) -> _anndata.Labels:
    """Read the column ``labels`` of ``data.obs``, or the values ``labels`` in their order."""
    if isinstance(labels, str) and hasattr(data, "obs"):
        return _anndata.read_labels(data, labels)
    if not pd.api.types.is_list_like(labels) or getattr(labels, "ndim", 1) != 1:
        raise ValueError(f"{argument} must hold one label for each cell, or name a column of an AnnData's obs.")
    values = pd.Series(labels).array
    if n_cells is not None and len(values) != n_cells:
        raise ValueError(f"{argument} has {len(values):,} values, and there are {n_cells:,} cells.")
    obs = pd.DataFrame({argument: values}, index=pd.RangeIndex(len(values)).astype(str))
    return _anndata.read_labels(AnnData(obs=obs), argument)

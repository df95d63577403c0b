"""Objects from ``anndata.experimental.read_lazy``, whose annotations are on disk too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from .provenance import read_provenance

if TYPE_CHECKING:
    from anndata import AnnData


def load_value(value: Any) -> Any:
    """``value`` in memory: a lazy table, a Dask array, or a dictionary with those inside."""
    if isinstance(value, pd.DataFrame | pd.Series):
        return value
    if hasattr(value, "to_memory"):
        return value.to_memory()
    if hasattr(value, "__dask_graph__"):
        return value.compute(scheduler="synchronous") if value.npartitions == 1 else value.compute()
    if isinstance(value, Mapping):
        items = {key: load_value(item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    return value


def load_annotations(adata: AnnData) -> None:
    """Load the ``obs``, ``var`` and ``uns`` of a lazy object, and our results. ``X`` and the layers stay on disk."""
    if isinstance(adata.obs, pd.DataFrame) and isinstance(adata.var, pd.DataFrame):
        return
    for slot in ("obs", "var", "uns"):
        setattr(adata, slot, load_value(getattr(adata, slot)))
    for slot, key in read_provenance(adata):
        if slot in {"obsm", "varm", "obsp"} and key in (container := getattr(adata, slot)):
            container[key] = load_value(container[key])

"""Keeping this package's entries in Scanpy's slots valid through ``AnnData.rename_categories``.

That method renames the record arrays of a ranking, but neither its ``pts`` tables nor the leaves of a dendrogram, and
Scanpy's marker plots then raise. No stored value can follow the new names by itself, so the method is extended. Entries
that other packages wrote are left as anndata leaves them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .dendrogram import rename_leaves

#: The ``method`` of the entries that ``tl.markers`` and RSEC write. Scanpy's dendrograms have none.
_METHODS = ("limma", "rsec")
_DENDROGRAM_KEYS = ("groupby", "categories_ordered", "dendrogram_info")


def are_storable_columns(names: Iterable[Any]) -> bool:
    """Whether a data frame in ``uns`` with these columns can be written to h5ad and zarr."""
    return all(isinstance(name, str) and "/" not in name and name not in {"", ".", "..", "_index"} for name in names)


def extend_rename_categories() -> None:
    """Wrap ``AnnData.rename_categories``, once."""
    original: Any = getattr(AnnData, "rename_categories", None)  # anndata 0.14 announces its removal
    if original is None or hasattr(original, "renames_scanpy_sam_entries"):
        return

    @wraps(original)
    def rename_categories(self: AnnData, key: str, categories: Any) -> None:
        old = getattr(self.obs[key].dtype, "categories", None) if key in self.obs else None
        entries = {name: entry for name, entry in self.uns.items() if isinstance(entry, Mapping)}
        # anndata renames some record arrays in place, so they are copied first.
        rankings = {name: _rename_ranking(entry, {}) for name, entry in entries.items() if _is_ranking(entry, key)}
        original(self, key, categories)
        if old is None:
            return
        new = self.obs[key].cat.categories
        renamed = {str(before).strip(): str(after) for before, after in zip(old, new, strict=True)}
        for name, entry in entries.items():
            if name in rankings:
                self.uns[name] = _rename_ranking(rankings[name], renamed)
            elif _is_dendrogram(entry, key):
                self.uns[name] = rename_leaves(entry, renamed)

    rename_categories.renames_scanpy_sam_entries = True  # type: ignore[attr-defined]
    AnnData.rename_categories = rename_categories  # type: ignore[method-assign]


def _is_ranking(entry: Mapping[str, Any], key: str) -> bool:
    """Whether ``tl.markers`` wrote ``entry`` in Scanpy's layout, for the groups of ``obs[key]``."""
    params: Any = entry.get("params")
    is_marker_record = _is_package_record(params, ("labels_key", "has_reference"))
    return is_marker_record and "names" in entry and params["labels_key"] == key


def _is_dendrogram(entry: Mapping[str, Any], key: str) -> bool:
    """Whether this package wrote ``entry`` as the dendrogram of the groups of ``obs[key]``."""
    return _is_package_record(entry, _DENDROGRAM_KEYS) and list(entry["groupby"]) == [key]


def _is_package_record(record: Any, required_keys: Iterable[str]) -> bool:
    method = record.get("method") if isinstance(record, Mapping) else None
    return isinstance(method, str) and method in _METHODS and all(name in record for name in required_keys)


def _rename_ranking(entry: Mapping[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    params = dict(entry["params"], groupby=entry["params"]["labels_key"])
    if params["has_reference"]:
        params["reference"] = renamed.get(params["reference"], params["reference"])
    result = {**entry, "params": params}
    for name, value in entry.items():
        if isinstance(value, np.ndarray) and (fields := value.dtype.names):
            dtype = [(renamed.get(field, field), value.dtype[field]) for field in fields]
            result[name] = np.rec.fromarrays([value[field] for field in fields], dtype)
        elif isinstance(value, pd.DataFrame):
            result[name] = value.rename(columns=renamed)
            if not are_storable_columns(result[name].columns):
                del result[name]
    return result

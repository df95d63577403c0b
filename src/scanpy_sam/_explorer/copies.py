"""Cheap copies of an AnnData, and what a step changed in one."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

#: A slot and a key in it.
SlotKey = tuple[str, str]
_MAPPINGS = ("obsm", "varm", "obsp", "varp", "layers")


def is_in_memory(adata: AnnData) -> bool:
    """Whether ``X`` is neither on disk nor lazy."""
    return adata.X is None or isinstance(adata.X, np.ndarray) or sp.issparse(adata.X)


def copy_shallow(adata: AnnData) -> AnnData:
    """A copy that shares its arrays. It is as good as a full one for calls that only add, replace and remove keys."""
    slots = {slot: {key: value for key, value in getattr(adata, slot).items() if key is not None} for slot in _MAPPINGS}
    raw = None if adata.raw is None else {"X": adata.raw.X, "var": adata.raw.var, "varm": dict(adata.raw.varm)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*names are not unique")
        return AnnData(
            adata.X, obs=adata.obs.copy(), var=adata.var.copy(), uns=_copy_nested(adata.uns), raw=raw, **slots
        )


def _copy_nested(value: Any) -> Any:
    return {key: _copy_nested(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def list_entries(adata: AnnData) -> dict[SlotKey, Any]:
    """Everything but ``X``, by slot and key."""
    slots = ("obs", "var", *_MAPPINGS, "uns")
    return {(slot, key): value for slot in slots for key, value in getattr(adata, slot).items() if key is not None}


def find_changed_keys(before: dict[SlotKey, Any], after: dict[SlotKey, Any]) -> set[SlotKey]:
    """The slot keys that were added, replaced or removed."""
    kept = before.keys() & after.keys()
    return (before.keys() ^ after.keys()) | {
        slot_key for slot_key in kept if not _is_same(before[slot_key], after[slot_key])
    }


def _is_same(old: Any, new: Any) -> bool:
    # pandas hands out a new object at each access.
    return old is new or (isinstance(old, pd.Series | pd.DataFrame) and old.equals(new))

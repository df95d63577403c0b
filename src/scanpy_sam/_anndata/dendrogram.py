"""A tree over clusters in the form that ``sc.tl.dendrogram`` writes, which Scanpy's grouped plots draw."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .renaming import match_labels

if TYPE_CHECKING:
    from anndata import AnnData


def get_dendrogram_key(name: str) -> str:
    """The ``uns`` key. Scanpy's plots look under that of their ``groupby``."""
    return f"dendrogram_{name}"


def pack_dendrogram(
    groupby: str, names: Sequence[str], linkage: np.ndarray, centroids: np.ndarray, *, method: str
) -> dict[str, Any]:
    """The entry for a complete ``linkage`` of ``centroids``. ``names`` are in the order of the column's categories."""
    from scipy.cluster.hierarchy import dendrogram

    layout = dendrogram(linkage, labels=list(names), no_plot=True)
    centred = centroids - centroids.mean(axis=1, keepdims=True)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-30)
    return {
        "linkage": linkage,
        "groupby": [groupby],
        "use_rep": None,
        "cor_method": "pearson",
        "linkage_method": "complete",
        "method": method,
        "categories_ordered": layout["ivl"],
        "categories_idx_ordered": layout["leaves"],
        "dendrogram_info": layout,
        "correlation_matrix": unit @ unit.T,
    }


def unpack_dendrogram(entry: Any, names: Sequence[str]) -> np.ndarray | None:
    """The linkage of an entry with leaf ``i`` standing for ``names[i]``; ``None`` if it has other leaves."""
    if not isinstance(entry, Mapping) or not {"linkage", "categories_ordered", "categories_idx_ordered"} <= set(entry):
        return None
    leaves = [str(name).strip() for name in entry["categories_ordered"]]
    if sorted(leaves) != sorted(names):
        return None
    renumbered = np.arange(2 * len(names) - 1)
    renumbered[np.asarray(entry["categories_idx_ordered"])] = [list(names).index(leaf) for leaf in leaves]
    linkage = np.array(entry["linkage"], np.float64)
    linkage[:, :2] = renumbered[linkage[:, :2].astype(int)]
    return linkage


def rename_leaves(entry: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """Return ``entry`` with new names for the leaves in ``renamed``."""
    leaves = np.array([renamed.get(str(leaf).strip(), leaf) for leaf in entry["categories_ordered"]], object)
    return {**entry, "categories_ordered": leaves, "dendrogram_info": {**entry["dendrogram_info"], "ivl": leaves}}


def follow_renamed_clusters(adata: AnnData, entry: Any, key: str) -> Any:
    """Return ``entry`` with the current names of ``obs[key]``, if it records its cells; ``None`` once regrouped."""
    if not isinstance(entry, Mapping) or "labels" not in entry:
        return entry
    try:
        names = match_labels(adata, entry["labels"], key=key, names=entry["labels"]["names"], call="").names
    except ValueError:
        return None
    leaves = zip(entry["categories_ordered"], entry["categories_idx_ordered"], strict=True)
    renamed = {str(leaf): names[index] for leaf, index in leaves if str(leaf) != names[index]}
    return rename_leaves(entry, renamed) if renamed else entry

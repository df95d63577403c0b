"""Cutting the stored tree over RSEC's clusters."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata.clusters import read_clusters
from ...._anndata.dendrogram import pack_dendrogram
from ...._numerics.dendrogram import Dendrogram
from ...._numerics.partitions import compute_cluster_means
from .. import storage
from ..solver.confounding import MAX_OVERLAP, compute_composition_overlaps
from ..solver.consensus import compute_confidence
from ..solver.hierarchy import Level, select_splits
from ..solver.merging import DEFAULT_CUTOFF, assign_boundary_cells
from .inputs import assign_all

if TYPE_CHECKING:
    from anndata import AnnData

    from ..solver.space import Geometry

Cutoff = float | Literal["auto"]

_BATCH_COLUMN = re.compile(
    r"(^|[\W_])(batch|sample|donor|patient|subject|individual|replicate|orig.ident)(.?id)?$", re.I
)


@dataclass(frozen=True)
class CutOptions:
    """The checked settings of a cut. ``batches`` holds the codes of the columns that splits are compared with."""

    cutoff: Cutoff
    level: Level | int
    assign: bool
    batches: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        if isinstance(self.level, str):
            _anndata.check_option("level, unless it is a number of clusters,", self.level, get_args(Level))
        else:
            _anndata.check_min_integer("level", self.level, 1)
        if self.cutoff != "auto":
            _anndata.check_range("cutoff, unless it is 'auto',", self.cutoff, 0, 1)
            if self.level != "types":
                raise ValueError(f"level={self.level!r} and cutoff={self.cutoff} are two ways to cut. Leave one out.")


def read_batches(adata: AnnData, batch_key: str | Sequence[str] | None) -> dict[str, np.ndarray]:
    """Return the codes of the columns ``batch_key``; by default, of SAM's and of those named as samples or batches."""
    if batch_key is None:
        integrated = adata.uns.get("sam", {}).get("params", {}).get("batch_key")
        batch_key = [
            name
            for name, column in adata.obs.items()
            if isinstance(name, str)
            and (_BATCH_COLUMN.search(name) or name in np.atleast_1d(integrated).tolist())
            and 1 < column.nunique() <= adata.n_obs / 5
        ]
    return {
        name: read_clusters(adata, name).codes for name in ([batch_key] if isinstance(batch_key, str) else batch_key)
    }


def cut_tree(
    run: storage.Run, fit: dict[str, Any], labels: np.ndarray, geometry: Geometry | None, options: CutOptions, key: str
) -> storage.Run:
    """Return ``run`` with the clusters ``labels``, the leaves of ``fit``, merged."""
    tree, sizes = Dendrogram(np.asarray(fit["linkage"])), np.asarray(fit["sizes"])
    is_split = _select_splits(tree, sizes, fit["nodes"], options)
    groups = tree.group_leaves(is_split, sizes)
    if geometry is not None and fit["groupby"] is None:
        merged_labels = assign_boundary_cells(geometry.points, labels, groups)
    else:
        merged_labels = np.append(groups, -1)[labels]
    is_uncertain = merged_labels < 0
    if options.assign:
        merged_labels = np.where(is_uncertain, np.append(groups, 0)[assign_all(labels, run, geometry)], merged_labels)
    elif not len(groups):
        _anndata.logger.warning("There is no stable cluster, so all cells are unassigned.")
    entry = None
    if groups.max(initial=0) > 0:
        names = list(storage.to_categorical(groups).categories)
        centers = compute_cluster_means(np.asarray(fit["centres"], np.float64), groups)
        entry = pack_dendrogram(key, names, tree.collapse_leaves(groups).linkage, centers, method=storage.KEY)
        entry["linkage_method"] = fit["linkage_method"]
    nodes = fit["nodes"].assign(merged=~is_split, confounder=_find_confounders(tree, labels, options.batches))
    _warn_of_confounded_splits(nodes, tree, groups, key)
    section = fit | {"cutoff": options.cutoff, "level": options.level, "nodes": nodes, "merged_into": groups}
    votes = run.get_votes()
    return replace(
        run,
        record=run.record | {storage.MERGE: section},
        labels=merged_labels,
        is_uncertain=is_uncertain,
        confidence=None if votes is None else compute_confidence(votes.to_numpy(), merged_labels),
        dendrogram=entry,
    )


def _select_splits(tree: Dendrogram, sizes: np.ndarray, nodes: pd.DataFrame, options: CutOptions) -> np.ndarray:
    if options.cutoff == "auto" and "pvals_adj" not in nodes:
        return ~nodes["merged"].to_numpy()
    if options.cutoff == "auto" and nodes["pvals_adj"].notna().all():
        return select_splits(
            tree, sizes, {str(name): column.to_numpy() for name, column in nodes.items()}, options.level
        )
    if options.level != "types":
        raise ValueError(
            f"level={options.level!r} needs an embedding. Run `sam.tl.sam(adata)` first, or pass a cutoff."
        )
    cutoff = DEFAULT_CUTOFF if isinstance(options.cutoff, str) else options.cutoff
    return -tree.compute_subtree_minima(-nodes["share"].to_numpy()) >= cutoff


def _find_confounders(tree: Dendrogram, labels: np.ndarray, batches: dict[str, np.ndarray]) -> pd.Series:
    """For each node, the column that its split follows most closely, or an empty string."""
    overlaps = [compute_composition_overlaps(tree, labels, codes) for codes in batches.values()]
    closest = np.argmin([np.full(tree.n_clusters - 1, MAX_OVERLAP), *overlaps], axis=0)
    return pd.Series(np.array(["", *batches], object)[closest], dtype=object)


def _warn_of_confounded_splits(nodes: pd.DataFrame, tree: Dendrogram, groups: np.ndarray, key: str) -> None:
    sides = tree.sides
    for column, confounded in nodes[~nodes["merged"] & (nodes["confounder"] != "")].groupby("confounder"):
        splits = [
            " from ".join("+".join(map(str, np.unique(groups[side]))) for side in sides[node])
            for node in confounded.index
        ]
        _anndata.warn_user(
            f"Splits in adata.obs[{key!r}] follow adata.obs[{column!r}]: {_anndata.format_first_values(splits)}. These "
            f"clusters may be batch effects or sample-specific states. `sam.tl.sam(adata, batch_key={column!r})` "
            "corrects batch effects."
        )

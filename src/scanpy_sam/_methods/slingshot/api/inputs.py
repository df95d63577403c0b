"""Reading Slingshot's clusters, options and stored fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api import types

from ...._anndata import fingerprint_labels, match_labels
from ...._anndata.annotations import Labels, read_labels
from ...._anndata.embedding import read_embedding
from ...._anndata.validation import check_option, format_first_values
from .. import storage
from ..solver import distances
from ..solver.curves import Curve
from ..solver.placement import locate_cells
from ..solver.projection import PaddedCoordinates
from ..solver.tree import Paths

if TYPE_CHECKING:
    from anndata import AnnData

_MAX_CLUSTERS = 1000


def read_clusters(adata: AnnData, groupby: str) -> Labels:
    """The clusters of ``obs[groupby]``."""
    clusters = read_labels(adata, groupby)
    if len(clusters.names) > _MAX_CLUSTERS:
        raise ValueError(
            f"adata.obs[{groupby!r}] has {len(clusters.names):,} labels, and Slingshot takes up to {_MAX_CLUSTERS:,}. "
            "Name a column of clusters."
        )
    return clusters


def read_current_record(adata: AnnData, key: str, *, curves: bool = False) -> tuple[dict[str, Any], Labels]:
    """A copy of ``uns[key]`` with the clusters' current names, and each cell's cluster. Raises after reclustering."""
    record = dict(storage.read_record(adata, key, curves=curves))
    groupby, names = record["params"]["groupby"], list(map(str, record["clusters"]))
    if "labels" not in record and groupby in adata.obs:
        record["labels"] = fingerprint_labels(adata, _match_by_size(adata, record))
    match = match_labels(adata, record.get("labels"), key=groupby, names=names, call="sam.tl.slingshot")
    renamed = match.renamed

    def rename_labels(labels: Any) -> np.ndarray:
        return np.array([renamed[str(label)] for label in labels], object)

    record |= {name: rename_labels(record[name]) for name in ("clusters", "hosts")}
    record["lineages"] = {number: rename_labels(path) for number, path in record["lineages"].items()}
    for table, columns in {"edges": ("source", "target"), "merged": ("cluster", "into")}.items():
        if table in record and match.names != names:
            record[table] = record[table].assign(**{name: rename_labels(record[table][name]) for name in columns})
    return record, Labels(groupby, match.codes, match.names)


def _match_by_size(adata: AnnData, record: dict[str, Any]) -> Labels:
    """Each cell's stored cluster in a record of format 1, which has the clusters' sizes but not their cells."""
    current, names = read_labels(adata, record["params"]["groupby"]), list(map(str, record["clusters"]))
    if set(current.names) != set(names) and np.array_equal(current.sizes, record["sizes"]):
        return Labels(current.key, current.codes, names)
    stored = Labels(current.key, np.append(pd.Index(names).get_indexer(current.names), -1)[current.codes], names)
    is_changed = stored.sizes != record["sizes"] if adata.n_obs == record["n_cells"] else stored.sizes > record["sizes"]
    if is_changed.any() or set(current.names) - set(names):
        raise ValueError(
            f"The stored lineages are stale: adata.obs[{current.key!r}] has changed since they were found. "
            "Run `sam.tl.slingshot` again."
        )
    return stored


def as_list(values: Any) -> list[Any]:
    """One value, several, or ``None``, as a list."""
    if isinstance(values, set | frozenset):
        return sorted(values, key=str)
    return [] if values is None else list(values) if types.is_list_like(values) else [values]


def parse_lineages(lineages: Any) -> dict[str, list[Any]]:
    """The ``lineages`` argument, by name: a mapping, a list of lists of labels, or one list of labels."""
    if lineages is None:
        return {}
    if not isinstance(lineages, Mapping):
        rows = as_list(lineages)
        lineages = dict(enumerate(rows if all(map(types.is_list_like, rows)) else [rows], 1))
    named = {str(name): as_list(path) for name, path in lineages.items()}
    if not named or not all(named.values()) or len(named) < len(lineages):
        raise ValueError("lineages must hold one or more lists of clusters, none empty, under different names.")
    return named


def encode_paths(clusters: Labels, named: dict[str, list[Any]]) -> Paths:
    """The codes of :func:`parse_lineages`."""
    paths = [[clusters.find(label, "lineages") for label in path] for path in named.values()]
    for name, path in zip(named, paths, strict=True):
        if len(set(path)) < len(path) or paths.count(path) > 1:
            raise ValueError(f"Lineage {name!r} repeats a cluster or another lineage. Give each once.")
    return paths


def parse_distance(clusters: Labels, distance: Any) -> distances.Distance:
    """The ``distance`` argument; a table comes back as an array in the order of the clusters."""
    if callable(distance):
        return distance
    if not types.is_list_like(distance):
        check_option("distance", distance, distances.NAMES)
        return distance
    if isinstance(distance, pd.DataFrame):
        distance = distance.rename(index=str, columns=str)
        if missing := [name for name in clusters.names if name not in distance.index or name not in distance.columns]:
            raise ValueError(
                f"distance needs a row and a column for every cluster, and lacks {format_first_values(missing)}."
            )
        distance = distance.loc[clusters.names, clusters.names]
    matrix, n = np.array(distance, np.float64), len(clusters.names)
    if matrix.shape != (n, n) or not np.all(np.isfinite(matrix) & (matrix >= 0)):
        raise ValueError(
            f"distance must be {n} × {n} finite numbers, 0 or more, in the order {format_first_values(clusters.names)}."
        )
    if np.abs(matrix - matrix.T).max() > 1e-6 * matrix.max():
        raise ValueError("distance must be symmetric. Average it with its transpose.")
    return (matrix + matrix.T) / 2


def read_curves(record: dict[str, Any]) -> list[Curve]:
    """The stored curves in the rescaled coordinates of the fit, in the order of the lineages."""
    stored, scales = (record["curves"][str(i + 1)] for i in range(len(record["names"]))), storage.get_scales(record)
    return [Curve(np.asarray(curve["points"]) * scales, np.asarray(curve["pseudotime"])) for curve in stored]


def is_embedding_unchanged(adata: AnnData, key: str) -> bool:
    """Whether the fitted embedding is unchanged: projecting a sample of cells must reproduce their pseudotimes."""
    record = storage.read_record(adata, key, curves=True)
    use_rep, n_pcs = record["params"]["use_rep"], int(record["params"]["n_pcs"])
    if use_rep not in adata.obsm:
        return False
    values = read_embedding(adata, use_rep).values
    if values.shape[1] < n_pcs:
        return False
    sampled_cells = slice(None, None, max(1, adata.n_obs // 200))
    coordinates, fitted = (
        PaddedCoordinates(values[sampled_cells, :n_pcs] * storage.get_scales(record)),
        read_curves(record),
    )
    errors = (
        np.column_stack([locate_cells(coordinates, curve)[0] for curve in fitted])
        - storage.read_pseudotimes(adata, key).pseudotime[sampled_cells]
    )
    return bool(np.nanmean(np.abs(errors)) <= 1e-3 * max(curve.pseudotime[-1] for curve in fitted))

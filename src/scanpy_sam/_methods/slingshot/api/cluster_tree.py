"""Slingshot's first step on clusters, from the user's options to the record of the tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Embedding, Labels
from ..solver import tree
from ..solver.distances import compute_cluster_distances, split_by_cluster
from ..solver.merge import MergedLineages, merge_lineages
from ..solver.support import Support, bootstrap_tree
from . import inputs

if TYPE_CHECKING:
    from anndata import AnnData

    from .options import TreeOptions

_DEFAULT_DIMENSIONS = 5
_DEFAULT_SEPARATION = 3.0
_SUPPORT_COLUMNS = ["support", "support_cells", "support_dims"]


def find_cluster_lineages(
    adata: AnnData, cluster_labels: Labels, flavor: str, options: TreeOptions
) -> tuple[dict[str, Any], Embedding]:
    """The record of the minimum spanning tree, and the coordinates that it was built on."""
    omega, merge, n_bootstraps = (
        _parse_optional_threshold("omega", options.omega),
        _parse_optional_threshold("merge", options.merge),
        options.n_bootstraps,
    )
    start, end = options.start, options.end
    named = inputs.parse_lineages(options.lineages)
    if named and (start or end or omega is not False or merge is not False):
        raise ValueError("lineages fixes the whole tree. Leave out start, end, omega and merge, or leave out lineages.")
    starts, ends = find_starts_and_ends(cluster_labels, start, end)
    distance, generator = (
        inputs.parse_distance(cluster_labels, options.distance),
        _anndata.create_generator(options.rng),
    )
    embedding, dimensions, all_columns = _read_coordinates(
        adata, options.use_rep, options.n_pcs, n_bootstraps, options.bootstrap_n_pcs
    )
    if n_bootstraps and isinstance(distance, np.ndarray):
        raise ValueError("A table of distances cannot be bootstrapped. Pass distance as a name or a function.")
    n_dims, names = embedding.values.shape[1], np.array(cluster_labels.names, dtype=object)
    _anndata.require_memory(32 * len(names) * all_columns.shape[1] ** 2, "Comparing the clusters", "Lower n_pcs.")

    clusters = split_by_cluster(embedding.values, cluster_labels.codes, len(names))
    [matrix] = compute_cluster_distances(clusters, distance, [n_dims])
    paths = (
        inputs.encode_paths(cluster_labels, named)
        if named
        else _infer_paths(matrix, cluster_labels, starts, ends, omega)
    )
    merged = MergedLineages(paths, np.arange(len(names)), np.zeros(len(names)))
    if merge is not False:
        merged = merge_lineages(clusters, paths, ends, _DEFAULT_SEPARATION if merge is True else merge)
    _warn_about_inferred_roots(names, merged.paths, [path[0] for path in paths] if named else starts)

    record = build_tree_record(adata, cluster_labels, clusters, list(named), merged, matrix)
    record["params"] = {
        "flavor": flavor,
        "groupby": cluster_labels.key,
        "use_rep": embedding.key,
        "n_pcs": n_dims,
        "omega": omega,
        "merge": merge,
        "distance": distance if isinstance(distance, str) else "given",
    }
    if n_bootstraps:
        support = bootstrap_tree(
            split_by_cluster(all_columns, cluster_labels.codes, len(names)),
            merged.paths,
            merged.hosts,
            distance=distance,
            ends=ends,
            omega=omega,
            fitted=n_dims,
            dimensions=dimensions,
            n_bootstraps=n_bootstraps,
            rng=generator,
        )
        record["params"]["n_bootstraps"] = n_bootstraps
        _add_support(record, support)
    return record, embedding


def _parse_optional_threshold(name: str, value: Any) -> float | bool:
    """An option that is off, on with its default, or a number."""
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    _anndata.check_range(name, value, 0)
    return float(value)


def find_starts_and_ends(cluster_labels: Labels, start: list[Any], end: list[Any]) -> tuple[list[int], list[int]]:
    """The codes of the labels in ``start`` and in ``end``."""
    starts, ends = cluster_labels.find_all(start, "start"), cluster_labels.find_all(end, "end")
    if both := [cluster_labels.names[code] for code in starts if code in ends]:
        raise ValueError(f"{_anndata.format_first_values(both)} is both a start and an end. Name it as one of them.")
    if len(ends) == len(cluster_labels.names):
        raise ValueError("end names every cluster, which leaves none to start from. Name fewer.")
    return starts, ends


def _read_coordinates(
    adata: AnnData, use_rep: str | None, n_pcs: int | None, n_bootstraps: int, counts: Sequence[int] | None
) -> tuple[Embedding, list[int], np.ndarray]:
    """The coordinates to fit; the numbers of dimensions to bootstrap; and as many columns as the largest."""
    _anndata.check_min_integer("n_bootstraps", n_bootstraps, 0)
    if counts is not None and not n_bootstraps:
        raise ValueError("bootstrap_n_pcs needs a bootstrap. Pass n_bootstraps=100 too.")
    key = _anndata.read_embedding(adata, use_rep, 1).key
    width = int(np.prod(adata.obsm[key].shape[1:]))
    embedding = _anndata.read_embedding(
        adata, key, min(_DEFAULT_DIMENSIONS, width) if use_rep is n_pcs is None else n_pcs
    )
    fitted = embedding.values.shape[1]
    if not n_bootstraps:
        return embedding, [fitted], embedding.values
    requested = range(max(fitted - 2, 2), min(fitted + 2, width) + 1) if counts is None else inputs.as_list(counts)
    for count in requested:
        _anndata.check_min_integer("bootstrap_n_pcs", count, 1)
        _anndata.check_range("bootstrap_n_pcs", count, 1, width)
    dimensions = sorted({fitted, *map(int, requested)})
    return embedding, dimensions, _anndata.read_embedding(adata, key, dimensions[-1]).values


def _infer_paths(
    matrix: np.ndarray, cluster_labels: Labels, starts: list[int], ends: list[int], omega: float | bool
) -> tree.Paths:
    adjacency = tree.build_spanning_forest(matrix, ends, omega)
    for members in tree.find_components(adjacency):
        if len(conflicting := [cluster_labels.names[code] for code in starts if code in members]) > 1:
            raise ValueError(
                f"start names {_anndata.format_first_values(conflicting)}, which are in one tree. "
                "Name one of them, cut the tree with omega=..., or give lineages=... outright."
            )
    return tree.find_paths(adjacency, matrix, starts, ends)


def _warn_about_inferred_roots(names: np.ndarray, paths: tree.Paths, starts: list[int]) -> None:
    if inferred := dict.fromkeys(names[path[0]] for path in paths if len(path) > 1 and path[0] not in starts):
        _anndata.warn_user(
            f"The direction is a guess: without start, lineages are rooted at "
            f"{_anndata.format_first_values(inferred)}. "
            "Name the earliest cluster of each tree with start=..."
        )
    if singletons := [names[path[0]] for path in paths if len(path) == 1]:
        _anndata.warn_user(
            f"The direction is a guess in lineages of one cluster: {_anndata.format_first_values(singletons)}."
        )


def build_tree_record(
    adata: AnnData,
    labels: Labels,
    clusters: list[np.ndarray],
    user_names: list[str],
    merged: MergedLineages,
    matrix: np.ndarray,
) -> dict[str, Any]:
    """The entries of ``uns`` that describe the clusters, their distance ``matrix`` and their paths."""
    names = np.array(labels.names, dtype=object)
    first, second = tree.list_edges(merged.paths).T
    numbers = [str(i + 1) for i in range(len(merged.paths))]
    record = {
        "n_cells": adata.n_obs,
        "clusters": names,
        "labels": _anndata.fingerprint_labels(adata, labels),
        "sizes": labels.sizes,
        "centers": np.array([cells.mean(axis=0) for cells in clusters]),
        "distances": matrix,
        "hosts": names[merged.hosts],
        "names": np.array(user_names or numbers, dtype=object),
        "lineages": {number: names[path] for number, path in zip(numbers, merged.paths, strict=True)},
        "edges": build_table(source=names[first], target=names[second], distance=matrix[first, second]),
    }
    if len(moved := np.flatnonzero(merged.hosts != np.arange(len(names)))):
        record["merged"] = build_table(
            cluster=names[moved], into=names[merged.hosts[moved]], separation=merged.separations[moved]
        )
    return record


def build_table(**columns: Any) -> pd.DataFrame:
    """A table with the text index that h5ad needs."""
    return pd.DataFrame(columns).rename(index=str)


def _add_support(record: dict[str, Any], support: Support) -> None:
    record["edges"][_SUPPORT_COLUMNS] = support.edges
    record["support"] = build_table(
        lineage=record["names"], **dict(zip(_SUPPORT_COLUMNS, support.lineages.T, strict=True))
    )
    rows = [(n, " > ".join(record["clusters"][path])) for n, paths in support.by_dimension.items() for path in paths]
    record["lineages_by_n_pcs"] = build_table(n_pcs=[row[0] for row in rows], clusters=[row[1] for row in rows])

"""How often each edge and lineage is recovered when the cells or the number of dimensions change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...._parallel import map_parallel
from .distances import Distance, compute_cluster_distances
from .tree import Paths, build_spanning_forest, find_paths, list_edges


@dataclass(frozen=True)
class Support:
    """Fractions of trees, in three columns: over cells and dimensions together, over cells, and over dimensions."""

    edges: np.ndarray
    lineages: np.ndarray
    #: The lineages that all cells give in each number of dimensions.
    by_dimension: dict[int, Paths]


def bootstrap_tree(
    clusters: list[np.ndarray],
    paths: Paths,
    hosts: np.ndarray,
    *,
    distance: Distance,
    ends: Sequence[int],
    omega: float | bool,
    fitted: int,
    dimensions: Sequence[int],
    n_bootstraps: int,
    rng: np.random.Generator,
) -> Support:
    """Resample the cells of each cluster, and rebuild the tree in each of ``dimensions``, which include ``fitted``.

    A lineage is recovered if its edges are, and its last cluster leads to no other, apart from those merged away.
    """
    clusters = [cells[np.lexsort(cells.T)] for cells in clusters]  # so that draws do not depend on the cells' order
    steps, kept = list_edges(paths), hosts == np.arange(len(hosts))

    def match_tree(matrix: np.ndarray) -> np.ndarray:
        adjacency = build_spanning_forest(matrix, ends, omega)
        has_lineage = [
            adjacency[path[:-1], path[1:]].all() and adjacency[path[-1], kept].sum() == (len(path) > 1)
            for path in paths
        ]
        return np.append(adjacency[steps[:, 0], steps[:, 1]], has_lineage)

    def run_replicate(generator: np.random.Generator) -> list[np.ndarray]:
        resampled = [cells[generator.integers(len(cells), size=len(cells))] for cells in clusters]
        return [match_tree(matrix) for matrix in compute_cluster_distances(resampled, distance, dimensions)]

    seeds = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=n_bootstraps)]
    bootstrap_support = np.mean(map_parallel(run_replicate, seeds, label="Bootstrapping lineages"), axis=0)
    matrices = compute_cluster_distances(clusters, distance, dimensions)
    dimension_support = np.mean([match_tree(matrix) for matrix in matrices], axis=0)
    table = np.column_stack(
        [bootstrap_support.mean(axis=0), bootstrap_support[list(dimensions).index(fitted)], dimension_support]
    )
    roots = [path[0] for path in paths]
    by_dimension = {
        count: find_paths(build_spanning_forest(matrix, ends, omega), matrix, roots, ends)
        for count, matrix in zip(dimensions, matrices, strict=True)
    }
    return Support(table[: len(steps)], table[len(steps) :], by_dimension)

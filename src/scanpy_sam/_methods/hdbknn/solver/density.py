"""HDBSCAN on a neighbour graph, with its outliers assigned by their neighbours' votes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from ...._numerics.dendrogram import build_ward_dendrogram
from ...._numerics.neighbors import as_euclidean, count_votes, find_neighbor_indices, find_neighbors
from ...._numerics.partitions import compute_cluster_means, fill_by_distance, rank_labels_by_size
from ...._numerics.separation import SIGNIFICANCE_LEVEL, run_separation_test, run_split_tests
from ...._parallel import compile_kernel

#: The spanning tree is sought among this many edges of each cell: more on small data, where they cost nothing.
_MIN_EDGES, _MAX_EDGES, _EDGE_BUDGET = 20, 100, 500_000
_MAX_SAMPLED_CELLS = 4000
_N_SMOOTHING_NEIGHBORS = 20
#: Smoothing shrinks a group of that size to a point. So no gap counts below this fraction of the cells' own scatter.
_RESOLUTION = 0.5
#: In noisy data that scatter is as large as the gaps between types, so the limit stops at this fraction of the spread.
_MAX_RESOLUTION = 0.08
#: Chance clumps in one cloud of points leave more than this fraction of it as outliers.
_MAX_OUTLIER_FRACTION = 0.9
#: A cluster with over this fraction of the clustered cells is searched again.
_DOMINANT_FRACTION = 0.5


@dataclass(frozen=True)
class Clusters:
    """Codes from 0 for the largest cluster, and the cells that HDBSCAN itself left out."""

    codes: np.ndarray
    outliers: np.ndarray
    min_cluster_size: int
    min_samples: int


def _find_intercomponent_edges(
    points: np.ndarray, component_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Edges from sampled cells to their nearest neighbours in other connected components, and their lengths."""
    step = -(-len(points) // _MAX_SAMPLED_CELLS)
    sample = np.union1d(np.arange(0, len(points), step), np.unique(component_labels, return_index=True)[1])
    edges = []
    # Two component labels differ in some bit, so these searches find each cell's nearest in another component.
    for bit in range(int(component_labels.max()).bit_length()):
        side = (component_labels[sample] >> bit & 1).astype(bool)
        for sources, targets in ((sample[side], sample[~side]), (sample[~side], sample[side])):
            neighbors = find_neighbors(points[targets], 1, queries=points[sources])
            edges.append((sources, targets[neighbors.indices[:, 0]], neighbors.distances[:, 0]))
    first, second, lengths = map(np.concatenate, zip(*edges, strict=True))
    once = np.unique(first * len(points) + second, return_index=True)[1]
    return first[once], second[once], lengths[once]


def build_spanning_tree(points: np.ndarray, min_samples: int) -> sp.csr_matrix:
    """The minimum spanning tree under mutual reachability, from near neighbours and edges between their components."""
    n = len(points)
    neighbors = find_neighbors(points, max(int(np.clip(_EDGE_BUDGET // n, _MIN_EDGES, _MAX_EDGES)), min_samples + 1))
    core = neighbors.distances[:, min_samples]
    # Equal cells would be infinitely dense, and a stored zero is no edge.
    core = np.maximum(core, 0.1 * np.median(core[core > 0]) if core.any() else 1e-6 * (np.ptp(points) or 1))

    def build_reachability_graph(first: np.ndarray, second: np.ndarray, lengths: np.ndarray) -> sp.csr_matrix:
        return sp.csr_matrix((np.maximum(lengths, np.maximum(core[first], core[second])), (first, second)), (n, n))

    others = neighbors.indices[:, 1:]
    cells = np.repeat(np.arange(n), others.shape[1])
    tree = minimum_spanning_tree(build_reachability_graph(cells, others.ravel(), neighbors.distances[:, 1:].ravel()))
    while (component_labels := connected_components(tree, directed=False)[1]).any():
        tree = minimum_spanning_tree(
            tree + build_reachability_graph(*_find_intercomponent_edges(points, component_labels))
        )
    return sp.csr_matrix(tree)


def _build_density_tree(
    values: np.ndarray, metric: str, k: int, std_exponent: float, min_samples: int
) -> sp.csr_matrix:
    """The :func:`build_spanning_tree` of the emphasised cells, each averaged with its ``k`` nearest unless ``k`` is 0.

    Density means little without that: in dozens of noisy dimensions all distances are much alike.
    """
    points = values
    if std_exponent:
        std = values.std(axis=0)
        points = (values - values.mean(axis=0)) * (std / (std.max() or 1)) ** std_exponent
    points = as_euclidean(points, metric)
    if not k:
        return build_spanning_tree(points, min_samples)
    # Neighbours come from all dimensions, so cells that differ in minor ones are not mixed.
    neighbours, n = find_neighbor_indices(values, k, metric), len(values)
    means = sp.csr_matrix((np.full(n * k, 1 / k), neighbours.ravel(), np.arange(n + 1) * k), (n, n)) @ points
    means = as_euclidean(means, metric)
    tree = build_spanning_tree(means, min_samples)
    scatter, extent = np.median(np.linalg.norm(means - points, axis=1)), np.sqrt(means.var(axis=0).sum())
    # Edges under the limit keep their order, or the order of the cells would decide.
    lengths = np.maximum(tree.data, min(_RESOLUTION * scatter, _MAX_RESOLUTION * extent)) + 1e-9 * tree.data
    # Smoothing makes clumps within clusters, which density as 1 / distance would prefer; its root does not.
    tree.data = np.sqrt(lengths)
    return tree


@compile_kernel
def _build_single_linkage(first: np.ndarray, second: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """SciPy's linkage matrix, from the edges of a spanning tree in ascending order."""
    n = len(lengths) + 1
    parents, sizes, linkage = np.arange(2 * n - 1), np.ones(2 * n - 1), np.empty((n - 1, 4))
    for edge in range(n - 1):
        sizes[n + edge] = 0
        for side in range(2):
            node = second[edge] if side else first[edge]
            while parents[node] != node:
                parents[node], node = n + edge, parents[node]  # later searches skip this path
            parents[node], linkage[edge, side] = n + edge, node
            sizes[n + edge] += sizes[node]
        linkage[edge, 2], linkage[edge, 3] = lengths[edge], sizes[n + edge]
    return linkage


def select_dense_clusters(tree: sp.csr_matrix, min_cluster_size: int) -> np.ndarray:
    """HDBSCAN's clusters of a :func:`build_spanning_tree`; -1 is an outlier."""
    import hdbscan

    edges = tree.tocoo()
    order = np.argsort(edges.data, kind="stable")
    first, second = (ends[order].astype(np.int64) for ends in (edges.row, edges.col))
    linkage = _build_single_linkage(first, second, edges.data[order])
    try:  # The package's linkage takes quadratic time. Its later steps are undocumented, and may move or change.
        steps = hdbscan.hdbscan_
        condensed = steps.condense_tree(linkage, min_cluster_size)
        return steps.get_clusters(condensed, steps.compute_stability(condensed))[0]
    except (AttributeError, TypeError):
        return hdbscan.HDBSCAN(min_cluster_size, min_samples=1, metric="precomputed").fit_predict(tree + tree.T)


def _has_gap(values: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the two main branches of these clusters are more separated than the parts of a uniform population."""
    codes = fill_by_distance(values, codes)
    sides = build_ward_dendrogram(compute_cluster_means(values, codes), np.bincount(codes)).sides[0]
    test = run_separation_test(values, *(np.flatnonzero(np.isin(codes, side)) for side in sides))
    return test.uniform_pvalue <= SIGNIFICANCE_LEVEL


def _merge_insignificant_splits(values: np.ndarray, points: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Merge the branches of Ward's tree whose cells may be one population, in which smoothing creates density peaks."""
    sizes = np.bincount(codes)
    tree = build_ward_dendrogram(compute_cluster_means(points, codes), sizes)
    return tree.group_leaves(run_split_tests(values, codes, tree).pvals_adj <= SIGNIFICANCE_LEVEL, sizes)[codes]


def _split_dominant(values: np.ndarray, tree: sp.csr_matrix, codes: np.ndarray, size: int) -> np.ndarray:
    """Cluster the cells of a cluster that holds most of them on their own, for as long as that finds a gap.

    A few far cells make all the rest look like one very stable cluster, whatever its parts.
    """
    codes = codes.copy()
    while (sizes := np.bincount(codes + 1)[1:]).max() > _DOMINANT_FRACTION * sizes.sum():
        cells = np.flatnonzero(codes == sizes.argmax())
        parts = select_dense_clusters(tree[cells][:, cells], size)
        if np.mean(parts < 0) > _MAX_OUTLIER_FRACTION or not _has_gap(values[cells], parts):
            break
        codes[cells] = np.where(parts < 0, -1, parts + len(sizes))
    return codes


def fit_hdbknn(
    values: np.ndarray,
    metric: str,
    *,
    min_cluster_size: int | None = None,
    min_samples: int | None = None,
    n_neighbors: int = 20,
    std_exponent: float = 0,
    smooth: bool = True,
) -> Clusters:
    """Cluster all cells. If HDBSCAN finds next to nothing, they form one cluster of outliers."""
    n = len(values)
    size = min_cluster_size or int(np.clip(np.sqrt(n) / 4, np.clip(n // 6, 3, 10), 30))
    samples, codes = min(min_samples or min(size, 10), n - 1), np.full(n, -1)
    points = as_euclidean(values, metric)
    if n >= 2 * size:
        tree = _build_density_tree(
            values, metric, min(_N_SMOOTHING_NEIGHBORS, 2 * size, n // 4) if smooth else 0, std_exponent, samples
        )
        codes = select_dense_clusters(tree, size)
    if np.mean(codes < 0) > _MAX_OUTLIER_FRACTION:
        return Clusters(np.zeros(n, np.int64), np.ones(n, bool), size, samples)
    if smooth:
        codes = _split_dominant(values, tree, codes, size)
    if (outliers := codes < 0).any():
        voters = find_neighbors(points[~outliers], n_neighbors, queries=points[outliers]).indices
        codes[outliers] = count_votes(codes[~outliers][voters])[0]
    codes = rank_labels_by_size(codes)
    if smooth:
        codes = _merge_insignificant_splits(values, points, codes)
    return Clusters(codes, outliers, size, samples)

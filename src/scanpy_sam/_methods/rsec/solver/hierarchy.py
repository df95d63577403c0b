"""The hierarchy of clusters: agglomeration by connectivity in the neighbor graph, and its cuts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

from ...._numerics.communities import aggregate_graph
from ...._numerics.dendrogram import Dendrogram
from ...._numerics.separation import SIGNIFICANCE_LEVEL
from .profiles import (
    Profile,
    compute_median_marker_count,
    count_markers,
    differ_only_in_depth,
    find_nearest_profiles,
    is_depth_bimodal,
)

Level = Literal["broad", "types", "subtypes"]

#: A level keeps the significant splits whose connectivity is lower. docs/benchmarks/rsec.md has the ablation of these
#: bounds and of the constants below.
MAX_CONNECTIVITY = {"broad": 0.01, "types": 0.05, "subtypes": np.inf}
#: 1 gives the resolution at which modularity would join two clusters, which splits large clusters before small ones.
_VOLUME_EXPONENT = 0.75
#: Markers divide the connectivity by up to this factor, which is reached at this number.
_MAX_MARKER_FACTOR, _MAX_MARKERS = 3, 10
#: A split that follows library size is at most a subtype if it has under this fraction of the median marker count.
_MIN_MARKER_FRACTION = 0.025
#: Above this separation the sides have a gap, which the graph cannot show for clusters smaller than a neighborhood.
_GAP_SEPARATION = 2
#: In a continuum even the main splits are well connected, so the bound of "types" increases to this multiple of theirs.
_CONTINUUM_FACTOR = 4
#: Clusters without an edge between them get up to this connectivity, decreasing with their distance.
_DISCONNECTED = 1e-4


@dataclass(frozen=True)
class Hierarchy:
    """A tree, and for each node (root first) the results of :meth:`_Agglomeration.compare_pair`."""

    tree: Dendrogram
    connectivities: np.ndarray
    marker_counts: np.ndarray
    follows_depth: np.ndarray
    is_depth_only: np.ndarray

    @property
    def is_isolated(self) -> np.ndarray:
        """The nodes whose sides are unlikely to be fragments of one population: weakly connected, or with markers."""
        return (self.connectivities < MAX_CONNECTIVITY["types"]) | (self.marker_counts >= _MAX_MARKERS)


class _Agglomeration:
    """The clusters that remain during agglomeration. A merged cluster takes the index of its first part."""

    def __init__(self, graph: sp.csr_matrix, labels: np.ndarray, centers: np.ndarray, profiles: list[Profile]) -> None:
        weights = aggregate_graph(graph, labels).toarray()
        self.weights = weights / (weights.sum() or 1.0)
        self.volumes = np.maximum(self.weights.sum(axis=1), 1e-12)
        self.centers = (centers - centers.mean(axis=0)) / (np.sqrt(centers.var(axis=0).sum()) or 1.0)
        self.profiles = list(profiles)
        self.depth_moments = np.array([profile.depth_sums / profile.n_cells for profile in profiles])
        self.min_markers = _MIN_MARKER_FRACTION * compute_median_marker_count(profiles)
        self.is_active = np.ones(len(centers), bool)
        # Depth can disconnect the cells of one type in the graph, while their profiles stay similar.
        self.is_adjacent = self.weights > 0
        self.is_adjacent[np.arange(len(centers)), find_nearest_profiles(profiles)] = True
        self.is_adjacent |= self.is_adjacent.T

    def compute_graph_connectivities(self, index: int) -> np.ndarray:
        """Return the connectivity of a cluster to each cluster, before the genes are considered."""
        distances = cdist(self.centers[[index]], self.centers)[0]
        scaled_weights = self.weights[index] / (self.volumes[index] * self.volumes) ** _VOLUME_EXPONENT
        return scaled_weights + _DISCONNECTED / (1 + distances) ** 2

    def _select_depth_splits(self, index: int) -> np.ndarray:
        return self.is_adjacent[index] & is_depth_bimodal(self.depth_moments[index], self.depth_moments)

    def compare_pair(self, first: int, second: int) -> tuple[float, int, bool, bool]:
        """Return the connectivity of two clusters, their number of markers, and two flags.

        The first is whether they differ in library size and in few markers, the second whether in library size alone.
        """
        profiles = self.profiles[first], self.profiles[second]
        connectivity = self.compute_graph_connectivities(first)[second]
        if differ_only_in_depth(*profiles):
            return max(connectivity, MAX_CONNECTIVITY["types"]), 0, True, True
        n_markers = count_markers(*profiles)
        if n_markers < self.min_markers and self.weights[first, second] and self._select_depth_splits(first)[second]:
            return max(connectivity, MAX_CONNECTIVITY["types"]), n_markers, True, False
        return connectivity / np.interp(n_markers, (0, _MAX_MARKERS), (1, _MAX_MARKER_FACTOR)), n_markers, False, False

    def compute_upper_bounds(self, index: int) -> np.ndarray:
        """Return bounds on :meth:`compare_pair` that need no genes; 0 for the cluster itself and for merged ones."""
        bounds = self.compute_graph_connectivities(index)
        bounds = np.maximum(bounds, self._select_depth_splits(index) * MAX_CONNECTIVITY["types"]) * self.is_active
        bounds[index] = 0
        return bounds

    def merge_pair(self, first: int, second: int) -> None:
        """Add cluster ``second`` to cluster ``first``."""
        sizes = [self.profiles[index].n_cells for index in (first, second)]
        self.centers[first] = np.average(self.centers[[first, second]], axis=0, weights=sizes)
        self.profiles[first] += self.profiles[second]
        self.depth_moments[first] = self.profiles[first].depth_sums / sum(sizes)
        self.volumes[first] += self.volumes[second]
        for matrix in (self.weights, self.is_adjacent):
            matrix[first] = matrix[:, first] = matrix[first] + matrix[second]
        self.is_active[second] = False


def build_hierarchy(
    graph: sp.csr_matrix, labels: np.ndarray, centers: np.ndarray, profiles: list[Profile]
) -> Hierarchy:
    """Join the two most connected clusters until one is left. ``labels`` has no -1."""
    state, n_leaves = _Agglomeration(graph, labels, centers, profiles), len(centers)
    priorities = np.array([state.compute_upper_bounds(index) for index in range(n_leaves)])
    is_exact = np.zeros(priorities.shape, bool)
    nodes, leaf_counts, linkage = np.arange(n_leaves), np.ones(n_leaves), np.empty((n_leaves - 1, 4))
    comparisons: list[tuple[float, int, bool, bool]] = []
    while (step := len(comparisons)) < n_leaves - 1:
        first, second = divmod(int(priorities.argmax()), n_leaves)
        comparison, entries = state.compare_pair(first, second), ([first, second], [second, first])
        if not is_exact[first, second] and comparison[0] < priorities[first, second]:
            priorities[entries], is_exact[entries] = comparison[0], True
            continue
        leaf_counts[first] += leaf_counts[second]
        linkage[step] = *sorted(nodes[[first, second]]), np.log1p(1 / comparison[0]), leaf_counts[first]
        comparisons.append(comparison)
        state.merge_pair(first, second)
        nodes[first] = n_leaves + step
        priorities[second] = priorities[:, second] = 0
        priorities[first] = priorities[:, first] = state.compute_upper_bounds(first)
        is_exact[first] = is_exact[:, first] = False
    linkage[:, 2] = np.maximum.accumulate(linkage[:, 2])
    return Hierarchy(Dendrogram(linkage), *map(np.array, zip(*comparisons[::-1], strict=True)))


def score_tree(
    tree: Dendrogram, graph: sp.csr_matrix, labels: np.ndarray, centers: np.ndarray, profiles: list[Profile]
) -> Hierarchy:
    """Compute the statistics of :func:`build_hierarchy` at the nodes of another tree."""
    state, rows = _Agglomeration(graph, labels, centers, profiles), []
    for left, right in tree.sides[::-1]:
        pair = sorted((left[0], right[0]))
        rows.append(state.compare_pair(*pair))
        state.merge_pair(*pair)
    return Hierarchy(tree, *map(np.array, zip(*rows[::-1], strict=True)))


def select_splits(
    tree: Dendrogram, sizes: np.ndarray, nodes: Mapping[str, np.ndarray], level: Level | int
) -> np.ndarray:
    """Return which nodes are split at a named ``level``, or for at most that number of clusters.

    ``nodes`` holds the columns ``pvals_adj``, ``connectivity``, ``separation`` and ``follows_depth``.
    """
    is_significant, connectivities = nodes["pvals_adj"] <= SIGNIFICANCE_LEVEL, nodes["connectivity"]
    if not isinstance(level, str):
        return is_significant & (np.cumsum(is_significant) < level)
    is_selected = is_significant & (connectivities < MAX_CONNECTIVITY[level])
    if level == "types" and is_selected.any():
        weights = [min(sizes[left].sum(), sizes[right].sum()) for left, right in tree.sides] * is_selected
        is_selected |= connectivities < _CONTINUUM_FACTOR * np.average(connectivities, weights=weights)
    if level == "types":
        is_selected = (is_selected | (nodes["separation"] > _GAP_SEPARATION)) & ~nodes["follows_depth"]
    return tree.compute_subtree_minima(~(is_significant & is_selected)) == 0

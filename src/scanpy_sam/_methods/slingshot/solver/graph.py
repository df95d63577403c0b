"""A connected neighbor graph of denoised cells, and the cells that do not belong in it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, dijkstra

from ...._numerics.neighbors import Neighbors, find_neighbors

N_SMOOTHING_NEIGHBORS = 15
N_GRAPH_NEIGHBORS = 6
#: A cell is an outlier if its neighbors are this many times farther from it than their neighbors are from them.
MAX_RADIUS_RATIO = 3.0
#: The gap to a foreign population exceeds this fraction of the trajectory's length, and this multiple of other gaps.
MAX_GAP_TO_LENGTH, MAX_GAP_RATIO = 1 / 3, 2.0


@dataclass(frozen=True)
class Constraints:
    """Prior knowledge, with one value for each cell."""

    #: The index of the known terminal state, or -1.
    ends: np.ndarray
    #: The rank of the sampling time, or NaN.
    stages: np.ndarray

    def select_cells(self, cells: np.ndarray) -> Constraints:
        """The constraints of ``cells``."""
        return Constraints(self.ends[cells], self.stages[cells])


@dataclass(frozen=True)
class CellGraph:
    """A graph whose vertices are a sample of the cells."""

    adjacency: sp.csr_matrix
    #: For each cell, sampled or not, the nearest vertex.
    vertices: np.ndarray
    #: For each vertex, the geodesic distance from the root.
    distances: np.ndarray
    #: For each vertex, the local mean distance between neighbors before denoising.
    noise: np.ndarray
    #: For each vertex, the local mean of ``Constraints.stages``.
    stages: np.ndarray
    #: For each vertex, its component before gaps were bridged. Components are numbered in the order of bridging.
    components: np.ndarray
    #: For each component, the vertex that it was attached to, and the length of that edge.
    sources: np.ndarray
    gaps: np.ndarray


def choose_neighbor_count(n_cells: int) -> int:
    """The number of cells that are averaged, which is also the minimum size of a branch."""
    return int(np.clip(np.sqrt(n_cells), 1, N_SMOOTHING_NEIGHBORS))


def build_cell_graph(points: np.ndarray, sample: np.ndarray, root: int, constraints: Constraints) -> CellGraph:
    """Replace each cell by the mean of its neighbors in ``sample``, and connect the sample's nearest neighbors."""
    n_neighbors = choose_neighbor_count(len(points))
    neighbors = find_neighbors(points[sample], n_neighbors, queries=points)
    indices = neighbors.indices[sample]
    denoised = points[sample][neighbors.indices].mean(axis=1)
    noise = neighbors.distances[sample, min(1, indices.shape[1] - 1) :].mean(axis=1)[indices].mean(axis=1)
    ends, stages = constraints.ends[sample], _average_finite(constraints.stages[sample][indices])

    neighbors = find_neighbors(denoised[sample], min(N_GRAPH_NEIGHBORS, n_neighbors) + 1, queries=denoised)
    vertices = neighbors.indices[:, 0].copy()
    vertices[sample] = np.arange(len(sample))
    rows = np.repeat(np.arange(len(sample)), neighbors.indices.shape[1])
    columns, lengths = neighbors.indices[sample].ravel(), neighbors.distances[sample].ravel()
    is_allowed = (ends[rows] == ends[columns]) & ~_skips_stage(stages[rows], stages[columns])
    edges = rows[is_allowed], columns[is_allowed], lengths[is_allowed]
    components = connected_components(_build_adjacency(*edges, len(sample)), directed=False)[1]
    components, bridges = _bridge_components(denoised[sample], components, vertices[root], Constraints(ends, stages))
    rows, columns, lengths = (np.append(a, b).astype(a.dtype) for a, b in zip(edges, bridges.T, strict=True))
    adjacency = _build_adjacency(rows, columns, lengths, len(sample))
    distances = dijkstra(adjacency, indices=vertices[root])
    sources, gaps = np.append(vertices[root], bridges[:, 0]).astype(np.int64), np.append(0, bridges[:, 2])
    return CellGraph(adjacency, vertices, distances, noise, stages, components, sources, gaps)


def _average_finite(values: np.ndarray) -> np.ndarray:
    """The mean of each row's finite values; NaN if it has none."""
    counts = np.isfinite(values).sum(axis=1)
    return np.divide(np.nansum(values, axis=1), counts, out=np.full(len(values), np.nan), where=counts > 0)


def _skips_stage(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first - second) > 1.5


def _build_adjacency(rows: np.ndarray, columns: np.ndarray, lengths: np.ndarray, n_vertices: int) -> sp.csr_matrix:
    # SciPy would read a length of 0, between duplicate cells, as a missing edge.
    lengths = lengths + 1e-9 * (lengths.max(initial=0) or 1.0)
    adjacency = sp.csr_matrix((lengths, (rows, columns)), shape=(n_vertices, n_vertices))
    return adjacency.maximum(adjacency.T).tocsr()


def _bridge_components(
    points: np.ndarray, components: np.ndarray, root: int, constraints: Constraints
) -> tuple[np.ndarray, np.ndarray]:
    """Attach components by Prim's algorithm from ``root``; return them renumbered, and rows of (from, to, length).

    An edge that leaves a known terminal state, goes back in sampling time or skips a stage is used last.
    """
    n_components = components.max() + 1
    ranks, bridges = np.full(n_components, -1), np.zeros((n_components - 1, 3))
    costs, lengths, sources = np.full(len(points), np.inf), np.zeros(len(points)), np.zeros(len(points), np.int64)
    penalty = 2 * np.linalg.norm(np.ptp(points, axis=0)) + 1e-300
    ends, stages, vertex = constraints.ends, constraints.stages, root
    for rank in range(n_components - 1):
        ranks[components[vertex]] = rank
        inside, outside = np.flatnonzero(components == components[vertex]), np.flatnonzero(ranks[components] < 0)
        nearest = find_neighbors(points[inside], 1, queries=points[outside])
        source, length = inside[nearest.indices[:, 0]], nearest.distances[:, 0]
        violations = 2 * ((ends[source] >= 0) & (ends[source] != ends[outside]))
        violations += (stages[outside] < stages[source] - 0.5) | _skips_stage(stages[outside], stages[source])
        is_better = length + penalty * violations < costs[outside]
        updated = outside[is_better]
        costs[updated] = (length + penalty * violations)[is_better]
        lengths[updated], sources[updated] = length[is_better], source[is_better]
        vertex = outside[costs[outside].argmin()]
        bridges[rank] = sources[vertex], vertex, lengths[vertex]
    ranks[components[vertex]] = n_components - 1
    return ranks[components], bridges


def compute_outlier_thresholds(points: np.ndarray, neighbors: Neighbors) -> np.ndarray:
    """The mean distance to its ``neighbors`` above which a cell at each of ``points`` is an outlier.

    It is at least the median distance from the median cell, since in few dimensions neighbors are close by chance.
    """
    radii = np.median(neighbors.distances.mean(axis=1)[neighbors.indices], axis=1)
    overall_radius = np.median(np.linalg.norm(points - np.median(points, axis=0), axis=1))
    return np.maximum(MAX_RADIUS_RATIO * radii, overall_radius) if overall_radius > 0 else np.full(len(points), np.inf)


def find_foreign_cells(points: np.ndarray, root: int, constraints: Constraints) -> np.ndarray:
    """Whether each cell is in a minority behind a gap that is too long to lie between sampled stages.

    That gap is also longer than the path from the root to the gap, so a stage that follows a tip may be farther away
    than a population at the side. Known terminal states and the latest sampling time are never foreign.
    """
    graph = build_cell_graph(points, np.arange(len(points)), root, constraints)
    is_foreign, longest_gap = np.zeros(len(points), bool), 0.0
    for component, gap in enumerate(graph.gaps[1:], 1):
        is_attached, is_member = (graph.components < component) & ~is_foreign, graph.components == component
        length, path_length = graph.distances[is_attached].max(), graph.distances[is_member].min() - gap
        is_far = gap > max(MAX_GAP_TO_LENGTH * length, MAX_GAP_RATIO * longest_gap, path_length)
        is_exempt = (
            2 * is_attached.sum() <= len(points)
            or (constraints.ends[is_member] >= 0).any()
            or np.median(graph.stages[is_member]) > np.fmax.reduce(graph.stages[is_attached]) - 0.5
        )
        if (is_far or is_foreign[graph.sources[component]]) and not is_exempt:
            is_foreign |= is_member
        else:
            longest_gap = max(longest_gap, gap)
    return is_foreign

"""Shared-nearest-neighbour graphs, and their communities by the Louvain method (Blondel et al. 2008)."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._parallel import compile_kernel, map_slices

_MAX_SWEEPS = 20


def build_shared_neighbor_graph(neighbors: np.ndarray) -> sp.csr_matrix:
    """Return the symmetric graph of neighbour pairs, weighted by the Jaccard index of their neighbourhoods.

    ``neighbors`` is cells × k, with each cell first in its own row.
    """
    n_cells, k = neighbors.shape
    neighbors, weights = np.ascontiguousarray(neighbors, np.int32), np.zeros((n_cells, k - 1))
    map_slices(lambda rows: _compute_jaccard_indices(neighbors, rows.start, weights[rows]), n_cells, 8192)
    entries = weights.ravel(), neighbors[:, 1:].flatten(), np.arange(n_cells + 1) * (k - 1)
    graph = sp.csr_matrix(entries, (n_cells, n_cells)).sorted_indices()
    return sp.csr_matrix(graph.maximum(graph.T))


def aggregate_graph(graph: sp.csr_matrix, labels: np.ndarray) -> sp.csr_matrix:
    """Return the summed weights between clusters. ``labels`` has no -1; the diagonal holds the internal weights."""
    members = sp.csr_matrix((np.ones(len(labels)), labels, np.arange(len(labels) + 1)))
    return sp.csr_matrix(members.T @ (graph @ members))


def find_communities(graph: sp.csr_matrix, resolution: float, rng: np.random.Generator) -> np.ndarray:
    """Return labels that locally maximise modularity, refined at each level from the coarsest to the cells."""
    return _optimize_level(graph, resolution / (graph.sum() or 1.0), rng)


def _optimize_level(graph: sp.csr_matrix, penalty: float, rng: np.random.Generator) -> np.ndarray:
    order = rng.permutation(graph.shape[0])
    labels = _move_nodes(graph.indptr, graph.indices, graph.data, np.arange(len(order)), order, penalty)
    labels = np.unique(labels, return_inverse=True)[1]
    if labels.max() + 1 == len(labels):
        return labels
    labels = _optimize_level(aggregate_graph(graph, labels), penalty, rng)[labels]
    labels = _move_nodes(graph.indptr, graph.indices, graph.data, labels, order, penalty)
    return np.unique(labels, return_inverse=True)[1]


@compile_kernel
def _compute_jaccard_indices(neighbors: np.ndarray, start: int, out: np.ndarray) -> None:
    k = neighbors.shape[1]
    for row in range(len(out)):
        first = neighbors[start + row]
        for column in range(1, k):
            second, n_shared = neighbors[first[column]], 0
            for i in range(k):
                for j in range(k):
                    n_shared += first[i] == second[j]
            out[row, column - 1] = n_shared / (2 * k - n_shared)


@compile_kernel
def _move_nodes(
    indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray, labels: np.ndarray, order: np.ndarray, penalty: float
) -> np.ndarray:
    """Move each node to the adjacent community of highest gain, revisiting only the neighbours of moved nodes."""
    n = len(labels)
    degrees, volumes, links = np.zeros(n), np.zeros(n), np.zeros(n)
    adjacent, is_queued = np.zeros(n, np.int64), np.ones(n, np.bool_)
    for node in range(n):
        for edge in range(indptr[node], indptr[node + 1]):
            degrees[node] += weights[edge]
        volumes[labels[node]] += degrees[node]
    for _ in range(_MAX_SWEEPS):
        for node in order:
            if not is_queued[node]:
                continue
            is_queued[node], n_adjacent, current = False, 0, labels[node]
            for edge in range(indptr[node], indptr[node + 1]):
                if indices[edge] != node and weights[edge] > 0:
                    label = labels[indices[edge]]
                    if links[label] == 0:
                        adjacent[n_adjacent] = label
                        n_adjacent += 1
                    links[label] += weights[edge]
            volumes[current] -= degrees[node]
            scale = penalty * degrees[node]
            best, best_gain = current, links[current] - scale * volumes[current] + 1e-12
            for i in range(n_adjacent):
                gain = links[adjacent[i]] - scale * volumes[adjacent[i]]
                if gain > best_gain:
                    best, best_gain = adjacent[i], gain
                links[adjacent[i]] = 0
            volumes[best] += degrees[node]
            if best != current:
                labels[node] = best
                for edge in range(indptr[node], indptr[node + 1]):
                    is_queued[indices[edge]] |= labels[indices[edge]] != best
    return labels

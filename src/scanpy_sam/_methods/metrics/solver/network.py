"""Metrics of a graph, stored as a CSR matrix of ones without a diagonal."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ...._parallel import compile_kernel, map_slices

_MIN_MODULARITY_GAIN = 1e-4
#: Later moves shift boundaries node by node, which aggregation does in one step. Their number grows faster than n.
_MAX_VISITS_PER_NODE = 4


@compile_kernel
def _count_links(indptr: np.ndarray, indices: np.ndarray, first: int, out: np.ndarray) -> None:
    """For each node from ``first`` on, the number of edges between its neighbours."""
    is_neighbor = np.zeros(len(indptr) - 1, np.uint8)
    for i in range(len(out)):
        neighbors = indices[indptr[first + i] : indptr[first + i + 1]]
        for j in neighbors:
            is_neighbor[j] = 1
        for j in neighbors:
            for p in range(indptr[j], indptr[j + 1]):
                out[i] += is_neighbor[indices[p]]
        for j in neighbors:
            is_neighbor[j] = 0


def compute_clustering_coefficients(edges: sp.csr_matrix) -> np.ndarray:
    """Return the edge density among each node's neighbours; 0 with fewer than two neighbours."""
    indptr, indices = edges.indptr.astype(np.int64), edges.indices.astype(np.int64)
    links, degree = np.zeros(edges.shape[0], np.int64), np.diff(indptr)
    map_slices(lambda part: _count_links(indptr, indices, part.start, links[part]), len(links), 8192)
    return links / np.maximum(degree * (degree - 1), 1)


def order_by_locality(edges: sp.csr_matrix) -> np.ndarray:
    """Return a breadth-first order of the nodes, in which successive nodes read the same cache lines."""
    return reverse_cuthill_mckee(edges, symmetric_mode=True)


def symmetrize_graph(edges: sp.csr_matrix) -> sp.csr_matrix:
    """Return the undirected graph with an edge wherever either direction has one."""
    return sp.csr_matrix(edges.maximum(edges.T), dtype=np.float64)


def compute_modularity(graph: sp.csr_matrix, codes: np.ndarray) -> float:
    """Newman's modularity of a partition of the output of :func:`symmetrize_graph`."""
    degree = np.diff(graph.indptr)
    is_internal = np.repeat(codes, degree) == codes[graph.indices]
    return float(is_internal.mean() - ((np.bincount(codes, degree) / graph.nnz) ** 2).sum())


@compile_kernel
def _move_nodes(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    degree: np.ndarray,
    queue: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Move nodes to the community that gains most, and queue the neighbours of those that moved."""
    n = len(codes)
    volume, link, is_queued = np.zeros(n), np.zeros(n), np.ones(n, np.uint8)
    total = 0.0
    for i in range(n):
        volume[codes[i]] += degree[i]
        total += degree[i]
    head, tail = 0, n
    while head < min(tail, _MAX_VISITS_PER_NODE * n):
        i = queue[head % n]
        head += 1
        is_queued[i] = 0
        for p in range(indptr[i], indptr[i + 1]):
            if indices[p] != i:
                link[codes[indices[p]]] += weights[p]
        old = best = codes[i]
        volume[old] -= degree[i]
        # All terms are integers, so rounding errors cannot cause a cycle of moves.
        gain = link[old] * total - degree[i] * volume[old]
        for p in range(indptr[i], indptr[i + 1]):
            other = codes[indices[p]]
            if link[other] * total - degree[i] * volume[other] > gain:
                best, gain = other, link[other] * total - degree[i] * volume[other]
        volume[best] += degree[i]
        codes[i] = best
        for p in range(indptr[i], indptr[i + 1]):
            j = indices[p]
            link[codes[j]] = 0
            if best != old and codes[j] != best and not is_queued[j]:
                queue[tail % n], is_queued[j] = j, 1
                tail += 1
        link[old] = 0


def _optimize_partition(graph: sp.csr_matrix, codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    codes, degree = codes.astype(np.int64), graph @ np.ones(len(codes))
    structure = graph.indptr.astype(np.int64), graph.indices.astype(np.int64)
    _move_nodes(*structure, graph.data, degree, rng.permutation(len(codes)), codes)
    return np.unique(codes, return_inverse=True)[1]


def _run_louvain(graph: sp.csr_matrix, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    codes = _optimize_partition(graph, start, rng)
    count = codes.max() + 1
    if count == len(codes):
        return codes
    members = sp.csr_matrix((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    merged = _run_louvain(sp.csr_matrix(members.T @ graph @ members), np.arange(count), rng)
    return _optimize_partition(graph, merged[codes], rng)


def find_communities(graph: sp.csr_matrix, rng: np.random.Generator) -> np.ndarray:
    """A partition of high modularity: Louvain's method, with multilevel refinement, iterated to convergence."""
    order = order_by_locality(graph)
    graph = graph[order][:, order]
    codes, previous_modularity = np.arange(graph.shape[0]), -1.0
    while (value := compute_modularity(graph, codes)) > previous_modularity + _MIN_MODULARITY_GAIN:
        codes, previous_modularity = _run_louvain(graph, codes, rng), value
    return codes[np.argsort(order)]

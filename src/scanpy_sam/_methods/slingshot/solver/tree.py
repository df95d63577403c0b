"""The spanning tree over clusters, and its paths from root to leaf."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

Paths = list[list[int]]


def build_spanning_forest(distances: np.ndarray, ends: Sequence[int] = (), omega: float | bool = False) -> np.ndarray:
    """The adjacency of the minimum spanning tree in which ``ends`` are leaves, less its edges longer than ``omega``.

    ``omega=True`` is 1.5 times the median edge of the unconstrained tree.
    """
    levels = (distances / (distances.max() or 1)).round(12)  # equal distances stay equal on another scale
    inner = np.setdiff1d(np.arange(len(distances)), ends)
    adjacency = np.zeros(distances.shape, bool)
    adjacency[np.ix_(inner, inner)] = _run_prim(levels[np.ix_(inner, inner)])
    for end in ends:
        adjacency[end, inner[levels[end, inner].argmin()]] = True
    if omega is not False and adjacency.any():
        adjacency &= distances <= (1.5 * np.median(distances[_run_prim(levels)]) if omega is True else omega)
    return adjacency | adjacency.T


def _run_prim(distances: np.ndarray) -> np.ndarray:
    """One entry for each edge. SciPy's routine would take a distance of 0 for a missing edge."""
    adjacency = np.zeros(distances.shape, bool)
    outside = np.arange(len(distances)) > 0
    nearest, min_distance = np.zeros(len(distances), np.int64), distances[0].copy()
    for _ in range(len(distances) - 1):
        new = np.where(outside, min_distance, np.inf).argmin()
        adjacency[new, nearest[new]], outside[new] = True, False
        nearest[distances[new] < min_distance] = new
        min_distance = np.minimum(min_distance, distances[new])
    return adjacency


def find_components(adjacency: np.ndarray) -> list[list[int]]:
    """The clusters of each tree of the forest."""
    from scipy.sparse.csgraph import connected_components

    count, tree = connected_components(adjacency, directed=False)
    return [np.flatnonzero(tree == i).tolist() for i in range(count)]


def find_paths(adjacency: np.ndarray, distances: np.ndarray, starts: Sequence[int], ends: Sequence[int]) -> Paths:
    """Every path from a root to a leaf, longest first. A tree without one of ``starts`` gets an automatic root."""
    neighbors = [np.flatnonzero(row).tolist() for row in adjacency]
    paths = []
    for tree in find_components(adjacency):
        user_roots = [start for start in starts if start in tree]
        paths += _list_paths_from(
            user_roots[0] if user_roots else _choose_root(tree, neighbors, distances, ends), neighbors
        )
    return sorted(paths, key=lambda path: (-len(path), path))


def _list_paths_from(root: int, neighbors: list[list[int]]) -> Paths:
    finished, stack = [], [[root]]
    while stack:
        path = stack.pop()
        extensions = [[*path, step] for step in neighbors[path[-1]] if step not in path[-2:]]
        stack += extensions
        if not extensions:
            finished.append(path)
    return finished


def _choose_root(tree: list[int], neighbors: list[list[int]], distances: np.ndarray, ends: Sequence[int]) -> int:
    """The leaf with the most clusters, on average, on its paths to the others.

    Ties go to the longest paths and then to the first label. R takes the label of the first cell.
    """
    candidates = [node for node in tree if node not in ends] or tree
    scale = distances.max() or 1

    def compute_eccentricity(node: int) -> tuple[float, float]:
        paths = _list_paths_from(node, neighbors)
        length = sum(distances[path[:-1], path[1:]].sum() for path in paths) / len(paths)
        return sum(map(len, paths)) / len(paths), round(length / scale, 9)

    return max([node for node in candidates if len(neighbors[node]) == 1] or candidates, key=compute_eccentricity)


def list_edges(paths: Paths) -> np.ndarray:
    """The distinct steps of ``paths``, as rows of (from, to)."""
    steps = dict.fromkeys((path[i], path[i + 1]) for path in paths for i in range(len(path) - 1))
    return np.array(list(steps), np.int64).reshape(-1, 2)

"""Lineages of the cell-level tree as paths of groups: the user's clusters, or segments of the tree itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from ...._numerics.arithmetic import divide_or_zero
from .graph import choose_neighbor_count

if TYPE_CHECKING:
    from .fates import Fates
    from .tree import Paths

#: The approximate number of segments on the longest lineage. It affects only labels and plots.
_N_SEGMENTS = 6
#: A lineage passes through a cluster that has this fraction of its cells during the cluster's interquartile times.
_MIN_OCCUPANCY = 0.2


def cut_segments(fates: Fates, weights: np.ndarray, is_outlier: np.ndarray) -> tuple[np.ndarray, Paths]:
    """Cut the tree at its branch points and at even intervals; return each cell's segment, and each lineage's."""
    best_lineages = weights.argmax(axis=1)
    best_lineages[fates.tips] = np.arange(len(fates.tips))
    paths, start_times = _list_intervals(fates)

    def assign_cells() -> np.ndarray:
        codes = np.zeros(len(weights), np.int64)
        for lineage, path in enumerate(paths):
            cells = np.flatnonzero(best_lineages == lineage)
            codes[cells] = np.array(path)[np.searchsorted(start_times[path[1:]], fates.times[cells], "right")]
        codes[fates.tips] = [path[-1] for path in paths]
        return np.where(is_outlier, -1, codes)

    sizes = np.bincount(assign_cells() + 1, minlength=len(start_times) + 1)[1:]
    is_large = sizes >= choose_neighbor_count(len(weights))
    paths = [[segment for segment in path if is_large[segment] or segment == path[-1]] for path in paths]
    used = list(dict.fromkeys(segment for path in paths for segment in path))
    recode = np.full(len(start_times) + 1, -1)
    recode[used] = np.arange(len(used))
    return recode[assign_cells()], [recode[path].tolist() for path in paths]


def _list_intervals(fates: Fates) -> tuple[Paths, np.ndarray]:
    """The segments of each lineage, and the time at which each segment starts."""
    n_fates, end_times = len(fates.tips), fates.times[fates.tips].tolist()
    step, children = max(end_times) / _N_SEGMENTS or 1.0, {}
    if n_fates > 1:
        latest = fates.split_times.max()
        for first, second, height, _ in linkage(squareform(latest - fates.split_times, checks=False), "average"):
            children[len(end_times)] = int(first), int(second)
            end_times.append(latest - height)
    paths: Paths = [[] for _ in range(n_fates)]
    start_times: list[float] = []
    stack: list[tuple[int, float, list[int]]] = [(len(end_times) - 1, 0.0, [])]
    while stack:
        node, start, path = stack.pop()
        end = max(end_times[node], start)
        count = max(1, round((end - start) / step))
        path = [*path, *range(len(start_times), len(start_times) + count)]
        start_times += np.linspace(start, end, count, endpoint=False).tolist()
        if node < n_fates:
            paths[node] = path
        stack += [(child, end, path) for child in children.get(node, ())]
    return paths, np.array(start_times)


def order_clusters(codes: np.ndarray, times: np.ndarray, weights: np.ndarray, start: int, ends: list[int]) -> Paths:
    """List the clusters of each lineage by median time, from ``start`` to the cluster of its last cells.

    ``ends`` holds the known terminal cluster of each lineage, or -1. A cluster in which another lineage ends, or
    which lies mostly on other lineages, is listed only if it has the majority of this lineage's cells at its time.
    """
    order = np.argsort(times, kind="stable")
    codes, weights = codes[order], weights[order]
    last_clusters = []
    for column, end in zip(weights.T, ends, strict=True):
        members = codes[column > 0.5]
        last_cells = members[-max(10, len(members) // 20) :]
        last_clusters.append(end if end >= 0 else int(np.bincount(last_cells, minlength=1).argmax()))
    ranks = {code: np.flatnonzero(codes == code) for code in np.unique(codes).tolist() if code not in {start, *ends}}
    paths: Paths = [[start] for _ in ends]
    for code, cells in sorted(ranks.items(), key=lambda item: np.median(item[1])):
        window = slice(cells[len(cells) // 4], cells[3 * len(cells) // 4] + 1)
        occupancy = divide_or_zero(weights[window][codes[window] == code].sum(axis=0), weights[window].sum(axis=0))
        is_shared = (np.mean(weights[cells] > 0, axis=0) > 0.5) & (code not in last_clusters)
        for lineage in np.flatnonzero(occupancy > np.where(is_shared, _MIN_OCCUPANCY, 0.5)):
            paths[lineage].append(code)
    return [
        [start] if end == start else [*(code for code in path if code != end), end]
        for path, end in zip(paths, last_clusters, strict=True)
    ]

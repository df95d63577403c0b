"""Partitioning around medoids: the BUILD and SWAP steps of Kaufman and Rousseeuw.

The choices are those of R's ``cluster::pam``, ties included, but one pass over the distances evaluates every possible
swap, and a step revisits only the cells that the previous one moved. Those running costs are float32, for speed;
the few choices that come within rounding of the best are re-evaluated in float64, and that decides.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._parallel import compile_kernel

#: A generous bound on the relative rounding of a float32 sum, for each square root of its number of terms.
_ROUNDING_BOUND = 4e-7
#: A swap must lower the cost by this fraction.
_MIN_RELATIVE_GAIN = 1e-12


@dataclass(frozen=True)
class Medoids:
    """A partition whose clusters are numbered from 0 in order of first appearance."""

    medoids: np.ndarray
    labels: np.ndarray
    cost: float
    """Mean distance to the nearest medoid."""


def fit_pam(distances: np.ndarray, k: int) -> Medoids:
    """Partition cells into ``k`` clusters, given their symmetric square matrix of finite distances."""
    distances = np.ascontiguousarray(distances, np.float64)
    n = len(distances)
    if not 1 <= k <= n:
        raise ValueError(f"PAM needs between 1 and {n} clusters for {n} cells; got {k}.")
    medoids = np.sort(find_medoids(distances, np.arange(n)[None], k)[0])
    to_medoids = distances[medoids]
    labels = to_medoids.argmin(axis=0)
    labels[medoids] = np.arange(k)  # a medoid keeps its own cluster, even if it duplicates another
    order = np.argsort(np.unique(labels, return_index=True)[1])
    return Medoids(medoids[order], np.argsort(order)[labels], float(to_medoids.min(axis=0).mean()))


def find_medoids(distances: np.ndarray, samples: np.ndarray, k: int) -> np.ndarray:
    """The medoids of each row of ``samples``, which holds indices in ``distances`` (float64, C order).

    Cells may repeat in a sample, and so do its medoids if it has fewer than ``k`` different cells.
    """
    scale = 1 / (distances.max() or 1.0)
    approximate = np.multiply(distances, scale, out=np.empty(distances.shape, np.float32), casting="same_kind")
    samples = np.ascontiguousarray(samples, np.int64)
    medoids = np.empty((len(samples), k), np.int64)
    for cells, sample_medoids in zip(samples, medoids, strict=True):
        _run_build_step(distances, approximate, scale, cells, sample_medoids)
        if k > 1:
            _run_swap_step(distances, approximate, scale, cells, sample_medoids)
    return medoids


@compile_kernel
def find_nearest_medoids(distances: np.ndarray, medoids: np.ndarray) -> np.ndarray:
    """For each row of ``medoids``, the index in it of every cell's nearest one."""
    n = len(distances)
    labels, nearest = np.zeros((len(medoids), n), np.int64), np.zeros(n)
    for b in range(len(medoids)):
        sample_labels = labels[b]
        for i in range(medoids.shape[1]):
            row = distances[medoids[b, i]]
            for j in range(n):
                closer = (row[j] < nearest[j]) | (i == 0)
                sample_labels[j] = i if closer else sample_labels[j]
                nearest[j] = row[j] if closer else nearest[j]
    return labels


@compile_kernel
def _run_build_step(
    distances: np.ndarray, approximate: np.ndarray, scale: float, cells: np.ndarray, medoids: np.ndarray
) -> None:
    n, m = len(distances), len(cells)
    is_medoid, nearest = np.zeros(n, np.bool_), np.zeros(m)
    cost = np.zeros(n, np.float32)  # the total distance if this cell became a medoid too
    for p in range(m):
        nearest[p] = np.inf
        row = approximate[cells[p]]
        for h in range(n):
            cost[h] += row[h]
    tolerance, total, best = 0.0, np.inf, cells[0]
    for h in cells:
        tolerance = max(tolerance, _ROUNDING_BOUND * m**0.5 * cost[h])
    for step in range(len(medoids)):
        lowest, best_gain = np.inf, -np.inf
        for h in cells:
            if not is_medoid[h] and cost[h] < lowest:
                lowest = float(cost[h])
        for h in cells:
            if cost[h] <= lowest + tolerance and not is_medoid[h]:
                gain, exact = 0.0, distances[h]
                for p in range(m):
                    gain += max(nearest[p] - exact[cells[p]], 0.0) if step else -exact[cells[p]]
                if gain >= best_gain:
                    best, best_gain = h, gain
                if total == 0:  # only duplicates are left, and they all tie
                    break
        medoids[step], is_medoid[best], total = best, True, 0.0
        for p in range(m if step < len(medoids) - 1 else 0):
            if distances[best, cells[p]] < nearest[p]:
                row, old, new = approximate[cells[p]], np.float32(nearest[p] * scale), approximate[best, cells[p]]
                for h in range(n):
                    cost[h] += min(row[h], new) - min(row[h], old)
                nearest[p] = distances[best, cells[p]]
            total += nearest[p]


@compile_kernel
def _run_swap_step(
    distances: np.ndarray, approximate: np.ndarray, scale: float, cells: np.ndarray, medoids: np.ndarray
) -> None:
    n, m, k = len(distances), len(cells), len(medoids)
    # Replacing medoid i by cell h leaves a total distance of added[h] + removed[i, h].
    added, removed, min_cost = np.zeros(n, np.float32), np.zeros((k, n), np.float32), np.zeros(n, np.float32)
    owner, first, second, tolerance = np.zeros(m, np.int64), np.zeros(m), np.zeros(m), 0.0
    while True:
        total = reach = 0.0
        for p in range(m):
            row = approximate[cells[p]]
            slot, d1, d2 = 0, np.inf, np.inf
            for i in range(k):
                d = distances[medoids[i], cells[p]]
                slot = i if d < d1 else slot
                d2 = min(d2, max(d, d1))
                d1 = min(d1, d)
            total, reach = total + d1, reach + d2
            old1, old2 = np.float32(first[p] * scale), np.float32(second[p] * scale)
            new1, new2, into = np.float32(d1 * scale), np.float32(d2 * scale), removed[slot]
            if slot != owner[p] or new1 != old1:
                if old2 > 0:
                    out = removed[owner[p]]
                    for h in range(n):
                        out[h] -= min(row[h], old2) - min(row[h], old1)
                for h in range(n):
                    near = min(row[h], new1)
                    added[h] += near - min(row[h], old1)
                    into[h] += min(row[h], new2) - near
            elif new2 != old2:
                for h in range(n):
                    into[h] += min(row[h], new2) - min(row[h], old2)
            owner[p], first[p], second[p] = slot, d1, d2
        if total == 0:
            return
        for i in range(k):
            for h in range(n):
                min_cost[h] = min(min_cost[h], added[h] + removed[i, h]) if i else added[h] + removed[i, h]
        for h in medoids:
            min_cost[h] = np.inf
        lowest, tolerance = total * scale, max(tolerance, _ROUNDING_BOUND * m**0.5 * reach * scale)
        for h in cells:
            lowest = min(lowest, float(min_cost[h]))
        best_change, best_cell, best_slot = -_MIN_RELATIVE_GAIN * total, -1, -1
        for h in cells:
            for i in range(k if min_cost[h] <= lowest + tolerance else 0):
                if added[h] + removed[i, h] <= lowest + tolerance:
                    change = 0.0
                    for p in range(m):
                        change += min(distances[h, cells[p]], second[p] if owner[p] == i else first[p]) - first[p]
                    if change < best_change:
                        best_change, best_cell, best_slot = change, h, i
        if best_cell < 0:
            return
        medoids[best_slot] = best_cell

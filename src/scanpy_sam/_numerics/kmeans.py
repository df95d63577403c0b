"""k-means for thousands of small fits: greedy k-means++ seeds, then Lloyd's iterations, without the GIL."""

from __future__ import annotations

import numpy as np

from .._parallel import compile_kernel, map_slices

_N_SEED_TRIALS = 4


def fit_kmeans(points: np.ndarray, k: int, rng: np.random.Generator, *, max_iter: int = 10) -> np.ndarray:
    """The centres of ``k`` clusters of ``points``, which should be roughly centred: the arithmetic is float32."""
    points = np.ascontiguousarray(points, np.float32)
    columns = np.ascontiguousarray(points.T)
    centres = points[_choose_seeds(points, columns, rng.random((min(k, len(points)), _N_SEED_TRIALS)))]
    _run_lloyd(points, columns, centres, max_iter)
    return centres


def find_nearest_centers(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The index of each point's nearest centre."""
    points, centres = np.asarray(points, np.float32), np.ascontiguousarray(centres, np.float32)
    return np.concatenate(map_slices(lambda rows: _assign_points(centres @ points[rows].T, centres), len(points), 8192))


@compile_kernel(fastmath=True)
def _choose_seeds(points: np.ndarray, columns: np.ndarray, draws: np.ndarray) -> np.ndarray:
    (n, d), (k, trials) = points.shape, draws.shape
    norms, nearest = np.zeros(n, np.float32), np.zeros(n, np.float32)
    for j in range(n):
        nearest[j] = 1e30 / n
        for f in range(d):
            norms[j] += points[j, f] * points[j, f]
    seeds, trial_indices, trial_points = (
        np.zeros(k, np.int64),
        np.zeros(trials, np.int64),
        np.zeros((trials, d), np.float32),
    )
    cumulative = np.zeros(n)
    for step in range(k):
        total = 0.0
        for j in range(n):
            total += nearest[j]
            cumulative[j] = total
        for t in range(trials):
            low, high = 0, n - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if cumulative[middle] < draws[step, t] * total else (low, middle)
            trial_indices[t] = low
            for f in range(d):
                trial_points[t, f] = -2 * points[low, f]
        after = np.dot(trial_points, columns)
        best, lowest = 0, np.inf
        for t in range(trials if step else 1):
            cost, trial_norm, row = np.float32(0), norms[trial_indices[t]], after[t]
            for j in range(n):
                row[j] = min(nearest[j], abs(row[j] + trial_norm + norms[j]))
                cost += row[j]
            if cost < lowest:
                best, lowest = t, float(cost)
        seeds[step] = trial_indices[best]
        for j in range(n):
            nearest[j] = after[best, j]
    return seeds


@compile_kernel(fastmath=True)
def _assign_points(products: np.ndarray, centres: np.ndarray) -> np.ndarray:
    k, n = products.shape
    labels, highest = np.zeros(n, np.int32), np.zeros(n, np.float32)
    for i in range(k):
        half_norm, row, label = np.float32(0), products[i], np.int32(i)
        for value in centres[i]:
            half_norm += np.float32(0.5) * value * value
        for j in range(n):
            score = row[j] - half_norm
            better = (score > highest[j]) | (i == 0)
            labels[j] = label if better else labels[j]
            highest[j] = score if better else highest[j]
    return labels


@compile_kernel(fastmath=True)
def _run_lloyd(points: np.ndarray, columns: np.ndarray, centres: np.ndarray, max_iter: int) -> None:
    (n, d), k = points.shape, len(centres)
    sums, sizes, previous = np.zeros((k, d)), np.zeros(k), np.zeros(n, np.int32)
    for iteration in range(max_iter):
        labels, moved = _assign_points(np.dot(centres, columns), centres), 0
        for j in range(n):
            new, old = labels[j], previous[j]
            if iteration == 0 or new != old:
                moved += 1
                sizes[new] += 1
                for f in range(d):
                    sums[new, f] += points[j, f]
                if iteration:
                    sizes[old] -= 1
                    for f in range(d):
                        sums[old, f] -= points[j, f]
        for i in range(k):
            if sizes[i] > 0:
                for f in range(d):
                    centres[i, f] = sums[i, f] / sizes[i]
        if moved <= n // 200:
            return
        previous = labels

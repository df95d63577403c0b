"""Approximate search in an inverted file: the points are divided into lists by their nearest k-means centroid.

A point of list ``j`` is at least as far from a query as the hyperplane between centroid ``j`` and the query's nearest
centroid. An exact search probes each list whose hyperplane is nearer than the ``k``-th neighbour so far; this one only
those within a fraction of that distance. The fraction is calibrated on a sample of queries against exact search.
Isolated queries, such as the cells of a rare type, have distant neighbours and so probe more lists.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from ..._parallel import map_parallel, split_range
from .exact import MAX_TASK_QUERIES, TiledPoints, search_exact

RECALL = 0.98
_N_TRIAL_QUERIES = 256
_N_KMEANS_ITERATIONS, _TRAINING_POINTS_PER_LIST = 4, 32


def _as_points(coordinates: np.ndarray) -> np.ndarray:
    return np.column_stack([coordinates, -0.5 * np.einsum("ij,ij->i", coordinates, coordinates)])


def _fit_centroids(points: np.ndarray, n_lists: int, rng: np.random.Generator) -> np.ndarray:
    sample = points[rng.choice(len(points), min(len(points), _TRAINING_POINTS_PER_LIST * n_lists), replace=False)]
    centroids = sample[:n_lists].copy()
    sample[:, -1] = 1
    for _ in range(_N_KMEANS_ITERATIONS):
        labels = search_exact(sample, centroids, 1)[:, 0]
        ones, columns = np.ones(len(labels), np.float32), np.arange(len(labels) + 1)
        sums = sp.csc_matrix((ones, labels, columns), (len(centroids), len(labels))) @ sample
        sums = sums[sums[:, -1] > 0]
        centroids = _as_points(sums[:, :-1] / sums[:, -1:])
    return centroids


def _assign_lists(values: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """The nearest centroid of points or queries: their last column is not used."""
    labels = np.empty(len(values), np.int32)

    def assign_rows(rows: slice) -> None:
        scores = values[rows, :-1] @ centroids[:, :-1].T
        scores += centroids[:, -1]
        labels[rows] = scores.argmax(axis=1)

    map_parallel(assign_rows, split_range(len(values), 1024))
    return labels


def _calibrate_reach(
    queries: np.ndarray, points: np.ndarray, centroids: np.ndarray, labels: np.ndarray, k: int
) -> float:
    """The squared ratio of hyperplane distance to neighbour distance within which ``RECALL`` of the neighbours lie."""
    neighbors, scores = search_exact(queries, points, k), queries @ centroids.T
    nearest, lists = scores.argmax(axis=1)[:, None], labels[neighbors]
    gaps = np.take_along_axis(scores, nearest, axis=1) - np.take_along_axis(scores, lists, axis=1)
    separations = np.square(centroids[lists, :-1] - centroids[nearest, :-1]).sum(axis=2)
    radii = np.square(queries[:, :-1] - points[neighbors[:, -1], :-1]).sum(axis=1, keepdims=True)
    return float(np.clip(np.quantile(gaps**2 / np.maximum(separations * radii, 1e-30), RECALL), 1e-3, 1))


def search_approximate(queries: np.ndarray, points: np.ndarray, k: int, *, is_self_search: bool = False) -> np.ndarray:
    """Like :func:`search_exact`. With ``is_self_search``, the queries are the points."""
    rng = np.random.default_rng(0)
    centroids = _fit_centroids(points, int(0.75 * np.sqrt(len(points))), rng)
    labels = _assign_lists(points, centroids)
    trial = queries[rng.choice(len(queries), min(len(queries), _N_TRIAL_QUERIES), replace=False)]
    reach = _calibrate_reach(trial, points, centroids, labels, k)
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels, minlength=len(centroids))
    tiled = TiledPoints.from_lists(points, order, sizes)
    if not is_self_search:
        labels = _assign_lists(queries, centroids)
        order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels, minlength=len(centroids))
    out = np.empty((len(queries), k), np.int32)

    def search_task(task: tuple[int, np.ndarray]) -> None:
        nearest, rows = task
        differences, part = centroids[nearest] - centroids, queries[rows]
        separations = np.einsum("ij,ij->i", differences[:, :-1], differences[:, :-1])
        # A score s is at the squared distance |q|² - 2 s, which is compared with hyperplane distance² / reach.
        bounds = (differences / np.sqrt(np.maximum(2 * reach * separations, 1e-30))[:, None]) @ part.T
        np.subtract(0.5 * np.einsum("ij,ij->i", part[:, :-1], part[:, :-1]), np.square(bounds, out=bounds), out=bounds)
        bounds[nearest] = np.inf
        out[rows] = tiled.search_lists(part, k, np.argsort(separations), bounds)[1]

    # Queries with the same nearest centroid probe much the same lists, so they reuse each tile while it is cached.
    tasks = [
        (nearest, rows[part])
        for nearest, rows in enumerate(np.split(order, np.cumsum(sizes)[:-1]))
        for part in split_range(len(rows), MAX_TASK_QUERIES)
        if len(rows)
    ]
    map_parallel(search_task, tasks, label="Neighbours" if len(queries) > 200_000 else None)
    return out

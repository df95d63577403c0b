"""Nearest neighbours under the three metrics, exact on small data and nearly so on large."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._dispatch import device_primitive
from ..._parallel import compile_kernel, map_slices
from .exact import search_exact
from .partition import search_approximate

METRICS = ("euclidean", "cosine", "correlation")
#: Above this many pairs, and with enough queries to pay for it, the points are partitioned first.
_EXACT_PAIRS, _EXACT_QUERIES = 1e8, 4000
_TASK_ROWS = 4096


@dataclass(frozen=True)
class Neighbors:
    """For each query, its nearest points and their distances, nearest first."""

    indices: np.ndarray
    distances: np.ndarray


def as_euclidean(values: np.ndarray, metric: str) -> np.ndarray:
    """Coordinates whose Euclidean distances ``d`` rank pairs as ``metric`` does; cosine distance is ``d² / 2``."""
    if metric == "euclidean":
        return values
    out = np.empty(values.shape, np.result_type(values, np.float32))

    def normalize_rows(rows: slice) -> None:
        part = values[rows] - values[rows].mean(axis=1, keepdims=True) if metric == "correlation" else values[rows]
        norms = np.linalg.norm(part, axis=1, keepdims=True)
        np.divide(part, np.where(norms > 0, norms, 1), out=out[rows])

    map_slices(normalize_rows, len(values), _TASK_ROWS)
    return out


def _augment_coordinates(values: np.ndarray, center: np.ndarray, scale: float, *, as_points: bool) -> np.ndarray:
    """The centred and scaled values in float32, with the last column that :mod:`.exact` describes."""
    out = np.empty((len(values), values.shape[1] + 1), np.float32)

    def fill_rows(rows: slice) -> None:
        out[rows, :-1] = part = ((values[rows] - center) / scale).astype(np.float32, copy=False)
        out[rows, -1] = -0.5 * np.einsum("ij,ij->i", part, part) if as_points else 1

    map_slices(fill_rows, len(values), _TASK_ROWS)
    return out


@device_primitive
def search_indices(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """For each query, the indices of its ``min(k, len(points))`` nearest points by Euclidean distance."""
    # Centring and scaling keep float32 products accurate wherever the data lie.
    sample = points[:: len(points) // 1024 + 1]
    center = sample.mean(axis=0, dtype=np.float64).astype(np.result_type(points, np.float32))
    scale = max(map_slices(lambda rows: float(np.abs(points[rows] - center).max(initial=0)), len(points), _TASK_ROWS))
    left = _augment_coordinates(queries, center, scale or 1.0, as_points=False)
    right = _augment_coordinates(points, center, scale or 1.0, as_points=True)
    if len(points) * len(queries) <= _EXACT_PAIRS or min(len(queries), len(points)) <= _EXACT_QUERIES:
        return search_exact(left, right, min(k, len(points)))
    return search_approximate(left, right, min(k, len(points)), is_self_search=queries is points)


def _move_self_first(indices: np.ndarray, self_indices: np.ndarray) -> np.ndarray:
    # Duplicate cells tie with the cell itself, and may push it back or out.
    for row in np.flatnonzero(indices[:, 0] != self_indices):
        others = indices[row][indices[row] != self_indices[row]]
        indices[row] = [self_indices[row], *others[: indices.shape[1] - 1]]
    return indices


def find_neighbor_indices(points: np.ndarray, k: int, metric: str, rows: np.ndarray | None = None) -> np.ndarray:
    """The ``k`` nearest points of each point, or of those in ``rows``, itself first."""
    points = as_euclidean(points, metric)
    self_indices = np.arange(len(points)) if rows is None else rows
    return _move_self_first(search_indices(points, points if rows is None else points[rows], k), self_indices)


@compile_kernel(fastmath=True)
def _compute_sorted_distances(
    queries: np.ndarray, points: np.ndarray, indices: np.ndarray, squared: np.ndarray
) -> None:
    """Fill in squared distances, and keep each row in their order, which rounding in the search may have upset."""
    for i in range(len(indices)):
        for j in range(indices.shape[1]):
            point, total = indices[i, j], 0.0
            for c in range(points.shape[1]):
                total += (np.float64(queries[i, c]) - points[point, c]) ** 2
            rank = j
            while rank and squared[i, rank - 1] > total:
                squared[i, rank], indices[i, rank] = squared[i, rank - 1], indices[i, rank - 1]
                rank -= 1
            squared[i, rank], indices[i, rank] = total, point


def find_neighbors(
    points: np.ndarray, k: int, metric: str = "euclidean", *, queries: np.ndarray | None = None
) -> Neighbors:
    """The ``min(k, len(points))`` nearest points of each query; without queries, of each point, itself first."""
    targets = np.ascontiguousarray(as_euclidean(points, metric))
    sources = targets if queries is None else np.ascontiguousarray(as_euclidean(queries, metric), targets.dtype)
    indices = search_indices(targets, sources, k)
    if queries is None:
        indices = _move_self_first(indices, np.arange(len(points)))
    return _measure_distances(sources, targets, indices, metric)


def measure_neighbors(points: np.ndarray, indices: np.ndarray, metric: str) -> Neighbors:
    """The distances from each point to the points that another search found for it, with each row sorted."""
    targets = np.ascontiguousarray(as_euclidean(points, metric))
    return _measure_distances(targets, targets, indices.astype(np.int32), metric)


def _measure_distances(queries: np.ndarray, points: np.ndarray, indices: np.ndarray, metric: str) -> Neighbors:
    distances = np.empty(indices.shape)

    def measure_rows(rows: slice) -> None:
        _compute_sorted_distances(queries[rows], points, indices[rows], distances[rows])
        distances[rows] = np.sqrt(distances[rows]) if metric == "euclidean" else distances[rows] / 2

    map_slices(measure_rows, len(queries), 2048)
    return Neighbors(indices, distances)

"""Grouping genes by the shape of their trends."""

from __future__ import annotations

import numpy as np

from ...._numerics.kmeans import find_nearest_centers, fit_kmeans
from ...._numerics.silhouette import compute_silhouette_from_points

_MAX_CLUSTERS, _N_STARTS = 12, 5
#: The silhouette alone favors two clusters, up and down, whose means describe few of the genes.
_MIN_EXPLAINED_VARIANCE = 0.75


def standardize_trends(trends: np.ndarray) -> np.ndarray:
    """Scale genes × curves × points to mean 0 and standard deviation 1 within each gene."""
    centered = trends - trends.mean(axis=(1, 2), keepdims=True)
    return centered / np.maximum(centered.std(axis=(1, 2), keepdims=True), 1e-12)


def cluster_shapes(shapes: np.ndarray, n_clusters: int | None, rng: np.random.Generator) -> np.ndarray:
    """K-means labels of standardized genes × curves × points, numbered by when their mean shapes peak."""
    points = shapes.reshape(len(shapes), -1)
    counts = [n_clusters] if n_clusters else range(1, min(_MAX_CLUSTERS, len(points)) + 1)
    candidates = [min((_run_kmeans(points, k, rng) for _ in range(_N_STARTS)), key=lambda run: run[0]) for k in counts]
    max_error = (1 - _MIN_EXPLAINED_VARIANCE) * np.square(points).sum()
    adequate = [labels for error, labels in candidates if error <= max_error] or [candidates[-1][1]]
    widths = [compute_silhouette_from_points(points, labels, max_per_cluster=100).mean() for labels in adequate]
    # One cluster has no silhouette, and is chosen whenever it is adequate.
    labels = adequate[0 if adequate[0].max() == 0 else int(np.argmax(widths))]
    means = np.array([shapes[labels == code].mean(axis=0) for code in range(labels.max() + 1)])
    order = np.lexsort((means.max(axis=2).argmax(axis=1), means.max(axis=1).argmax(axis=1)))
    return np.argsort(order)[labels]


def _run_kmeans(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> tuple[float, np.ndarray]:
    """The within-cluster sum of squares, and consecutive labels."""
    centers = fit_kmeans(points, n_clusters, rng, max_iter=30)
    labels = find_nearest_centers(points, centers)
    return float(np.square(points - centers[labels]).sum()), np.unique(labels, return_inverse=True)[1]

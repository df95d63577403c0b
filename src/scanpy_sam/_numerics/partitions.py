"""Operations on integer cluster labels, in which -1 means unassigned."""

from __future__ import annotations

import numpy as np

from .kmeans import find_nearest_centers
from .silhouette import sample_members_evenly


def rank_labels_by_size(labels: np.ndarray, min_size: int = 1) -> np.ndarray:
    """Number the clusters from 0 by decreasing size, and unassign those below ``min_size``."""
    sizes = np.bincount(labels[labels >= 0])
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= max(min_size, 1))]
    numbers = np.full(len(sizes) + 1, -1, np.int32)
    numbers[order] = np.arange(len(order))
    return numbers[labels]


def count_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The number of cells that each cluster of ``first`` (rows) shares with each cluster of ``second``."""
    shape = int(first.max(initial=-1)) + 1, int(second.max(initial=-1)) + 1
    both = (first >= 0) & (second >= 0)
    pairs = first[both].astype(np.int64) * shape[1] + second[both]
    return np.bincount(pairs, minlength=shape[0] * shape[1]).reshape(shape)


def compute_cluster_means(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Clusters × columns, for labels that use every code from 0 up."""
    means = [points[cells].mean(axis=0) for cells in sample_members_evenly(labels, None)]
    return np.array(means).reshape(len(means), points.shape[1])


def fill_by_distance(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give each unassigned cell the label of the nearest cluster mean."""
    filled = labels.copy()
    if labels.min() < 0 <= labels.max():
        filled[labels < 0] = find_nearest_centers(points[labels < 0], compute_cluster_means(points, labels))
    return filled

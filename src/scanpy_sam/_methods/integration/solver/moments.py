"""Matching the local mean and covariance of each batch to those of all batches."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...._numerics.arithmetic import divide_or_zero
from .clusters import assign_soft_clusters, blend_corrections
from .profiles import sum_by_group

_N_ITERATIONS = 2
#: The ridge on a cluster's covariance, as a fraction of its mean eigenvalue.
_RIDGE = 0.1
#: A batch with less total weight in a cluster keeps its covariance there.
_MIN_COVARIANCE_WEIGHT = 8


def _correct_covariance(residuals: np.ndarray, weights: np.ndarray, target: np.ndarray, fraction: float) -> np.ndarray:
    """Return corrections that move the covariance of whitened ``residuals`` towards ``target``.

    The difference ``D`` of the covariances is shrunk by its sampling variance (Ledoit and Wolf 2004). The map
    ``(I + D / 2)⁻¹`` approximates ``(I + D)^(-1/2)``, and stretches no direction more than twofold.
    """
    weights = weights / weights.sum()
    covariance = (residuals * weights[:, None]).T @ residuals
    difference = covariance - target
    noise = weights**2 @ ((residuals**2).sum(axis=1) ** 2 - (covariance**2).sum())
    shrinkage = 1 - (1 - fraction) * noise / max((difference**2).sum(), 1e-12)
    if shrinkage <= 0:
        return np.zeros_like(residuals)
    difference *= min(shrinkage, 1)
    return -residuals @ np.linalg.solve(2 * np.eye(len(target), dtype=target.dtype) + difference, difference)


def _correct_cluster(
    points: np.ndarray,
    batches: np.ndarray,
    max_shifts: np.ndarray,
    batch_weights: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    values = points[rows]
    present, groups = np.unique(batches[rows], return_inverse=True)
    if len(present) < 2:
        return np.zeros_like(values)
    sums, totals = sum_by_group(values, groups, weights)
    means = (sums / totals[:, None]).astype(np.float32)
    fractions = totals * batch_weights[present] / (totals @ batch_weights[present])
    residuals = values - means[groups]
    covariance = (residuals * (weights * (fractions / totals)[groups]).astype(np.float32)[:, None]).T @ residuals
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    if eigenvalues.sum() <= 0:
        return np.zeros_like(values)
    scale = np.sqrt(np.maximum(eigenvalues, 0) + _RIDGE * eigenvalues.mean())
    target = np.diag(eigenvalues / scale**2)

    # James-Stein shrinkage of each batch's mean difference, with one pseudo-cell at the pooled mean.
    shifts = fractions @ means - means
    noise = (1 - fractions) * np.trace(target) * np.bincount(groups, weights**2) / totals**2
    squared_lengths = ((shifts @ eigenvectors / scale) ** 2).sum(axis=1)
    shifts *= (divide_or_zero(np.maximum(squared_lengths - noise, 0), squared_lengths) * totals / (totals + 1))[:, None]
    shifts *= np.minimum(divide_or_zero(max_shifts[present], np.linalg.norm(shifts, axis=1)), 1)[:, None]

    whitened = residuals @ (eigenvectors / scale)
    corrections = np.zeros_like(values)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    for group in np.flatnonzero(totals >= _MIN_COVARIANCE_WEIGHT):
        cells = members[group]
        corrections[cells] = _correct_covariance(whitened[cells], weights[cells], target, fractions[group])
    return corrections @ (eigenvectors * scale).T + shifts.astype(np.float32)[groups]


def match_local_moments(
    points: np.ndarray,
    batches: np.ndarray,
    weights: np.ndarray,
    max_shifts: np.ndarray,
    batch_weights: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return ``points`` with the remaining differences between batches removed within overlapping clusters.

    A cell takes part in proportion to its entry in ``weights``. The last two arrays have one entry for each batch:
    the longest shift of its means in one iteration, and the factor on its cells in the pooled moments.
    """
    for _ in range(_N_ITERATIONS if weights.any() else 0):
        correct_cluster = partial(_correct_cluster, points, batches, max_shifts, batch_weights)
        points = points + blend_corrections(
            assign_soft_clusters(points, weights, rng), points.shape[1], correct_cluster
        )
    return points

"""Distances between clusters."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

#: A name, a function of two clusters' coordinates, or the clusters × clusters matrix itself.
Distance = str | Callable[[np.ndarray, np.ndarray], float] | np.ndarray
NAMES = ("scaled", "diagonal", "euclidean")
_SINGULARITY_TOLERANCE = 1e-10  # of the variance of all cells, in the same direction
#: A covariance from n cells inflates squared distances in d dimensions by about n / (n - d): 1.5-fold at this n / d.
_CELLS_PER_DIMENSION = 3


def split_by_cluster(values: np.ndarray, codes: np.ndarray, n_clusters: int) -> list[np.ndarray]:
    """The rows of each cluster; those with code -1 are left out."""
    order = np.argsort(codes, kind="stable")
    return np.split(values[order], np.searchsorted(codes[order], np.arange(n_clusters)))[1:]


def compute_cluster_distances(
    clusters: list[np.ndarray], distance: Distance, dimensions: Sequence[int]
) -> list[np.ndarray]:
    """The clusters × clusters distances in the first ``d`` columns, for each ``d`` of ``dimensions``."""
    if isinstance(distance, np.ndarray):
        return [distance for _ in dimensions]
    if callable(distance):
        return [_apply_distance_function([cells[:, :d] for cells in clusters], distance) for d in dimensions]
    means = np.array([cells.mean(axis=0) for cells in clusters])
    if distance == "euclidean":
        return [np.array([np.linalg.norm(means[:, :d] - mean[:d], axis=1) for mean in means]) for d in dimensions]
    sizes = np.array([len(cells) for cells in clusters])
    centered = (cells - mean for cells, mean in zip(clusters, means, strict=True))
    scatters = np.array([cells.T @ cells for cells in centered])
    return [
        _compute_scaled_distances(sizes, means[:, :d], scatters[:, :d, :d], diagonal=distance == "diagonal")
        for d in dimensions
    ]


def _apply_distance_function(
    clusters: list[np.ndarray], function: Callable[[np.ndarray, np.ndarray], float]
) -> np.ndarray:
    out = np.zeros((len(clusters), len(clusters)))
    for i, j in zip(*np.triu_indices(len(clusters), 1), strict=True):
        value = function(clusters[i], clusters[j])
        if np.size(value) != 1 or not 0 <= (value := np.asarray(value, np.float64).item()) < np.inf:
            raise ValueError(f"distance must return one finite number, 0 or more, for two clusters; got {value!r}.")
        out[i, j] = out[j, i] = value
    return out


def _compute_scaled_distances(
    sizes: np.ndarray, means: np.ndarray, scatters: np.ndarray, *, diagonal: bool
) -> np.ndarray:
    """sqrt(δᵀ (Sᵢ + Sⱼ)⁻¹ δ).

    If the two smallest clusters have too few cells for the dimensions, all borrow the missing number from their pooled
    covariance; shrinking only the small ones would make those hubs. A singular sum gets the pooled covariance added.
    """
    out = np.zeros((len(sizes), len(sizes)))
    offsets = means - np.average(means, axis=0, weights=sizes)
    total = (scatters.sum(axis=0) + offsets.T @ (offsets * sizes[:, None])) / sizes.sum()
    if diagonal:
        total, scatters = np.diag(np.diag(total)), scatters * np.eye(len(total))
    whiten = _compute_whitening_matrix(total, np.abs(means).max(axis=0))
    if not whiten.size:
        return out
    offsets, scatters = offsets @ whiten, whiten.T @ scatters @ whiten
    degrees_of_freedom, min_df = sizes - 1, 0 if diagonal else _CELLS_PER_DIMENSION * whiten.shape[1]
    pooled = _pool_covariance(
        scatters.sum(axis=0), degrees_of_freedom.sum(), min_df, whiten.T @ whiten * np.trace(total)
    )
    prior_df = max(min_df - np.sort(degrees_of_freedom)[:2].sum(), 0)
    covariances = (scatters + prior_df * pooled) / np.maximum(degrees_of_freedom + prior_df, 1)[:, None, None]
    is_singular = _is_singular(covariances)
    for i in range(len(sizes) - 1):
        sums, steps = covariances[i] + covariances[i + 1 :], offsets[i + 1 :] - offsets[i]
        candidates = np.flatnonzero(is_singular[i] & is_singular[i + 1 :])
        sums[candidates[_is_singular(sums[candidates])]] += pooled
        out[i, i + 1 :] = np.einsum("ij,ij->i", steps, np.linalg.solve(sums, steps[:, :, None])[:, :, 0])
    return np.sqrt(np.maximum(out + out.T, 0))


def _pool_covariance(scatter: np.ndarray, degrees_of_freedom: int, min_df: int, isotropic: np.ndarray) -> np.ndarray:
    """The covariance within clusters. As far as the cells do not show its shape, it is that of ``isotropic``."""
    pooled = scatter / max(degrees_of_freedom, 1)
    if degrees_of_freedom < min_df:
        shrinkage_target = isotropic * np.trace(np.linalg.solve(isotropic, pooled)) / len(isotropic)
        pooled = (scatter + (min_df - degrees_of_freedom) * shrinkage_target) / min_df
    return pooled + isotropic / len(isotropic) if _is_singular(pooled) else pooled


def _compute_whitening_matrix(total: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """The map to unit covariance, without constant or repeated directions. It leaves the scaled distance alone."""
    deviations = np.sqrt(np.diag(total))
    scales = np.divide(1, deviations, out=np.zeros(len(total)), where=deviations > 1e-10 * magnitudes)
    variances, axes = np.linalg.eigh(total * np.outer(scales, scales))
    kept = variances > _SINGULARITY_TOLERANCE
    return scales[:, None] * axes[:, kept] / np.sqrt(variances[kept])


def _is_singular(matrices: np.ndarray) -> np.ndarray:
    return np.linalg.eigvalsh(matrices)[..., 0] <= _SINGULARITY_TOLERANCE

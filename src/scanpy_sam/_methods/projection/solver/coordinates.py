"""Coordinates of query cells, interpolated from their nearest reference cells."""

from __future__ import annotations

import numpy as np

from ...._numerics.neighbors import Neighbors
from ...._parallel import map_slices


def _compute_weights(nearest: Neighbors) -> np.ndarray:
    """Return Shepard's inverse-distance weights, which reproduce the value of a coinciding reference cell."""
    distances = np.maximum(nearest.distances, 1e-6 * nearest.distances[:, -1:] + 1e-30)
    return ((distances[:, :1] / distances) ** 2).astype(np.float32)


def _average_rows(values: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ijk->ik", weights / weights.sum(axis=1, keepdims=True), values[indices])


def interpolate_corrections(corrections: np.ndarray, nearest: Neighbors) -> np.ndarray:
    """Return the weighted mean of the batch ``corrections`` of each query cell's ``nearest`` reference cells."""
    weights = _compute_weights(nearest)
    return np.concatenate(
        map_slices(lambda part: _average_rows(corrections, nearest.indices[part], weights[part]), len(weights), 2048)
    )


def interpolate_layout(layout: np.ndarray, nearest: Neighbors) -> np.ndarray:
    """Return each query cell's position in ``layout``, such as a UMAP of the reference.

    Neighbours can lie in separate islands, and their mean in empty space. Only the half of them that is closest to
    their weighted medoid in the layout is averaged.
    """
    all_weights = _compute_weights(nearest)

    def interpolate_cells(part: slice) -> np.ndarray:
        indices, weights = nearest.indices[part], all_weights[part]
        positions = layout[indices]
        distances = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=3)
        medoids = np.einsum("ijk,ik->ij", distances, weights).argmin(axis=1)
        to_medoid = distances[np.arange(len(indices)), medoids]
        return _average_rows(layout, indices, weights * (to_medoid <= np.median(to_medoid, axis=1, keepdims=True)))

    chunk_size = max(2**20 // all_weights.shape[1] ** 2, 1)
    return np.concatenate(map_slices(interpolate_cells, len(all_weights), chunk_size))

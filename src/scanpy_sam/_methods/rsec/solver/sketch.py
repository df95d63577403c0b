"""The route for large data: cluster a few thousand landmark cells, and let every other cell follow its nearest ones."""

from __future__ import annotations

import numpy as np

from ...._numerics.kmeans import find_nearest_centers, fit_kmeans
from ...._numerics.neighbors import count_votes, find_neighbors
from ...._parallel import map_slices
from .space import Space

_CELLS_PER_REGION = 12
_MAX_FITTED_CELLS = 60_000
_N_NEAREST_LANDMARKS = 5


def choose_landmarks(space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    """About equally many cells from each small region of the space, so that rare populations are well represented."""
    n = len(space)
    if n <= count:
        return np.arange(n)
    region_sizes = np.ones(n)
    if space.points is not None:
        fitted = space.scaled[rng.permutation(n)[:_MAX_FITTED_CELLS]]
        regions = find_nearest_centers(space.scaled, fit_kmeans(fitted, min(count // _CELLS_PER_REGION + 1, 256), rng))
        region_sizes = np.bincount(regions)[regions]
    return np.sort(np.argsort(rng.exponential(region_sizes))[:count])


def find_nearest_landmarks(space: Space, landmarks: np.ndarray) -> np.ndarray:
    """For each cell, the few landmarks that decide its label, as indices among them, nearest first."""
    if space.points is not None:
        return find_neighbors(space.scaled[landmarks], _N_NEAREST_LANDMARKS, queries=space.scaled).indices
    parts = map_slices(
        lambda rows: np.argsort(space.distances[rows][:, landmarks])[:, :_N_NEAREST_LANDMARKS].copy(), len(space), 256
    )
    return np.concatenate(parts)


def extend_labels(labels: np.ndarray, landmarks: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Labels for all cells from those of the landmarks. Among unassigned landmarks, a cell is unassigned too."""
    extended = count_votes(labels[nearest] + 1)[0] - 1
    extended[landmarks] = labels
    return extended

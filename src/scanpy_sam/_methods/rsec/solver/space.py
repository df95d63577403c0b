"""The input of a base algorithm, and its clusterings of all cells or of resamples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ...._numerics.communities import build_shared_neighbor_graph
from ...._numerics.kmeans import find_nearest_centers, fit_kmeans
from ...._numerics.neighbors import find_neighbor_indices
from ...._numerics.pam import find_medoids, find_nearest_medoids, fit_pam

Method = Literal["louvain", "kmeans", "pam"] | Callable[[np.ndarray, int], Any]
Resampling = Literal["subsample", "bootstrap"]

_N_NEIGHBORS = 10


@dataclass(frozen=True)
class Space:
    """Coordinates, or ``precomputed`` distances. ``angular`` points have unit length, and distance 1 - cosine."""

    points: np.ndarray | None = None
    precomputed: np.ndarray | None = None
    angular: bool = False

    def __len__(self) -> int:
        return len(self.distances if self.points is None else self.points)

    @cached_property
    def distances(self) -> np.ndarray:
        """Between all pairs of cells."""
        from scipy.spatial.distance import pdist, squareform

        if self.precomputed is not None:
            return self.precomputed
        return squareform(pdist(self.points, "sqeuclidean") / 2 if self.angular else pdist(self.points))

    @cached_property
    def scaled(self) -> np.ndarray:
        """The points, centred and of a size that float32 handles well."""
        assert self.points is not None
        centred = self.points - self.points.mean(axis=0)
        centred /= max(centred.max(), -centred.min()) or 1.0
        return centred.astype(np.float32)

    @cached_property
    def graph(self) -> sp.csr_matrix:
        """The shared-nearest-neighbor graph of the points."""
        n_neighbors = min(max(len(self) // 6, 3), _N_NEIGHBORS, len(self) - 1)
        return build_shared_neighbor_graph(find_neighbor_indices(self.scaled, n_neighbors + 1, "euclidean"))

    def select_cells(self, cells: np.ndarray) -> Space:
        """The space of some of the cells, given by ascending indices."""
        if len(cells) == len(self):
            return self
        distances = self.precomputed if self.precomputed is not None else self.__dict__.get("distances")
        points = None if self.points is None else self.points[cells]
        return Space(points, None if distances is None else distances[np.ix_(cells, cells)], self.angular)


@dataclass(frozen=True)
class Geometry:
    """An embedding's stored ``coordinates``, and the ``space`` in which Euclidean distance follows its metric.

    Splits are tested on the coordinates, because scaling cells to unit length can make a Gaussian bimodal.
    """

    coordinates: np.ndarray
    space: Space

    @property
    def points(self) -> np.ndarray:
        """The centered and scaled points of ``space``."""
        return self.space.scaled

    @property
    def graph(self) -> sp.csr_matrix:
        """The shared-nearest-neighbor graph of ``space``."""
        return self.space.graph


def partition_cells(space: Space, method: Method, k: int, rng: np.random.Generator) -> np.ndarray:
    """One clustering of all cells."""
    if callable(method):
        return _call_cluster_function(space, method, np.arange(len(space)), k)
    if method == "kmeans":
        return find_nearest_centers(space.scaled, fit_kmeans(space.scaled, k, rng, max_iter=100))
    return fit_pam(space.distances, k).labels


def draw_samples(
    n_cells: int, count: int, resampling: Resampling, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """``count`` rows of cell indices. A bootstrap sample has as many cells as the data."""
    if resampling == "bootstrap":
        return rng.integers(n_cells, size=(count, n_cells))
    shuffled = rng.permuted(np.tile(np.arange(n_cells), (count, 1)), axis=1)
    return np.ascontiguousarray(shuffled[:, : max(round(fraction * n_cells), min(2, n_cells))])


def cluster_samples(space: Space, method: Method, samples: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Cluster each row of ``samples``, and give every cell the label of its nearest centre: cells × samples."""
    k = min(k, samples.shape[1])
    if callable(method):
        return np.array([_cluster_sample_with_function(space, method, cells, k) for cells in samples]).T
    if method == "kmeans":
        return np.array(
            [find_nearest_centers(space.scaled, fit_kmeans(space.scaled[cells], k, rng)) for cells in samples]
        ).T
    return find_nearest_medoids(space.distances, find_medoids(space.distances, samples, k)).T


def _cluster_sample_with_function(
    space: Space, method: Callable[[np.ndarray, int], Any], cells: np.ndarray, k: int
) -> np.ndarray:
    sample_labels = _call_cluster_function(space, method, cells, k)
    groups = [cells[sample_labels == label] for label in range(sample_labels.max() + 1)]
    if not groups:
        return np.full(len(space), -1)
    if space.points is None:
        medoids = [group[space.distances[np.ix_(group, group)].sum(axis=0).argmin()] for group in groups]
        labels = space.distances[medoids].argmin(axis=0)
    else:
        labels = find_nearest_centers(space.scaled, np.array([space.scaled[group].mean(axis=0) for group in groups]))
    labels[cells] = sample_labels  # the function's clusters need not be spherical, so its labels take precedence
    return labels


def _call_cluster_function(
    space: Space, function: Callable[[np.ndarray, int], Any], cells: np.ndarray, k: int
) -> np.ndarray:
    data = space.distances[np.ix_(cells, cells)] if space.points is None else space.points[cells]
    labels = np.asarray(function(data, k))
    if labels.shape != cells.shape:
        raise ValueError(
            f"The function given as method must return one label for each of the {len(cells)} cells that it is "
            f"passed; it returned an array of shape {labels.shape}."
        )
    return pd.factorize(pd.Series(labels).mask(lambda labels: labels.isin([-1, "-1"])))[0]

"""Denoised cell profiles, from diffusion on a shared-neighbour graph."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ...._numerics.neighbors import find_neighbor_indices

_N_NEIGHBORS = 10
#: After this many steps a value is averaged over about 50 cells, and has hardly left a separate population of 10.
_N_DIFFUSION_STEPS = 3


@dataclass(frozen=True)
class Profiles:
    """A sample of cells, prepared for matching."""

    #: The row-stochastic transition matrix of the shared-neighbour graph.
    transitions: sp.csr_matrix
    #: The coordinates after one diffusion step.
    coordinates: np.ndarray
    #: The diffused differences between cells and the means of their batches.
    deviations: np.ndarray
    #: The local mean of the squared distance between neighbours.
    noise_variances: np.ndarray
    mean: np.ndarray
    #: The within-batch covariance matrix.
    covariance: np.ndarray


def build_averaging_matrix(indices: np.ndarray, n_columns: int) -> sp.csr_matrix:
    """Return the matrix whose row ``i`` averages the entries ``indices[i]``."""
    n_rows, k = indices.shape
    weights = np.full(indices.size, 1 / k, np.float32)
    return sp.csr_matrix((weights, indices.flatten(), np.arange(n_rows + 1) * k), shape=(n_rows, n_columns))


def sum_by_group(values: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted sum of the rows of ``values`` in each group, and each group's total weight."""
    membership = sp.csc_matrix((weights, groups, np.arange(len(groups) + 1)), shape=(groups.max() + 1, len(groups)))
    return membership @ values, np.bincount(groups, weights)


def center_groups(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Subtract from each row the mean of its group."""
    sums, sizes = sum_by_group(values, groups, np.ones(len(groups)))
    return values - (sums / np.maximum(sizes, 1)[:, None]).astype(values.dtype)[groups]


def diffuse_values(transitions: sp.csr_matrix, values: np.ndarray) -> np.ndarray:
    """Smooth ``values``, which have one row for each cell, along the graph."""
    for _ in range(_N_DIFFUSION_STEPS):
        values = transitions @ values
    return values


def compute_profiles(points: np.ndarray, batches: np.ndarray, metric: str) -> Profiles:
    """Build the graph of ``points`` and smooth them along it."""
    indices = find_neighbor_indices(points, min(_N_NEIGHBORS, max(len(points) // 2, 2)), metric)
    adjacency = build_averaging_matrix(indices, len(points))
    # Edges that leave a small population have few shared neighbours, so little diffuses along them.
    overlaps = sp.csr_matrix(adjacency.multiply(adjacency @ adjacency.T))
    transitions = sp.csr_matrix(overlaps.multiply(1 / overlaps.sum(axis=1)), dtype=np.float32)
    squared_distances = ((points[:, None] - points[indices[:, 1:]]) ** 2).sum(axis=(1, 2))
    centered = center_groups(points, batches)
    return Profiles(
        transitions,
        transitions @ points,
        diffuse_values(transitions, transitions @ centered),
        transitions @ squared_distances / max(indices.shape[1] - 1, 1),
        points.mean(axis=0),
        centered.T @ centered / len(points),
    )

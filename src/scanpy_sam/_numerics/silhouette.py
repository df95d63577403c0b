"""Silhouette widths (Rousseeuw 1987).

Labels are integer codes. Cells with a negative label take no part and get NaN. As in R, a cell alone in its cluster
gets 0; so does every cell when there is only one cluster.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._parallel import map_slices

_BLOCK = 2**21


def compute_silhouette(distances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each cell's width, from a square matrix of distances with a zero diagonal."""
    assigned, codes = _encode_labels(labels)
    members = sp.csr_matrix((np.ones(len(codes)), (codes, assigned)), (codes.max(initial=0) + 1, len(labels)))
    widths = np.full(len(labels), np.nan)
    widths[assigned] = _compute_widths(
        (members @ distances).T[assigned], np.bincount(codes), codes, np.ones(len(codes))
    )
    return widths


def compute_silhouette_from_points(
    points: np.ndarray, labels: np.ndarray, *, max_per_cluster: int | None = None
) -> np.ndarray:
    """Each cell's width under Euclidean distance, without a cells × cells matrix.

    With ``max_per_cluster``, mean distances to larger clusters are taken over that many evenly spaced members, which
    makes the time linear in the number of cells.
    """
    widths = np.full(len(labels), np.nan)
    assigned, codes = _encode_labels(labels)
    if not len(assigned):
        return widths
    points = np.asarray(points[assigned], np.float64)
    points -= points.mean(axis=0)
    norms = np.einsum("ij,ij->i", points, points)
    groups = sample_members_evenly(codes, max_per_cluster)
    reference, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
    targets, is_reference = -2 * points[reference].T, np.isin(np.arange(len(codes)), reference)

    def compute_block(rows: slice) -> np.ndarray:
        squares = points[rows] @ targets
        squares += norms[rows, None]
        squares += norms[reference]
        squares[squares < 1e-14 * norms[rows, None]] = 0  # rounding, between a cell and itself or its duplicate
        sums = np.add.reduceat(np.sqrt(squares, out=squares), np.cumsum(sizes) - sizes, axis=1)
        return _compute_widths(sums, sizes, codes[rows], is_reference[rows])

    widths[assigned] = np.concatenate(map_slices(compute_block, len(codes), max(16, _BLOCK // len(reference))))
    return widths


def sample_members_evenly(labels: np.ndarray, limit: int | None) -> list[np.ndarray]:
    """For each label from 0 up, the indices of at most ``limit`` of its cells."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.searchsorted(labels[order], np.arange(labels.max(initial=-1) + 1)))[1:]
    if limit is None:
        return groups
    return [group if len(group) <= limit else group[np.arange(limit) * len(group) // limit] for group in groups]


def _encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    assigned = np.flatnonzero(labels >= 0)
    return assigned, np.unique(labels[assigned], return_inverse=True)[1]


def _compute_widths(sums: np.ndarray, sizes: np.ndarray, codes: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Widths from each cell's summed distances to each cluster; ``counted`` is 1 where the cell is one of the terms."""
    if len(sizes) < 2:
        return np.zeros(len(codes))
    member_entries = np.arange(len(codes)), codes
    partners = sizes[codes] - counted
    within = sums[member_entries] / np.maximum(partners, 1)
    means = sums / sizes
    means[member_entries] = np.inf
    between = means.min(axis=1)
    larger = np.maximum(within, between)
    return np.divide(between - within, larger, out=np.zeros(len(codes)), where=(partners > 0) & (larger > 0))

"""Label transfer by nearest neighbours, with a conformal test for cells unlike the reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...._numerics.neighbors import Neighbors, count_votes, find_neighbor_indices, find_neighbors

_N_NOVELTY_NEIGHBORS, _MAX_CALIBRATION_CELLS, _MAX_CALIBRATION_GROUPS = 15, 10_000, 500
#: The single-cell test's weight in the Bonferroni combination with the neighbourhood test.
_CELL_TEST_WEIGHT = 0.2


@dataclass(frozen=True)
class LabelTransfer:
    """For each query cell: the most frequent label, its fraction of the vote, and the p-value of the novelty test."""

    codes: np.ndarray
    vote_fractions: np.ndarray
    pvalues: np.ndarray


def _compute_conformal_pvalues(scores: np.ndarray, null_scores: np.ndarray) -> np.ndarray:
    """Return the fraction of ``null_scores`` that reach each score, counting the score itself (Bates et al. 2023)."""
    return (1 + len(null_scores) - np.searchsorted(np.sort(null_scores), scores)) / (1 + len(null_scores))


def _compute_novelty_scores(
    points: np.ndarray, queries: np.ndarray, nearest: Neighbors, group_size: int, metric: str
) -> np.ndarray:
    """Return two rows: each query's log local outlier factor, and its mean over the query's nearest queries.

    The factor is the mean distance to the ``nearest`` points, over the mean of the same for those points. It scatters
    widely between cells, so a missing type shows best in the mean. The mean is taken within consecutive groups of at
    most ``group_size`` queries.
    """
    k = min(_N_NOVELTY_NEIGHBORS, len(points) - 1)
    rows = np.flatnonzero(np.bincount(nearest.indices[:, :k].ravel()))
    radii = np.zeros(len(points))
    radii[rows] = find_neighbors(points, k + 1, metric, queries=points[rows]).distances[:, 1:].mean(axis=1)
    distances = nearest.distances[:, :k].mean(axis=1)
    scores = np.log((distances + 1e-30) / (radii[nearest.indices[:, :k]].mean(axis=1) + 1e-30))
    means = np.empty_like(scores)
    for group in np.array_split(np.arange(len(queries)), math.ceil(len(queries) / group_size)):
        members = group if len(group) <= k else group[find_neighbor_indices(queries[group], k, metric)]
        means[group] = scores[members].mean(axis=-1)
    return np.array([scores, means])


def _compute_novelty_pvalues(
    points: np.ndarray, queries: np.ndarray, nearest: Neighbors, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Compare the queries' scores with those of two random halves of ``points`` against each other.

    A mean over neighbours is higher and more variable in a small query, so a half is scored in groups of its size.
    """
    if len(points) < 4:
        return np.ones(len(queries))
    halves = np.array_split(points[rng.permutation(len(points))[:_MAX_CALIBRATION_CELLS]], 2)
    null_scores = []
    for training, held_out in (halves, halves[::-1]):
        sample = held_out[: _MAX_CALIBRATION_GROUPS * len(queries)]
        neighbors = find_neighbors(training, _N_NOVELTY_NEIGHBORS, metric, queries=sample)
        null_scores.append(_compute_novelty_scores(training, sample, neighbors, len(queries), metric))
    scores = _compute_novelty_scores(points, queries, nearest, len(queries), metric)
    cell_pvalues, neighborhood_pvalues = map(_compute_conformal_pvalues, scores, np.hstack(null_scores))
    return np.minimum(cell_pvalues / _CELL_TEST_WEIGHT, neighborhood_pvalues / (1 - _CELL_TEST_WEIGHT)).clip(max=1)


def transfer_labels(
    points: np.ndarray, codes: np.ndarray, queries: np.ndarray, k: int, metric: str, rng: np.random.Generator
) -> LabelTransfer:
    """Vote among the ``k`` nearest ``points`` of each query, and test whether it is an outlier among them."""
    # Duplicate cells would shrink the distances of the null distribution.
    row_bytes = np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}").ravel()
    rows = np.sort(np.unique(row_bytes, return_index=True)[1])
    points, codes = points[rows], codes[rows]
    nearest = find_neighbors(points, max(k, _N_NOVELTY_NEIGHBORS), metric, queries=queries)
    winners, vote_fractions = count_votes(codes[nearest.indices[:, :k]])
    return LabelTransfer(winners, vote_fractions, _compute_novelty_pvalues(points, queries, nearest, metric, rng))

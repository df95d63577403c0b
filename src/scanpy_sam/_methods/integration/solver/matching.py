"""The shifts that move the populations of one batch onto their counterparts in a reference.

A cell is matched if the match is reciprocal, concordant, and no outlier among the shifts of its batch. The constants
were selected on the tuning sets of ``docs/benchmarks/integration.md``. A pair of numbers is the range over which a
weight falls linearly from 1 to 0.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ...._numerics.arithmetic import divide_or_zero
from ...._numerics.neighbors import as_euclidean, find_neighbors
from .profiles import Profiles, build_averaging_matrix, diffuse_values

_N_ITERATIONS, _N_PARTNERS, _N_INITIALIZATION_CELLS = 3, 5, 256
#: Excess squared distance to a partner over that of the partner's nearest cell, in units of the noise variance.
_EXCESS_DISTANCE_RANGE = (0.3, 0.65)
#: The discordance of one cell, and the mean discordance of the reciprocally matched cells of a batch.
_CELL_DISCORDANCE_RANGE, _BATCH_DISCORDANCE_RANGE = (0.4, 0.7), (0.22, 0.32)
#: The squared difference between the deviations of cells and partners, over the sum of their squares.
_MISMATCH_RANGE = (0.5, 0.65)
#: A shift's length, relative to this quantile of the lengths in its batch.
_OUTLIER_RANGE, _BASELINE_QUANTILE = (2.3, 3.3), 0.3
#: The weight of the batch's mean shift in each local shift. It is the whole shift of an unmatched population.
_MEAN_SHIFT_WEIGHT = 0.1
#: The fraction of the squared distance between batches that one translation leaves. Below the upper bound, the search
#: starts from that translation.
_UNEXPLAINED_FRACTION_RANGE = (0.25, 0.5)
#: The squared shift between random parts of one batch, in units of the noise variance. Diffusion bounds the number of
#: cells that a shift averages, so it is constant above this sample size, and inversely proportional to smaller sizes.
_NULL_SQUARED_SHIFT, _NULL_SAMPLE_SIZE = 0.04, 300


@dataclass(frozen=True)
class BatchMatch:
    """The shift of each cell, and its weight from 0 (no counterpart in the reference) to 1."""

    shifts: np.ndarray
    weights: np.ndarray
    #: Whether any population has a counterpart.
    is_matched: bool = False
    #: The fraction of the squared shifts that exceeds sampling noise; the other fields include this factor.
    signal_fraction: float = 0.0
    #: The median length of the shifts of matched cells.
    median_shift: float = 0.0


@dataclass(frozen=True)
class Partners:
    """The nearest reference profiles of each cell."""

    averaging_matrix: sp.csr_matrix
    #: From 0 to 1: near 0 if other cells are much nearer to the partners.
    reciprocity: np.ndarray
    noise_variances: np.ndarray


def find_partners(cells: Profiles, coordinates: np.ndarray, reference: Profiles) -> Partners:
    """Search ``reference`` from ``coordinates``, the current positions of ``cells``.

    Reciprocity compares distances instead of ranks, so it does not depend on a population's abundance.
    """
    forward = find_neighbors(reference.coordinates, _N_PARTNERS, queries=coordinates)
    partners, inverse = np.unique(forward.indices.ravel(), return_inverse=True)
    backward = find_neighbors(coordinates, 1, queries=reference.coordinates[partners])
    min_distances = backward.distances[inverse, 0].reshape(forward.indices.shape)
    averaging_matrix = build_averaging_matrix(forward.indices, len(reference.coordinates))
    noise_variances = (cells.noise_variances + averaging_matrix @ reference.noise_variances) / 2
    # Across a gap, noise along the gap adds a cross term to the squared distance.
    scale = noise_variances + np.sqrt(noise_variances) * min_distances.mean(axis=1) / 2
    excess = divide_or_zero((forward.distances**2 - min_distances**2).mean(axis=1), scale)
    reciprocity = np.interp(cells.transitions @ excess, _EXCESS_DISTANCE_RANGE, (1, 0))
    return Partners(averaging_matrix, reciprocity, noise_variances)


def expand_weights(cells: Profiles, weights: np.ndarray) -> np.ndarray:
    """Give full weight to cells whose diffusion neighbourhood is at least one third matched."""
    return np.minimum(3 * diffuse_values(cells.transitions, weights), 1)


def _compute_balanced_quantile(values: np.ndarray, deviations: np.ndarray, quantile: float) -> float:
    """Return a quantile of ``values`` that one type cannot set, even if most cells are of that type.

    Cells are weighted by their distance from the batch mean, which is small for an abundant type.
    """
    weights = np.linalg.norm(deviations, axis=1).astype(float) + 1e-12
    return float(np.quantile(values, quantile, method="inverted_cdf", weights=weights))


def _compute_unexplained_fraction(batch: Profiles, reference: Profiles) -> float:
    """Return the median squared distance to ``reference`` after equalising the means, over that before."""
    rows = slice(_N_INITIALIZATION_CELLS)  # samples are in random order
    queries = np.vstack([batch.coordinates[rows], batch.coordinates[rows] + (reference.mean - batch.mean)])
    distances = find_neighbors(reference.coordinates, 1, queries=queries).distances
    before, after = (
        _compute_balanced_quantile(part**2, batch.deviations[rows], 0.5) for part in distances.reshape(2, -1)
    )
    return after / before if before > 0 else 1.0


def _compute_relative_gap_variances(
    batch: Profiles, reference: Profiles, partners: Partners, gaps: np.ndarray
) -> np.ndarray:
    """Return the within-batch variance along each gap, relative to that of a typical direction of variation.

    It is scaled by ``|gap|² / (|gap|² + noise variance)``, because the direction of a short gap is noise.
    """
    covariance = (batch.covariance + reference.covariance) / 2
    variances = ((gaps @ covariance) * gaps).sum(axis=1) * np.trace(covariance)
    return divide_or_zero(variances, (covariance**2).sum() * (partners.noise_variances + (gaps**2).sum(axis=1)))


def _compute_mismatch(deviations: tuple[np.ndarray, np.ndarray], weights: np.ndarray) -> float:
    """Return 0 if cells and their partners have equal ``deviations``, and 1 if these are uncorrelated."""
    total = weights @ (deviations[0] ** 2 + deviations[1] ** 2).sum(axis=1)
    return float(weights @ ((deviations[0] - deviations[1]) ** 2).sum(axis=1) / total) if total > 0 else 1.0


def _compute_signal_fraction(squared_shifts: np.ndarray, noise_variances: np.ndarray, sample_size: int) -> float:
    """Return the fraction of ``squared_shifts`` that exceeds those of a random batch of ``sample_size`` cells."""
    null_ratio = _NULL_SQUARED_SHIFT * max(_NULL_SAMPLE_SIZE / sample_size, 1)
    return 1 - null_ratio / max(float(np.median(divide_or_zero(squared_shifts, noise_variances))), null_ratio)


def match_batch(batch: Profiles, reference: Profiles) -> BatchMatch:
    """Estimate smooth shifts from ``batch`` to ``reference``; all are 0 if the two share no population."""
    shifts = np.zeros_like(batch.coordinates)
    no_match = BatchMatch(shifts, np.zeros(len(shifts)))
    unexplained_fraction = _compute_unexplained_fraction(batch, reference)
    translation = reference.mean - batch.mean
    translation_weight = float(np.interp(unexplained_fraction, _UNEXPLAINED_FRACTION_RANGE, (1, 0)))
    if translation_weight:
        shifts = shifts + translation
    confidence = baseline = 0.0
    for iteration in range(_N_ITERATIONS):
        partners = find_partners(batch, batch.coordinates + shifts, reference)
        if partners.reciprocity.sum() < 1:
            return no_match
        gaps = partners.averaging_matrix @ reference.coordinates - batch.coordinates
        smoothed_gaps = diffuse_values(batch.transitions, gaps)
        lengths = np.linalg.norm(smoothed_gaps, axis=1)
        # A cell and a partner of another type deviate differently from the means of their batches, and the gap
        # between them runs along a direction in which cells vary within batches. Neither holds for a batch effect.
        deviations = batch.deviations, batch.transitions @ (partners.averaging_matrix @ reference.deviations)
        cosines = (as_euclidean(deviations[0], "cosine") * as_euclidean(deviations[1], "cosine")).sum(axis=1)
        mismatch = _compute_mismatch(deviations, partners.reciprocity)
        if iteration == 0 and mismatch >= _MISMATCH_RANGE[1]:
            return no_match
        # One translation that superimposes correlated populations is a batch effect in any direction, including one in
        # which cells vary within batches, such as depth. Only the remainder of a gap is evidence of another type.
        residual_gaps = smoothed_gaps - translation_weight * translation
        discordance = (1 - cosines) * _compute_relative_gap_variances(batch, reference, partners, residual_gaps)
        if iteration == 0:
            mean_discordance = np.average(discordance, weights=partners.reciprocity)
            confidence = float(np.interp(mean_discordance, _BATCH_DISCORDANCE_RANGE, (1, 0)))
            confidence *= float(np.interp((1 - translation_weight) * mismatch, _MISMATCH_RANGE, (1, 0)))
        weights = confidence * partners.reciprocity * np.interp(discordance, _CELL_DISCORDANCE_RANGE, (1, 0))
        if iteration == 0:
            is_matched = weights >= weights.max() / 2
            baseline = _compute_balanced_quantile(lengths[is_matched], batch.deviations[is_matched], _BASELINE_QUANTILE)
        weights *= np.interp(lengths / max(baseline, 1e-12), _OUTLIER_RANGE, (1, 0))
        if weights.sum() < 1:
            return no_match
        column = weights.astype(np.float32)[:, None]
        mean_shift = confidence * (column * gaps).sum(axis=0) / column.sum()
        shifts = diffuse_values(batch.transitions, column * gaps) + _MEAN_SHIFT_WEIGHT * mean_shift
        shifts /= diffuse_values(batch.transitions, column) + _MEAN_SHIFT_WEIGHT

    is_matched = weights >= weights.max() / 2
    squared_shifts = (shifts[is_matched] ** 2).sum(axis=1)
    signal_fraction = _compute_signal_fraction(squared_shifts, batch.noise_variances[is_matched], len(shifts))
    return BatchMatch(
        signal_fraction * shifts,
        signal_fraction * expand_weights(batch, weights),
        True,
        signal_fraction,
        signal_fraction * float(np.sqrt(np.median(squared_shifts))),
    )

"""Aligning lineages to a common pseudotime axis, using the genes whose trends they share.

An inferred pseudotime is a distance, so each lineage has a different time warp. A peak at one true time then has
different pseudotimes, and the gene appears to differ between the lineages. The warp is common to all genes, so it can
be estimated from them and removed (curve registration).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._matrix import Matrix, compute_gene_moments
from ...._numerics import splines
from .axes import Axes
from .curves import assign_pseudotime_bins

_MAX_BINS, _MIN_CELLS_PER_BIN = 24, 10
#: Knots of the trend that lineages share, and of each lineage's shift in time.
_TREND_KNOTS, _SHIFT_KNOTS = 8, 7
#: A gene is used if its between-bin mean square exceeds this multiple of its within-bin variance.
_MIN_SIGNAL_TO_NOISE = 3.0
#: With fewer such genes, a time warp is not distinguishable from a gene-specific difference.
_MIN_GENES, _MAX_GENES = 20, 2000
#: The prior standard deviation of a shift's change between two knots, as a fraction of the whole axis.
_WARP_PRIOR_SD = 0.03
#: Without this bound, shifts between lineages with few common trends would absorb true differences.
_MAX_SHIFT = 0.05
#: A gene's weight is its residual mean square to minus this power. Below 3, differing genes bias the warp.
_ROBUST_WEIGHT_EXPONENT = 6
_N_ITERATIONS = 30


@dataclass(frozen=True)
class Profiles:
    """Pseudotime bins of the lineages: each bin's lineage, mean pseudotime and number of cells."""

    lineage: np.ndarray
    time: np.ndarray
    count: np.ndarray
    #: Bins × changing genes: mean expression, in standard deviations of one cell.
    means: np.ndarray

    @classmethod
    def from_matrix(cls, logarithms: Matrix, lineage: np.ndarray, time: np.ndarray) -> Profiles:
        """Make one pass. Cells whose ``lineage`` is -1 are left out."""
        bin_index = assign_pseudotime_bins(lineage, time, _MAX_BINS, _MIN_CELLS_PER_BIN)
        moments, used = compute_gene_moments(logarithms, bin_index), bin_index >= 0
        count, means = moments.sizes, moments.mean - moments.pool_groups().mean
        noise = moments.squares.sum(axis=0) / max(count.sum() - len(count), 1)
        signal = np.divide(count @ means**2 / len(count), noise, out=np.zeros(len(noise)), where=noise > 0)
        genes = np.argsort(-signal, kind="stable")[: min(np.count_nonzero(signal > _MIN_SIGNAL_TO_NOISE), _MAX_GENES)]
        lineage, time = (np.bincount(bin_index[used], values[used]) / count for values in (lineage, time))
        return cls(lineage, time, count, means[:, genes] / np.sqrt(noise[genes]))


def align_axes(profiles: Profiles, axes: Axes) -> Axes:
    """Warp each lineage's axis smoothly, so that as many genes as possible follow one trend on all of them."""
    used = np.isin(profiles.lineage, list(axes))
    if profiles.means.shape[1] < _MIN_GENES or used.sum() < 2 * _TREND_KNOTS:
        return axes
    lineage, time = profiles.lineage[used], profiles.time[used]
    axis_values = np.concatenate([axis[1] for axis in axes.values()])
    knots = np.linspace(axis_values.min(), axis_values.max(), _SHIFT_KNOTS)
    aligned_time, shift_basis = np.zeros(len(time)), np.zeros((len(time), len(axes), _SHIFT_KNOTS))
    for index, (code, axis) in enumerate(axes.items()):
        lineage_mask = lineage == code
        aligned_time[lineage_mask] = np.interp(time[lineage_mask], *axis)
        shift_basis[lineage_mask, index] = splines.evaluate_basis(aligned_time[lineage_mask], knots)
    shifts = _estimate_shifts(
        (aligned_time - knots[0]) / np.ptp(knots),
        shift_basis,
        np.sqrt(profiles.count[used, None]),
        profiles.means[used],
    )
    warped = {}
    for (code, axis), shift in zip(axes.items(), shifts * np.ptp(knots), strict=True):
        times = np.union1d(axis[0], np.linspace(axis[0][0], axis[0][-1], 50))
        aligned_times = np.interp(times, *axis)
        warped[code] = (
            times,
            np.maximum.accumulate(aligned_times + splines.evaluate_basis(aligned_times, knots) @ shift),
        )
    return warped


def _estimate_shifts(
    aligned_time: np.ndarray, shift_basis: np.ndarray, sqrt_weights: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Lineages × knots, by Gauss-Newton steps with robust gene weights."""
    n_lineages, design, y = shift_basis.shape[1], shift_basis.reshape(len(shift_basis), -1), sqrt_weights * means
    steps = np.diff(np.eye(_SHIFT_KNOTS), axis=0, prepend=0) / _WARP_PRIOR_SD
    # A shift of all lineages together aligns nothing, so it is constrained to zero.
    prior = np.kron(np.eye(n_lineages), steps.T @ steps) + 1e9 * np.kron(
        np.ones((n_lineages,) * 2), np.eye(_SHIFT_KNOTS)
    )
    shifts = np.zeros(len(prior))
    for _ in range(_N_ITERATIONS):
        shifted_time = aligned_time + design @ shifts
        knots = np.linspace(shifted_time.min(), shifted_time.max(), _TREND_KNOTS)
        trend = sqrt_weights * splines.evaluate_basis(shifted_time, knots)
        inverse = np.linalg.pinv(trend, 1e-3)
        coefficients = inverse @ y
        residuals = y - trend @ coefficients
        slopes = (
            sqrt_weights
            * (splines.evaluate_basis(shifted_time + 1e-4, knots) - splines.evaluate_basis(shifted_time - 1e-4, knots))
            / 2e-4
            @ coefficients
        )
        mean_square = np.maximum(np.square(residuals).sum(axis=0) / (len(y) - _TREND_KNOTS), 1)
        weighted = slopes / mean_square**_ROBUST_WEIGHT_EXPONENT
        information = design.T @ ((np.eye(len(y)) - trend @ inverse) * (weighted @ slopes.T)) @ design
        shifts += np.linalg.solve(information + prior, design.T @ (weighted * residuals).sum(axis=1) - prior @ shifts)
        shifts = shifts.clip(-_MAX_SHIFT, _MAX_SHIFT)
    return shifts.reshape(n_lineages, -1)

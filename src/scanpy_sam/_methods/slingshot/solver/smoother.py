"""The weighted cubic smoothing spline that updates each curve."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...._numerics import splines
from ...._parallel import map_slices
from .projection import PaddedCoordinates

_N_BINS = 1024
_N_KNOTS = 50
_DISPLAY_DF = 10  # other embeddings, UMAP above all, wind more than the one that was fitted
_N_TIP_CELLS = 10


def smooth_lineage(coordinates: PaddedCoordinates, time: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Points along a lineage in any embedding: the smoothed position of its cells, of which there must be some.

    The outermost few cells share one time. They have high leverage, and would otherwise reverse the end of the curve.
    """
    member_times = np.sort(time[weights > 0])
    tip = min(_N_TIP_CELLS, len(member_times) // 30)
    first, last = member_times[tip], member_times[-1 - tip]
    spline = fit_smoothing_spline(
        coordinates, time.clip(first, last), weights, min(_DISPLAY_DF, 2 + len(member_times) / 10)
    )
    return spline(np.linspace(first, last, 200))


def fit_smoothing_spline(
    coordinates: PaddedCoordinates, time: np.ndarray, weights: np.ndarray, df: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Smooth every coordinate on ``time`` with ``df`` degrees of freedom, and return the fitted function.

    Cells are first pooled in narrow bins, which moves the fit by about a millionth of its length.
    """
    cells = np.flatnonzero(weights > 0)
    low, high = time[cells].min(), time[cells].max()
    scale = 1 / (high - low) if high > low else 0.0

    def sum_bins(part: slice) -> np.ndarray:
        indices = cells[part]
        position, weight = (time[indices] - low) * scale, weights[indices]
        bins = np.rint(position * _N_BINS).astype(np.int64)
        terms = (weight, weight * position, *(weight * row[indices] for row in coordinates.rows[: coordinates.n_dims]))
        return np.array([np.bincount(bins, term, _N_BINS + 1) for term in terms])

    sums = np.sum(map_slices(sum_bins, len(cells), max(coordinates.chunk_size, 16_384)), axis=0)
    sums = sums[:, sums[0] > 0]
    mass, position, totals = sums[0], sums[1] / sums[0], sums[2:].T
    if len(mass) == 1:
        return lambda times: np.tile(coordinates.origin + totals / mass, (len(times), 1))

    # Knots sit on the bins' grid, so that two cells which all but coincide cannot make the penalty singular.
    knots = (
        np.rint(position[np.linspace(0, len(mass) - 1, min(_N_KNOTS, len(mass))).round().astype(int)] * _N_BINS)
        / _N_BINS
    )
    knots = np.unique(knots)
    design, penalty = splines.evaluate_basis(position, knots), splines.build_penalty(knots)
    gram = design.T @ (design * mass[:, None])
    smoothing = splines.find_smoothing_for_df(gram, penalty, min(df, max(2.01, len(mass) - 1)))
    coefficients = np.linalg.solve(gram + smoothing * penalty, design.T @ totals)
    return lambda times: coordinates.origin + splines.evaluate_basis((times - low) * scale, knots) @ coefficients

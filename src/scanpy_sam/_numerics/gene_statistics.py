"""Statistics of single genes that follow from their moments."""

from __future__ import annotations

import numpy as np

from .._matrix import GeneMoments
from .arithmetic import divide_or_zero

_MAX_BINS, _MIN_BIN_SIZE = 30, 50


def compute_fano_factors(moments: GeneMoments) -> np.ndarray:
    """Variance within groups over the mean."""
    return divide_or_zero(moments.within, moments.pool_groups().mean[0])


def compute_excess_over_trend(moments: GeneMoments, usable: np.ndarray) -> np.ndarray:
    """Robust z-scores of log Fano factors among usable genes of similar mean; 0 for the others."""
    factors, scores = compute_fano_factors(moments), np.zeros(len(usable))
    order = np.flatnonzero(usable & (factors > 0))
    # Rounded, so that genes of equal mean fall in the same bin whatever the precision of the input.
    order = order[np.argsort(moments.pool_groups().mean[0][order].astype(np.float32), kind="stable")]
    bins = np.array_split(order, np.clip(len(order) // _MIN_BIN_SIZE, 1, _MAX_BINS))
    for size in {len(members) for members in bins} - {0}:
        members = np.stack([members for members in bins if len(members) == size])
        deviation = np.log(factors[members])
        deviation -= np.median(deviation, axis=1, keepdims=True)
        scores[members] = deviation / np.maximum(1.4826 * np.median(np.abs(deviation), axis=1, keepdims=True), 1e-3)
    return scores


def compute_median_nonzero_square(moments: GeneMoments, usable: np.ndarray) -> float:
    """The median over genes of the mean squared non-zero value: about one molecule's worth, in droplet data."""
    pooled = moments.pool_groups()
    squares = divide_or_zero(pooled.squares + pooled.sizes * pooled.mean**2, pooled.detected)[0]
    return float(np.median(squares[usable]))

"""Hartigan's dip test, and a two-component normal mixture."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from scipy.optimize import isotonic_regression

# The dip times the root of the sample size hardly changes beyond this size.
_NULL_SIZE = 2000
_NULL_DRAWS = 1000


def _compute_hull(x: np.ndarray, y: np.ndarray, *, convex: bool) -> tuple[np.ndarray, np.ndarray]:
    """The knots and values of the greatest convex minorant, or of the least concave majorant."""
    widths = np.diff(x)
    knots = isotonic_regression(np.diff(y) / widths, weights=widths, increasing=convex).blocks
    return knots, np.interp(x, x[knots], y[knots])


def compute_dip(values: np.ndarray) -> float:
    """Hartigan's dip: how far the empirical distribution function lies from the nearest unimodal one."""
    below = np.arange(len(values), dtype=np.float64)
    above, deviation = below + 1, 1.0
    # Ties are offset by 1e-14, which gives R's value for them.
    x = (np.sort(values) - values.min()) / (np.ptp(values) or 1) + 1e-14 * below
    # Narrow down the modal interval: left of it the fit is convex, and right of it concave.
    while len(x) > 1:
        left_knots, minorant = _compute_hull(x, below, convex=True)
        right_knots, majorant = _compute_hull(x, above, convex=False)
        gap = majorant - minorant
        knots = np.r_[left_knots, right_knots]
        widest = knots[gap[knots].argmax()]
        first, last = left_knots[left_knots <= widest][-1], right_knots[right_knots >= widest][0]
        if gap[widest] <= deviation or last - first == len(x) - 1:
            break
        outside = np.r_[(above - minorant)[:first], (majorant - below)[last + 1 :]]
        deviation = max(deviation, outside.max())
        x, below, above = (array[first : last + 1] for array in (x, below, above))
    return deviation / (2 * len(values))


@lru_cache(maxsize=32)
def _simulate_null_dips(n: int) -> np.ndarray:
    """Simulate the null distribution. It replaces a published table, so the seed is fixed."""
    rng = np.random.default_rng(0)
    return np.array([compute_dip(rng.random(n)) for _ in range(_NULL_DRAWS)])


def compute_dip_pvalue(values: np.ndarray) -> float:
    """The p-value of the dip against a uniform distribution, within about 0.02."""
    n = min(len(values), _NULL_SIZE)
    return float(np.mean(_simulate_null_dips(n) >= compute_dip(values) * np.sqrt(len(values) / n) - 1e-12))


def fit_upper_component(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation of the upper of two normal components."""
    from sklearn.mixture import GaussianMixture

    scale = values.std()
    mixture = GaussianMixture(2, tol=1e-8, max_iter=1000, random_state=0).fit(values[:, None] / scale)
    upper = mixture.means_.argmax()
    return float(mixture.means_[upper, 0] * scale), float(np.sqrt(mixture.covariances_[upper, 0, 0]) * scale)

"""Natural cubic regression splines, whose coefficients are the values at the knots (Wood 2017, section 5.3.1)."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.interpolate import PPoly


def compute_quantile_knots(x: np.ndarray, n_knots: int) -> np.ndarray:
    """Knots at quantiles of the distinct values of ``x``, as mgcv places them; fewer if there are fewer values."""
    distinct = np.unique(np.asarray(x, np.float64))
    return np.quantile(distinct, np.linspace(0, 1, min(n_knots, len(distinct))))


def build_penalty(knots: np.ndarray) -> np.ndarray:
    """The matrix ``S`` for which ``b @ S @ b`` is the integral of the squared second derivative."""
    # The second derivative is linear within an interval: its mean and its slope are orthogonal terms of the integral.
    cubic, quadratic = _build_cardinal_splines(knots).c[:2, 1:-1]
    widths = np.diff(knots)[:, None]
    terms = np.vstack([(2 * quadratic + 3 * cubic * widths) * np.sqrt(widths), cubic * np.sqrt(3 * widths**3)])
    return terms.T @ terms


def evaluate_basis(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The ``len(x)`` by ``len(knots)`` design. Rows sum to 1, and continue as straight lines beyond the knots."""
    return _build_cardinal_splines(knots)(np.asarray(x, np.float64))


def find_smoothing_for_df(gram: np.ndarray, roughness: np.ndarray, df: float) -> float:
    """The ``s`` at which the trace of ``inv(gram + s * roughness) @ gram`` is ``df``, or as near as it can be.

    ``gram`` is ``B.T @ W @ B`` for a basis ``B`` and weights ``W``; ``roughness`` is from :func:`build_penalty`.
    """
    from scipy.linalg import eigh

    if not np.trace(roughness) > 0:
        return 0.0
    unit = np.trace(gram) / np.trace(roughness)
    total = gram + unit * roughness
    total = total + 1e-13 * np.trace(total) * np.eye(len(total))
    eigenvalues = np.clip(eigh(gram, total, eigvals_only=True), 1e-300, 1)
    low, high = -25.0, 25.0
    for _ in range(3):  # the trace falls as s grows: narrow a grid around the crossing
        grid = np.linspace(low, high, 200)
        traces = (eigenvalues / (eigenvalues + np.exp(grid)[:, None] * (1 - eigenvalues))).sum(axis=1)
        crossing = np.clip(np.count_nonzero(traces > df), 1, len(grid) - 1)
        low, high = grid[crossing - 1], grid[crossing]
    return float(unit * np.exp((low + high) / 2))


def _build_cardinal_splines(knots: np.ndarray) -> PPoly:
    """The natural interpolants of the unit vectors, with one linear piece added at each end for extrapolation."""
    return _interpolate_unit_vectors(tuple(np.asarray(knots, np.float64).tolist()))


@lru_cache(maxsize=64)  # callers evaluate the basis and the penalty repeatedly on the same knots
def _interpolate_unit_vectors(knots: tuple[float, ...]) -> PPoly:
    from scipy.interpolate import CubicSpline, PPoly

    identity = np.eye(len(knots))
    spline = CubicSpline(knots, identity, bc_type="natural")
    coefficients = np.zeros((4, len(knots) + 1, len(knots)))
    coefficients[:, 1:-1] = spline.c
    coefficients[2, [0, -1]] = spline([knots[0], knots[-1]], 1)
    coefficients[3, [0, -1]] = identity[[0, -1]]
    # The first piece has zero width, so that its origin is the first knot.
    return PPoly.construct_fast(coefficients, np.array([knots[0], *knots, 2 * knots[-1] - knots[0]]))

"""Many small Newton systems at once. The systems run along the last axis of every array."""

from __future__ import annotations

import numpy as np

_DAMPINGS = 0.1 * 4.0 ** np.arange(10)


def _solve_cholesky(systems: np.ndarray) -> np.ndarray:
    """Cholesky's method; NaN for a system that is not positive definite."""
    factor, n = np.empty_like(systems), systems.shape[1]
    with np.errstate(all="ignore"):
        for j in range(n):
            column = systems[j:, j] - np.einsum("ikr,kr->ir", factor[j:, :j], factor[j, :j])
            np.divide(column, np.sqrt(column[0]), out=factor[j:, j])
        solution = factor[n]
        for j in reversed(range(n)):
            solution[j] /= factor[j, j]
            solution[:j] -= factor[j, :j] * solution[j]
    return solution


def solve_newton_steps(systems: np.ndarray) -> np.ndarray:
    """Newton's steps. A system is the lower triangle of a curvature, with the gradient as a last row.

    A mixture need not be concave, so the diagonal is raised where the curvature is not positive definite.
    """
    steps = _solve_cholesky(systems)
    for damping in _DAMPINGS:
        if not len(failed := np.flatnonzero(~np.isfinite(steps[0]))):
            break
        damped = systems.take(failed, axis=2)
        diagonal = np.einsum("iir->ir", damped[:-1])
        diagonal += damping * (np.abs(diagonal) + 1)
        steps[:, failed] = _solve_cholesky(damped)
    return np.where(np.isfinite(steps[0]), steps, 0)

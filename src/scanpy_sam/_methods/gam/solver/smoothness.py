"""Choosing each gene's smoothing parameter, for a quadratic log-likelihood.

After one eigendecomposition, the criterion at any smoothing parameter is a sum over a few numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .newton import multiply_batched, multiply_rows

_GRID_SIZE = 25


@dataclass(frozen=True)
class Spectrum:
    """A fit in coordinates where the information is diagonal and the penalty is the identity."""

    information: np.ndarray
    #: The squared scores of those coordinates.
    signal: np.ndarray
    #: The sum of squares that the unpenalised coefficients explain, and their number.
    explained: np.ndarray
    n_free: int

    @classmethod
    def from_system(cls, information: np.ndarray, target: np.ndarray, penalty: np.ndarray) -> Spectrum:
        """For coefficients that solve ``(information + smoothing * diag(penalty)) @ x = target``."""
        free, penalized = np.flatnonzero(penalty == 0), np.flatnonzero(penalty > 0)
        inverse = np.linalg.inv(information[:, free[:, None], free])
        coupling = information[:, penalized[:, None], free]
        line, scale = multiply_batched(inverse, target[:, free]), penalty[penalized] ** -0.5
        remainder = information[:, penalized[:, None], penalized] - coupling @ inverse @ coupling.swapaxes(1, 2)
        values, vectors = np.linalg.eigh(remainder * np.outer(scale, scale))
        signal = (
            multiply_batched(vectors.swapaxes(1, 2), (target[:, penalized] - multiply_batched(coupling, line)) * scale)
            ** 2
        )
        values = np.maximum(values, 1e-14 * values.max(axis=1, keepdims=True, initial=0))
        return cls(np.broadcast_to(values, signal.shape), signal, multiply_rows(line, target[:, free]), len(free))

    def compute_edf(self, smoothing: np.ndarray) -> np.ndarray:
        """The effective degrees of freedom, for genes × candidates."""
        return self.n_free + self._compute_shrinkage(smoothing).sum(axis=-1)

    def compute_reml(self, smoothing: np.ndarray) -> np.ndarray:
        """Minus twice the restricted log-likelihood, when the variance is known."""
        return self._compute_log_determinant(smoothing) - self._compute_gain(smoothing)

    def compute_gaussian_reml(self, smoothing: np.ndarray, squares: np.ndarray, n_cells: int) -> np.ndarray:
        """The same with the variance profiled out; ``squares`` is the response's sum of squares."""
        remainder = (squares - self.explained)[:, None] - self._compute_gain(smoothing)
        remainder = np.maximum(remainder, 1e-12 * squares[:, None])
        return (n_cells - self.n_free) * np.log(remainder) + self._compute_log_determinant(smoothing)

    def compute_gcv(self, smoothing: np.ndarray, squares: np.ndarray, n_cells: int) -> np.ndarray:
        """The logarithm of the generalised cross-validation score."""
        return np.log(
            self.compute_residual(smoothing, squares) / np.maximum(n_cells - self.compute_edf(smoothing), 1e-3) ** 2
        )

    def compute_residual(self, smoothing: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """The residual sum of squares."""
        shrinkage = self._compute_shrinkage(smoothing)
        fitted = multiply_rows((self.signal / self.information)[:, None], shrinkage * (2 - shrinkage))
        return np.maximum((squares - self.explained)[:, None] - fitted, 1e-12 * squares[:, None])

    def minimize_criterion(self, criterion: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The best smoothing parameter: the lowest point of a grid, refined by parabolas."""
        if not self.signal.shape[1]:
            return np.zeros(len(self.signal))
        top = np.log(self.information[:, -1])
        low, high = np.maximum(np.log(self.information[:, 0]), top - 14) - 7, top + 9
        grid = np.linspace(low, high, _GRID_SIZE, axis=1)
        best = grid[np.arange(len(grid)), criterion(np.exp(grid)).argmin(axis=1)]
        for width in ((high - low) / (_GRID_SIZE - 1), np.full(len(grid), 0.3), np.full(len(grid), 0.05)):
            before, center, after = criterion(np.exp(best[:, None] + np.outer(width, [-1, 0, 1]))).T
            step = (before - after) / np.maximum(2 * (before + after - 2 * center), 1e-300 + np.abs(before - after))
            best = np.clip(best + width * step, low, high)
        return np.exp(best)

    def _compute_shrinkage(self, smoothing: np.ndarray) -> np.ndarray:
        return self.information[:, None] / (self.information[:, None] + smoothing[..., None])

    def _compute_gain(self, smoothing: np.ndarray) -> np.ndarray:
        return (self.signal[:, None] / (self.information[:, None] + smoothing[..., None])).sum(axis=-1)

    def _compute_log_determinant(self, smoothing: np.ndarray) -> np.ndarray:
        return np.log1p(self.information[:, None] / smoothing[..., None]).sum(axis=-1)

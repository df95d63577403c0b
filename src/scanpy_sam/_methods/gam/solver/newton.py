"""Newton's method for many genes at once. Step sizes and convergence are per gene."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from .families import LikelihoodDerivatives

MAX_ITER = 60
#: The maximum step of any coefficient; far from the optimum the quadratic model cannot be trusted.
_MAX_STEP = 4.0


class Problem(Protocol):
    """A penalised likelihood, for chosen genes at their parameters ``x``."""

    def evaluate_likelihood(self, genes: np.ndarray, x: np.ndarray) -> LikelihoodDerivatives:
        """The likelihood."""

    def compute_penalty(self, genes: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The penalty."""

    def propose_step(
        self, genes: np.ndarray, x: np.ndarray, derivatives: LikelihoodDerivatives, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """A step, and its predicted gain. The penalty may change here."""


def maximize_penalized_likelihood(
    problem: Problem, start: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the best parameters, the penalised log-likelihood there, and which genes converged."""
    x, accepted = start.copy(), start.copy()
    best, converged = np.full(len(x), -np.inf), np.zeros(len(x), bool)
    for iteration in range(MAX_ITER):
        active = np.flatnonzero(~converged)
        if not len(active):
            break
        with np.errstate(all="ignore"):  # a step that overflows is halved like any other that fails
            derivatives = problem.evaluate_likelihood(active, x[active])
            floor = best[active] - 1e-13 * np.abs(best[active])
            is_improved = derivatives.value - problem.compute_penalty(active, x[active]) >= floor
        rejected, genes = active[~is_improved], active[is_improved]
        x[rejected] = (x[rejected] + accepted[rejected]) / 2
        if not len(genes):
            continue
        accepted[genes] = x[genes]
        step, gain = problem.propose_step(
            genes, x[genes], derivatives if is_improved.all() else derivatives[is_improved], iteration
        )
        is_converged = gain < tolerance
        best[genes] = (
            derivatives.value[is_improved] - problem.compute_penalty(genes, x[genes]) + np.where(is_converged, gain, 0)
        )
        x[genes] += step * (_MAX_STEP / np.maximum(np.abs(step).max(axis=1, keepdims=True), _MAX_STEP))
        converged[genes[is_converged]] = True
    return np.where(converged[:, None], x, accepted), best, converged


def multiply_batched(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each gene's matrix times its vector."""
    return (matrices @ vectors[..., None])[..., 0]


def solve_batched(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each gene's linear system."""
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]


def multiply_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each gene's inner product."""
    return (left * right).sum(axis=-1)

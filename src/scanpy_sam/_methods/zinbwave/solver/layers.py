"""Weights and residuals of a fitted model, in double precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...._parallel import map_slices
from .counts import SparseCounts
from .likelihood import compute_gamma_terms
from .model import Model

# A bound on the linear predictors that keeps their exponentials, and products of those, finite.
_MAX_PREDICTOR = 50.0
_MIN_WEIGHT = 1e-15

Indices = tuple[np.ndarray, np.ndarray]


def _fill_entries(
    counts: SparseCounts, model: Model, compute_entries: Callable[..., np.ndarray], out: np.ndarray, indices: Indices
) -> None:
    left, right, theta = model.cells.build_left_factor(), model.genes.build_right_factor(), np.exp(model.log_theta)

    def fill_rows(rows: slice) -> None:
        mu, odds = np.exp(np.clip(left[:, rows] @ right, -_MAX_PREDICTOR, _MAX_PREDICTOR))
        log_f0 = -theta * np.log1p(mu / theta)  # of a zero from the negative binomial
        out[indices[0][rows, None], indices[1]] = compute_entries(counts[rows], mu, odds, log_f0)

    map_slices(fill_rows, len(counts), max(4, 2**15 // counts.shape[1]))


def fill_weights(counts: SparseCounts, model: Model, out: np.ndarray, indices: Indices) -> None:
    """Write the probability that each count is no dropout to the rows and columns ``indices`` of ``out``."""

    def compute_weights(y: np.ndarray, _: np.ndarray, odds: np.ndarray, log_f0: np.ndarray) -> np.ndarray:
        f0 = np.exp(log_f0)
        return np.maximum(f0 / (odds + f0), np.maximum(y > 0, _MIN_WEIGHT))

    _fill_entries(counts, model, compute_weights, out, indices)


def fill_residuals(counts: SparseCounts, model: Model, out: np.ndarray, indices: Indices) -> None:
    """Write signed roots of minus twice the log-likelihood of the model without its latent factors."""
    thetas = np.exp(model.log_theta)

    def compute_residuals(y: np.ndarray, mu: np.ndarray, odds: np.ndarray, log_f0: np.ndarray) -> np.ndarray:
        log_likelihood, positive = np.log(odds + np.exp(log_f0)), np.nonzero(y)
        count, theta = y[positive].astype(np.float64), thetas[positive[1]]
        log_likelihood[positive] = (
            compute_gamma_terms(count, theta) + log_f0[positive] - count * np.log1p(theta / mu[positive])
        )
        return np.sign(y - mu / (1 + odds)) * np.sqrt(2 * np.maximum(np.log1p(odds) - log_likelihood, 0))

    cells = replace(model.cells, latent=np.zeros_like(model.cells.latent))
    _fill_entries(counts, replace(model, cells=cells), compute_residuals, out, indices)

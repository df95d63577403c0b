"""Deviance residuals of a negative binomial regression for each gene: the first pass of RUVr."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import sparse
from scipy.interpolate import CubicSpline

from ...._numerics.negative_binomial import compute_deviance_residuals, compute_log_likelihood
from ...._parallel import compile_kernel, map_slices

_LOG_DISPERSIONS = np.linspace(-7, 4, 12)
_PRIOR_DF = 10
_DISPERSION_CELLS = 1000
_BLOCK_ENTRIES = 2**17


class _Design:
    """Columns, with the products of those pairs that overlap; among indicators, few do."""

    def __init__(self, columns: np.ndarray) -> None:
        self.columns = columns
        stored = sparse.csc_matrix(columns)
        self._pairs = sparse.triu(abs(stored).T @ abs(stored)).nonzero()
        self._products = stored[:, self._pairs[0]].multiply(stored[:, self._pairs[1]]).tocsr()

    def compute_information(self, weights: np.ndarray) -> np.ndarray:
        """Each gene's weighted cross products. The ridge keeps a group without counts solvable."""
        (first, second), width = self._pairs, self.columns.shape[1]
        out = np.zeros((len(weights), width, width))
        out[:, first, second] = out[:, second, first] = weights @ self._products
        return out + 1e-8 * np.eye(width)


def _fit_means(counts: np.ndarray, design: _Design, depth: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """Fitted means of genes × cells counts, by Newton's method with bounded steps. The design spans the intercept."""
    means = (counts.sum(axis=1, keepdims=True) + 1e-8) / depth.sum() * depth
    active = np.arange(len(counts))
    for _ in range(40):
        y, mu, phi = counts[active], means[active], dispersion[active, None]
        variance_ratio = 1 / (1 + phi * mu)
        gradient = ((y - mu) * variance_ratio) @ design.columns
        solution = np.linalg.solve(
            design.compute_information(mu * (1 + phi * y) * variance_ratio**2), gradient[:, :, None]
        )[:, :, 0]
        step = solution @ design.columns.T
        step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True))
        means[active] = mu * np.exp(step)
        active = active[(gradient * solution).sum(axis=1) > 1e-6]
        if not len(active):
            break
    return np.maximum(means, 1e-300)


@compile_kernel
def _sum_log_likelihoods(counts: np.ndarray, means: np.ndarray, theta: float) -> np.ndarray:
    out = np.zeros(counts.shape[0])
    for gene in range(counts.shape[0]):
        for cell in range(counts.shape[1]):
            out[gene] += compute_log_likelihood(counts[gene, cell], means[gene, cell], theta)
    return out


def _compute_profile_likelihood(counts: np.ndarray, design: _Design, depth: np.ndarray, genes: slice) -> np.ndarray:
    """Cox–Reid adjusted log-likelihoods, genes × dispersions."""
    y = np.ascontiguousarray(counts[:, genes].T, np.float64)
    means = _fit_means(y, design, depth, np.full(len(y), 0.5))
    return np.column_stack(
        [
            _sum_log_likelihoods(y, means, 1 / phi)
            - np.linalg.slogdet(design.compute_information(means / (1 + phi * means)))[1] / 2
            for phi in np.exp(_LOG_DISPERSIONS)
        ]
    )


def estimate_dispersions(counts: np.ndarray, design: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Each gene's dispersion, shrunk towards the common one as in edgeR, from evenly spaced cells."""
    cells = slice(None, None, -(-len(counts) // _DISPERSION_CELLS))
    counts, design, depth = counts[cells], design[cells], depth[cells]
    size = max(1, _BLOCK_ENTRIES // len(counts))
    profile = np.vstack(
        map_slices(
            partial(_compute_profile_likelihood, counts, _Design(design), depth),
            counts.shape[1],
            size,
            label="Dispersions",
        )
    )
    profile += profile.mean(axis=0) * _PRIOR_DF / max(1, len(design) - design.shape[1])
    fine_grid = np.linspace(_LOG_DISPERSIONS[0], _LOG_DISPERSIONS[-1], 441)
    return np.exp(fine_grid[CubicSpline(_LOG_DISPERSIONS, profile, axis=1)(fine_grid).argmax(axis=1)])


def replace_by_residuals(counts: np.ndarray, design: np.ndarray, depth: np.ndarray) -> None:
    """Overwrite cells × genes counts with their residuals, given a full-rank design and positive depths."""
    dispersion, model = estimate_dispersions(counts, design, depth), _Design(design)

    def fill_residuals(genes: slice) -> None:
        y = np.ascontiguousarray(counts[:, genes].T, np.float64)
        counts[:, genes] = compute_deviance_residuals(
            y.T, _fit_means(y, model, depth, dispersion[genes]).T, 1 / dispersion[genes]
        )

    map_slices(fill_residuals, counts.shape[1], max(4, _BLOCK_ENTRIES // len(counts)), label="Residuals")

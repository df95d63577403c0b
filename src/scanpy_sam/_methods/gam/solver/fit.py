"""Fitting one penalised spline per curve to every gene, with one smoothing parameter per gene."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import partial
from typing import Literal

import numpy as np

from ...._matrix import Matrix
from .blocks import Entries, GeneSummary, Pooled, map_genes
from .design import Design
from .families import Gaussian, LikelihoodDerivatives, NegativeBinomial
from .newton import maximize_penalized_likelihood, multiply_batched, multiply_rows, solve_batched
from .smoothness import Spectrum

Family = Literal["nb", "gaussian"]
Smoothing = Literal["reml", "gcv", "none"]

STATUSES = ("fitted", "not_converged", "nearly_empty", "skipped")
FITTED, NOT_CONVERGED, NEARLY_EMPTY, SKIPPED = range(4)

#: The precision of a vague prior. It keeps the fit finite where a gene is off, or a curve has no cells.
RIDGE = {"nb": 1e-2, "gaussian": 1e-7}
#: The smoothing parameter is fixed after this iteration, so that a gene which oscillates between two values converges.
_LAST_SMOOTHING_ITERATION = 15
_MAX_DISPERSION = 1e4


@dataclass(frozen=True)
class Fits:
    """One row for each gene. Trends are on the scale of the link, for a size factor of 1 and average covariates."""

    #: Genes × curves × knots: each curve's values at the knots.
    values: np.ndarray
    #: Genes × curves × knots × knots: their posterior covariance.
    covariance: np.ndarray
    smoothing: np.ndarray
    #: 1 / theta, or the residual variance.
    dispersion: np.ndarray
    edf: np.ndarray
    status: np.ndarray


@dataclass(frozen=True)
class _Solution:
    coefficients: np.ndarray
    information: np.ndarray
    smoothing: np.ndarray
    dispersion: np.ndarray
    converged: np.ndarray


def fit_genes(
    matrix: Matrix,
    genes: np.ndarray,
    gene_summary: GeneSummary,
    design: Design,
    family: Family,
    smoothing: Smoothing,
    min_cells: int,
) -> Fits:
    """Fit ``genes``. Those that vary in fewer than ``min_cells`` cells get a flat trend."""
    fit_block = partial(_fit_block, design, family, smoothing, min_cells)
    parts = map_genes(fit_block, matrix, genes, gene_summary, len(design.count), "Fitting")
    return Fits(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Fits)))


def build_penalty_matrices(design: Design, family: Family, smoothing: np.ndarray) -> np.ndarray:
    """Each gene's penalty matrix."""
    return RIDGE[family] * design.ridge + smoothing[:, None, None] * np.diag(design.penalty)


def has_enough_cells(y: Pooled, family: Family, min_cells: int) -> np.ndarray:
    """Which genes are detected in enough cells. Scaled logarithms have their zeros at their lowest value."""
    return (y.detected if family == "nb" else y.n_above_minimum) >= min_cells


def _fit_block(
    design: Design, family: Family, smoothing: Smoothing, min_cells: int, entries: Entries, genes: np.ndarray
) -> Fits:
    y = Pooled.from_entries(entries, design)
    usable, total = has_enough_cells(y, family, min_cells), y.sums.sum(axis=1)
    level = np.log(np.maximum(total, 1e-3) / (design.count @ design.size)) if family == "nb" else total / design.n_cells
    shape = (len(genes), design.n_curves, len(design.knots))
    out = Fits(
        level[:, None, None] + np.zeros(shape),
        np.zeros((*shape, shape[-1]), np.float32),
        smoothing=np.zeros(len(genes)),
        dispersion=np.zeros(len(genes)),
        edf=np.zeros(len(genes)),
        status=np.full(len(genes), NEARLY_EMPTY),
    )
    if not usable.any():
        return out
    solver = _fit_negative_binomial if family == "nb" else _fit_gaussian
    solution = solver(design, y.select_genes(usable), smoothing)
    covariance = np.linalg.inv(solution.information + build_penalty_matrices(design, family, solution.smoothing))
    out.edf[usable] = (covariance * solution.information).sum(axis=(1, 2))
    if family == "gaussian":
        covariance *= solution.dispersion[:, None, None]
    for curve in range(design.n_curves):
        at_knots = design.build_rows(curve, design.knots)
        out.values[usable, curve] = solution.coefficients @ at_knots.T
        out.covariance[usable, curve] = at_knots @ covariance @ at_knots.T
    out.smoothing[usable], out.dispersion[usable] = solution.smoothing, solution.dispersion
    out.status[usable] = np.where(solution.converged, FITTED, NOT_CONVERGED)
    return out


def _fit_gaussian(design: Design, y: Pooled, method: Smoothing) -> _Solution:
    data, n_genes, n_cells = Gaussian(design, y), len(y.sums), design.n_cells
    spectrum = Spectrum.from_system((data.gram + RIDGE["gaussian"] * design.ridge)[None], data.cross, design.penalty)
    criterion = partial(
        spectrum.compute_gcv if method == "gcv" else spectrum.compute_gaussian_reml, squares=data.squares
    )
    smoothing = (
        np.zeros(n_genes) if method == "none" else spectrum.minimize_criterion(partial(criterion, n_cells=n_cells))
    )
    centered = solve_batched(data.gram + build_penalty_matrices(design, "gaussian", smoothing), data.cross)
    residual_df = np.maximum(n_cells - spectrum.compute_edf(smoothing[:, None]), 1)
    variance = (spectrum.compute_residual(smoothing[:, None], data.squares) / residual_df)[:, 0]
    information = np.broadcast_to(data.gram, (n_genes, *data.gram.shape))
    return _Solution(
        centered + np.outer(data.level, design.flat), information, smoothing, variance, np.ones(n_genes, bool)
    )


def _fit_negative_binomial(design: Design, y: Pooled, method: Smoothing) -> _Solution:
    data = NegativeBinomial(design, y)
    problem = _Reml(data, smooth=method != "none")
    x, _, converged = maximize_penalized_likelihood(problem, problem.get_initial_parameters(), 5e-4)
    theta = problem.get_theta(np.arange(len(x)), x)
    information = data.compute_score_variance(x[:, :-1], theta).expected
    return _Solution(x[:, :-1], information, problem.smoothing, 1 / theta, converged)


class _Reml:
    """Coefficients, dispersion and smoothness together; the last two maximise the restricted likelihood.

    The last parameter is ``log(1 + mean count / theta)``, in which the likelihood is near quadratic from the
    Poisson limit up.
    """

    def __init__(self, data: NegativeBinomial, *, smooth: bool) -> None:
        self._data, self._smooth = data, smooth
        self._ridge, self._penalty = RIDGE["nb"] * data.design.ridge, data.design.penalty
        self._mean_count = np.maximum(data.y.sums.sum(axis=1) / data.design.n_cells, 1)
        self.smoothing = np.zeros(len(data.level))
        # The slope in log(theta) of half the log determinant, which is what REML adds to the likelihood.
        self._restriction = np.zeros(len(data.level))

    def get_initial_parameters(self) -> np.ndarray:
        """Flat trends, and dispersions from their moments."""
        y, design, rate = self._data.y, self._data.design, np.exp(self._data.level)
        excess = y.scatter.sum(axis=1) + y.sums**2 @ (1 / design.count) - y.sums.sum(axis=1)
        dispersion = np.clip(excess / (rate**2 * (design.count @ design.size**2)) - 1, 0.02, 3)
        return np.column_stack([np.outer(self._data.level, design.flat), np.log1p(dispersion * self._mean_count)])

    def get_theta(self, genes: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._mean_count[genes] / np.expm1(x[:, -1])

    def evaluate_likelihood(self, genes: np.ndarray, x: np.ndarray) -> LikelihoodDerivatives:
        return self._data.evaluate_likelihood(genes, x[:, :-1], self.get_theta(genes, x), with_count_terms=True)

    def compute_penalty(self, genes: np.ndarray, x: np.ndarray) -> np.ndarray:
        beta = x[:, :-1]
        penalty = multiply_rows(beta @ self._ridge, beta) + self.smoothing[genes] * (beta**2 @ self._penalty)
        # Linear in the parameter, since log(theta) has no bound at the Poisson limit.
        return penalty / 2 + self._restriction[genes] * x[:, -1]

    def propose_step(
        self, genes: np.ndarray, x: np.ndarray, derivatives: LikelihoodDerivatives, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]:
        beta, information = x[:, :-1], derivatives.information + self._ridge
        target = multiply_batched(derivatives.information, beta) + derivatives.score
        edf = np.full(len(genes), float(beta.shape[1]))
        if self._smooth:
            spectrum = Spectrum.from_system(information, target, self._penalty)
            if iteration <= _LAST_SMOOTHING_ITERATION:
                self.smoothing[genes] = spectrum.minimize_criterion(spectrum.compute_reml)
            edf = spectrum.compute_edf(self.smoothing[genes, None])[:, 0]
        information += self.smoothing[genes, None, None] * np.diag(self._penalty)
        step = solve_batched(information, target) - beta
        shift, gain = self._compute_dispersion_step(genes, x[:, -1], derivatives, edf)
        shift *= min(1, _LAST_SMOOTHING_ITERATION / 2 / max(iteration, 1))  # with few cells, full steps can oscillate
        return np.column_stack([step, shift]), gain + multiply_rows(multiply_batched(information, step), step) / 2

    def _compute_dispersion_step(
        self, genes: np.ndarray, x: np.ndarray, derivatives: LikelihoodDerivatives, edf: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        first, second, weight_slope = derivatives.dispersion.T
        rate = 1 / np.expm1(-x)  # the derivative of log(theta) in x
        self._restriction[genes] = edf / 2 * weight_slope * rate
        slope = first * rate - self._restriction[genes]
        curvature = -(second * rate**2 + first * rate * (1 + rate))
        step = slope / np.maximum(curvature, np.abs(slope) + 1e-12)
        step = np.clip(x + step, 1e-4, np.log1p(_MAX_DISPERSION * self._mean_count[genes])) - x
        return step, slope * step / 2

"""Penalised likelihood-ratio tests.

Wald tests on the fitted trends would need no second look at the data. But they lose all power where a gene is off,
since its logarithm then has a huge variance, and their degrees of freedom are unknown once smoothness is estimated.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._matrix import Matrix
from ...._numerics.splines import find_smoothing_for_df
from .blocks import Entries, GeneSummary, Pooled, map_genes
from .design import Design
from .families import Gaussian, LikelihoodDerivatives, NegativeBinomial, ScoreVariance, compute_unit_gram
from .fit import RIDGE, Family, Fits, build_penalty_matrices, has_enough_cells
from .hypotheses import Hypothesis
from .newton import maximize_penalized_likelihood, multiply_batched, multiply_rows, solve_batched
from .tails import compute_log_tail_probability

#: The prior precision of a bend or a difference in log counts. It matters only where a gene has very few counts,
#: and there it keeps a spline from diving and resurfacing at will.
_SHAPE_PRECISION = 1.0
#: Residuals of the null hold the signal too. They may make the variance this many times that of the alternative's.
_MAX_INFLATION = 4.0
#: Few cells decide a test of points, so their counts must give at least this fraction of the variance in all cells.
_MIN_SCALE = 0.8
#: The predicted gain of the last step is added, so the error is far below this.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Fitted:
    """What the tests need of the fit, for every gene of the matrix."""

    family: Family
    smoothing: np.ndarray
    dispersion: np.ndarray
    min_cells: int

    @classmethod
    def from_fits(cls, fits: Fits, genes: np.ndarray, n_genes: int, family: Family, min_cells: int) -> Fitted:
        """From the ``fits`` of ``genes``; the other genes get 0."""
        parameters = np.zeros((2, n_genes))
        parameters[:, genes] = fits.smoothing, fits.dispersion
        return cls(family, parameters[0], parameters[1], min_cells)


@dataclass(frozen=True)
class Results:
    """Genes × hypotheses."""

    statistic: np.ndarray
    df: np.ndarray
    log_p: np.ndarray
    tested: np.ndarray


def run_tests(
    matrix: Matrix, genes: np.ndarray, gene_summary: GeneSummary, fitted: Fitted, hypotheses: list[Hypothesis]
) -> Results:
    """Test ``genes``."""
    hypothesis_list = [(hypothesis, _build_shape_penalty(hypothesis)) for hypothesis in hypotheses]

    def process_block(entries: Entries, gene_indices: np.ndarray) -> np.ndarray:
        return np.stack(
            [
                _run_test(h, shape, fitted, Pooled.from_entries(entries, h.design), gene_indices)
                for h, shape in hypothesis_list
            ],
            -1,
        )

    n_pools = max(len(hypothesis.design.count) for hypothesis in hypotheses)
    statistic, df, log_p, tested = np.hstack(map_genes(process_block, matrix, genes, gene_summary, n_pools, "Testing"))
    return Results(statistic, df, log_p, tested > 0)


def compute_null_means(design: Design, y: Pooled, fitted: Fitted, genes: np.ndarray, n_omitted: int) -> np.ndarray:
    """Genes × pools: the fitted mean of one cell, without the effects of the last ``n_omitted`` covariates."""
    family, dispersion = fitted.family, fitted.dispersion[genes]
    penalty = build_penalty_matrices(design, family, fitted.smoothing[genes])
    if family == "gaussian":
        data = Gaussian(design, y)
        coefficients = solve_batched(data.gram + penalty, data.cross) + np.outer(data.level, design.flat)
    else:
        counts = NegativeBinomial(design, y)
        problem = _Refit(counts, 1 / dispersion, penalty, None)
        coefficients = maximize_penalized_likelihood(problem, np.outer(counts.level, design.flat), _TOLERANCE)[0]
    coefficients[:, design.width - n_omitted :] = 0
    predictor = np.hstack([coefficients[:, tile.columns] @ tile.values[:, :-2].T for tile in design.tiles])
    return predictor if family == "gaussian" else np.exp(predictor) * design.size


def _build_shape_penalty(hypothesis: Hypothesis) -> np.ndarray:
    """The roughness of what is tested, scaled for cells of weight 1. It does not look at the data."""
    design, n_knots = hypothesis.design, len(hypothesis.design.knots)
    if hypothesis.shape_df is None:
        return np.zeros((design.width, design.width))
    blocks = compute_unit_gram(design)[: design.n_spline, : design.n_spline].reshape((design.n_curves, n_knots) * 2)
    gram = np.einsum("ckcl->kl", blocks)
    amount = find_smoothing_for_df(gram / design.n_curves, np.diag(design.roughness), hypothesis.shape_df)
    return amount * (hypothesis.projection * design.penalty) @ hypothesis.projection


def _run_test(hypothesis: Hypothesis, shape: np.ndarray, fitted: Fitted, y: Pooled, genes: np.ndarray) -> np.ndarray:
    """Rows: the statistic, its degrees of freedom, log p, and whether the gene could be tested."""
    out = np.zeros((4, len(genes)))
    usable = has_enough_cells(y, fitted.family, fitted.min_cells) & (fitted.dispersion[genes] > 0)
    if not usable.any():
        return out
    y, genes, design = y.select_genes(usable), genes[usable], hypothesis.design
    penalty = _build_penalty(hypothesis, shape, fitted, genes, y.sums.sum(axis=1) / design.n_cells)
    # Tests of points also use the gene's smoothing parameter, so that a smooth trend is estimated from all its cells.
    roughness = (hypothesis.projection * design.penalty) @ hypothesis.projection
    adaptive_penalty = hypothesis.is_pointwise * fitted.smoothing[genes, None, None] * roughness
    penalty += adaptive_penalty
    if fitted.family == "gaussian":
        ratio, null, full = _compute_gaussian_ratio(Gaussian(design, y), hypothesis.free, penalty)
    else:
        theta = 1 / fitted.dispersion[genes]
        ratio, null, full = _compute_count_ratio(NegativeBinomial(design, y), theta, hypothesis.free, penalty)
    scale, weights = _estimate_null_distribution(hypothesis, penalty, adaptive_penalty, null, full)
    if fitted.family == "nb" and hypothesis.is_pointwise:
        flat = design.flat
        overall = (flat @ full.observed @ flat + 1e-100) / (flat @ full.expected @ flat + 1e-100)
        scale = np.maximum(scale, _MIN_SCALE * np.minimum(overall, 1))
    residual_df = np.full(len(genes), max(design.n_cells - len(hypothesis.free), 1.0))
    statistic = np.maximum(ratio, 0) / scale * residual_df / design.n_cells
    out[:, usable] = (
        statistic,
        weights.sum(axis=1),
        compute_log_tail_probability(statistic, weights, residual_df),
        np.ones(len(genes)),
    )
    return out


def _build_penalty(
    hypothesis: Hypothesis, shape: np.ndarray, fitted: Fitted, genes: np.ndarray, mean: np.ndarray
) -> np.ndarray:
    """The part of each gene's penalty matrix that does not depend on its trend."""
    design = hypothesis.design
    projection, is_count = hypothesis.projection, fitted.family == "nb"
    weight = 1 / (1 / mean + fitted.dispersion[genes]) if is_count else np.ones(len(genes))
    penalty = RIDGE[fitted.family] * design.ridge + weight[:, None, None] * shape
    if is_count:
        penalty += (
            _SHAPE_PRECISION
            * (projection * (design.penalty > 0) if hypothesis.is_pointwise else projection)
            @ projection
        )
    return penalty


def _estimate_null_distribution(
    hypothesis: Hypothesis, penalty: np.ndarray, adaptive_penalty: np.ndarray, null: ScoreVariance, full: ScoreVariance
) -> tuple[np.ndarray, np.ndarray]:
    """Under the null, the ratio is ``scale * sum(weights * chi2(1))``.

    The scale comes from the residuals of the cells that decide the test (Rao and Scott 1981), so it holds where the
    model's variance is wrong: for outliers, excess zeros, and logarithms whose spread follows their mean.
    """
    # The ratio is the squared length of `whiten @ score`.
    estimate = np.linalg.solve(null.expected + penalty, hypothesis.tested.T[None]).swapaxes(1, 2)
    whiten = np.linalg.solve(np.linalg.cholesky(estimate @ hypothesis.tested.T), estimate)
    leverage = whiten.swapaxes(1, 2) @ whiten
    scale, bound = (
        ((leverage * variance.observed).sum(axis=(1, 2)) + 1e-100)
        / ((leverage * variance.expected).sum(axis=(1, 2)) + 1e-100)
        for variance in (null, full)
    )
    # The mean of two estimates of the variance of the score. The Bayesian one, expected + adaptive_penalty, is
    # conservative; the empirical one ignores that the smoothing parameter was estimated, and is liberal.
    variance = (null.expected + null.observed / scale[:, None, None] + adaptive_penalty) / 2
    weights = np.linalg.eigvalsh(whiten @ variance @ whiten.swapaxes(1, 2))
    return np.minimum(scale, _MAX_INFLATION * bound), weights


def _solve_restricted(information: np.ndarray, target: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Solve within the span of the rows of ``free``."""
    return solve_batched(free @ information @ free.T, target @ free.T) @ free


def _compute_gaussian_ratio(
    data: Gaussian, free: np.ndarray, penalty: np.ndarray
) -> tuple[np.ndarray, ScoreVariance, ScoreVariance]:
    null = _solve_restricted(data.gram + penalty, data.cross, free)
    full = solve_batched(data.gram + penalty, data.cross)
    return multiply_rows(full - null, data.cross), data.compute_score_variance(null), data.compute_score_variance(full)


def _compute_count_ratio(
    data: NegativeBinomial, theta: np.ndarray, free: np.ndarray, penalty: np.ndarray
) -> tuple[np.ndarray, ScoreVariance, ScoreVariance]:
    null, low, _ = maximize_penalized_likelihood(
        _Refit(data, theta, penalty, free), np.outer(data.level, data.design.flat), _TOLERANCE
    )
    full, high, _ = maximize_penalized_likelihood(_Refit(data, theta, penalty, None), null, _TOLERANCE)
    return 2 * (high - low), data.compute_score_variance(null, theta), data.compute_score_variance(full, theta)


@dataclass(frozen=True)
class _Refit:
    """The coefficients alone, within the span of ``free`` if there is one."""

    data: NegativeBinomial
    theta: np.ndarray
    penalty: np.ndarray
    free: np.ndarray | None

    def evaluate_likelihood(self, genes: np.ndarray, x: np.ndarray) -> LikelihoodDerivatives:
        return self.data.evaluate_likelihood(genes, x, self.theta[genes])

    def compute_penalty(self, genes: np.ndarray, x: np.ndarray) -> np.ndarray:
        return multiply_rows(multiply_batched(self.penalty[genes], x), x) / 2

    def propose_step(
        self, genes: np.ndarray, x: np.ndarray, derivatives: LikelihoodDerivatives, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]:
        penalty = self.penalty[genes]
        information, score = derivatives.information + penalty, derivatives.score - multiply_batched(penalty, x)
        step = (
            solve_batched(information, score) if self.free is None else _solve_restricted(information, score, self.free)
        )
        return step, multiply_rows(step, score) / 2

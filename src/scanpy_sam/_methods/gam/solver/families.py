"""The likelihood of a block of genes, and its derivatives. Each call is one pass over the pools."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from ...._numerics.negative_binomial import compute_log_rising_factorial, compute_polygamma_differences
from ...._parallel import compile_kernel
from .blocks import Pooled
from .design import Design, Tile


@dataclass(frozen=True)
class LikelihoodDerivatives:
    """For each gene: the log-likelihood, its gradient and minus its Hessian in the coefficients."""

    value: np.ndarray
    score: np.ndarray
    information: np.ndarray
    #: Genes × 3: the first two derivatives in log(theta), and that of the logarithm of a typical cell's weight.
    dispersion: np.ndarray

    def __getitem__(self, genes: np.ndarray) -> LikelihoodDerivatives:
        return LikelihoodDerivatives(*(getattr(self, field.name)[genes] for field in fields(self)))


@dataclass(frozen=True)
class ScoreVariance:
    """For each gene: the variance of the score as the model expects it, and as the residuals show it."""

    expected: np.ndarray
    observed: np.ndarray


class _Gram:
    """Sums over pools of ``weight * outer(x, x)``, for every gene."""

    def __init__(self, n_genes: int, width: int) -> None:
        self._upper, self._width = np.zeros((width * width, n_genes)), width

    def add_tile(self, tile: Tile, weights: np.ndarray) -> None:
        self._upper[tile.pairs] += (weights @ tile.products).T

    def to_array(self) -> np.ndarray:
        index = np.arange(self._width**2).reshape(self._width, -1)
        return np.ascontiguousarray(self._upper[np.minimum(index, index.T)].transpose(2, 0, 1))


def compute_unit_gram(design: Design) -> np.ndarray:
    """``X.T @ X`` over the cells."""
    gram = _Gram(1, design.width)
    for tile in design.tiles:
        gram.add_tile(tile, design.count[None, tile.pools])
    return gram.to_array()[0]


def _compute_cross_products(design: Design, y: np.ndarray) -> np.ndarray:
    out = np.zeros((len(y), design.width))
    for tile in design.tiles:
        out[:, tile.columns] += y[:, tile.pools] @ tile.values[:, :-2]
    return out


class Gaussian:
    """Least squares, with the variance taken as 1."""

    def __init__(self, design: Design, y: Pooled) -> None:
        self.design, self.level = design, y.sums.sum(axis=1) / design.n_cells
        self._centered, self._scatter = y.sums / design.count - self.level[:, None], y.scatter
        self.gram = compute_unit_gram(design)
        #: ``X.T @ y`` and ``y @ y`` of the centred values.
        self.cross = _compute_cross_products(design, self._centered * design.count)
        self.squares = y.scatter.sum(axis=1) + self._centered**2 @ design.count

    def compute_score_variance(self, centered_coefficients: np.ndarray) -> ScoreVariance:
        """The variance of the score."""
        observed = _Gram(len(self.level), self.design.width)
        for tile in self.design.tiles:
            residuals = self._centered[:, tile.pools] - centered_coefficients[:, tile.columns] @ tile.values[:, :-2].T
            observed.add_tile(tile, residuals**2 * self.design.count[tile.pools] + self._scatter[:, tile.pools])
        total = observed.to_array()
        return ScoreVariance(np.broadcast_to(self.gram, total.shape), total)


@compile_kernel(fastmath=True)
def _accumulate_pool_terms(
    y: np.ndarray,
    genes: np.ndarray,
    first: int,
    count: np.ndarray,
    theta: np.ndarray,
    ratio: np.ndarray,
    logs: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Turn ``ratio`` = mu / theta into each pool's score and ``logs`` = log1p(ratio) into its weight, and sum terms."""
    for g in range(len(genes)):
        counts, scores, weights, shape = y[genes[g], first:], ratio[g], logs[g], theta[g]
        loss = slope = curvature = total = shift = 0.0
        for i in range(len(scores)):
            size = count[i] * shape
            mu, shrinkage = scores[i] * size, 1.0 / (1.0 + scores[i])
            score, weight = (counts[i] - mu) * shrinkage, (counts[i] + size) * shrinkage * scores[i] * shrinkage
            loss += (counts[i] + size) * weights[i]
            slope += size * weights[i] + score
            curvature += (mu + score) * shrinkage
            total += weight
            shift += mu * shrinkage * (1.0 - shrinkage)
            scores[i], weights[i] = score, weight
        sums[g, 0] += loss
        sums[g, 1] -= slope
        sums[g, 2] += curvature
        sums[g, 3] += total
        sums[g, 4] += shift


@compile_kernel(fastmath=True)
def _compute_score_variances(
    y: np.ndarray,
    scatter: np.ndarray,
    first: int,
    count: np.ndarray,
    theta: np.ndarray,
    ratio: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Turn ``ratio`` = mu / theta into each pool's expected sum of squared scores, and fill in the observed one."""
    for g in range(len(theta)):
        counts, within, expected, observed, shape = y[g, first:], scatter[g, first:], ratio[g], squares[g], theta[g]
        for i in range(len(count)):
            mu, shrinkage = expected[i] * shape * count[i], 1.0 / (1.0 + expected[i])
            residual = counts[i] - mu
            expected[i], observed[i] = (
                mu * shrinkage,
                (residual * residual / count[i] + within[i]) * shrinkage * shrinkage,
            )


@compile_kernel
def _accumulate_count_terms(bounds: np.ndarray, value_counts: np.ndarray, theta: np.ndarray, out: np.ndarray) -> None:
    """Sum the terms that depend on the count and theta alone, over each gene's ``value_counts``."""
    for g in range(len(theta)):
        for k in range(bounds[g, 0], bounds[g, 1]):
            value, repeats = value_counts[k, 0], value_counts[k, 1]
            digamma, trigamma = compute_polygamma_differences(value, theta[g])
            out[g, 0] += repeats * compute_log_rising_factorial(value, theta[g])
            out[g, 1] += repeats * theta[g] * digamma
            out[g, 2] += repeats * theta[g] * theta[g] * trigamma


class NegativeBinomial:
    """Counts, with a log link and the size factors as offsets."""

    def __init__(self, design: Design, y: Pooled) -> None:
        self.design, self.y = design, y
        self.level = np.log(y.sums.sum(axis=1) / (design.count @ design.size))
        self._cross = _compute_cross_products(design, y.sums)

    def evaluate_likelihood(
        self, genes: np.ndarray, coefficients: np.ndarray, theta: np.ndarray, *, with_count_terms: bool = False
    ) -> LikelihoodDerivatives:
        """The likelihood of some of the genes. Terms that matter only when theta varies need ``with_count_terms``."""
        score, sums = np.zeros_like(coefficients), np.zeros((len(genes), 5))
        information = _Gram(len(genes), self.design.width)
        for tile in self.design.tiles:
            ratio = self._compute_mean_ratio(tile, coefficients, theta)
            logs = np.log1p(ratio)
            _accumulate_pool_terms(
                self.y.sums, genes, tile.pools.start, self.design.count[tile.pools], theta, ratio, logs, sums
            )
            score[:, tile.columns] += ratio @ tile.values[:, :-2]
            information.add_tile(tile, logs)
        counted = np.zeros((len(genes), 3))
        if with_count_terms:
            _accumulate_count_terms(self.y.bounds[genes], self.y.value_counts, theta, counted)
        value = np.einsum("gp,gp->g", self._cross[genes], coefficients) - sums[:, 0] + counted[:, 0]
        slope = counted[:, 1] + sums[:, 1]
        dispersion = np.column_stack([slope, slope + counted[:, 2] + sums[:, 2], sums[:, 4] / sums[:, 3]])
        return LikelihoodDerivatives(value, score, information.to_array(), dispersion)

    def compute_score_variance(self, coefficients: np.ndarray, theta: np.ndarray) -> ScoreVariance:
        """The variance of the score, for all genes."""
        expected, observed = _Gram(len(theta), self.design.width), _Gram(len(theta), self.design.width)
        for tile in self.design.tiles:
            ratio, count = self._compute_mean_ratio(tile, coefficients, theta), self.design.count[tile.pools]
            squares = np.empty_like(ratio)
            _compute_score_variances(self.y.sums, self.y.scatter, tile.pools.start, count, theta, ratio, squares)
            expected.add_tile(tile, ratio)
            observed.add_tile(tile, squares)
        return ScoreVariance(expected.to_array(), observed.to_array())

    @staticmethod
    def _compute_mean_ratio(tile: Tile, coefficients: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The mean over theta. NumPy's ``exp`` and ``log1p`` are vectorised, and those inside a kernel are not."""
        out = np.column_stack([coefficients[:, tile.columns], np.ones(len(theta)), -np.log(theta)]) @ tile.values.T
        return np.exp(out, out=out)

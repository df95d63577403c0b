"""A moderated score test between groups of cells that holds its error rate on sparse data of unequal depth.

The variance and the skewness of a gene are estimated under the null hypothesis, from the groups in the contrast only.
Each side's mean is then scored by its deviance under the shifted, scaled Poisson distribution with those moments. For
normal data the result is the moderated t test, and for Poisson counts it is the likelihood ratio test.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import erfc, stdtr

from ..arithmetic import divide_or_zero
from .counts import compute_poisson_variance
from .fit import NEGLIGIBLE
from .lookup import LookupTable
from .moderation import moderate_variances
from .power_sums import PowerSums, Scale
from .sums import Design

#: A prior of more degrees of freedom would add almost no power, and would let the error of its trend outweigh the data.
_MAX_PRIOR_DF = 30.0
_N_PRIOR_KNOTS = 64
#: From here on, the relative error of the approximation is about 0.1% at p = 1e-10.
_MIN_APPROXIMATE_DF = 200


def compute_skewed_deviance(z: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """The deviance of standardized values ``z`` under a shifted, scaled Poisson distribution of this ``skewness``."""
    excess = np.maximum(z * skewness, -1 + 1e-12)  # relative to the Poisson mean
    excess[np.abs(excess) < 1e-4] = 1e-4  # where the factor below is 1, and would be lost to cancellation
    return 2 * z**2 * ((1 + excess) * np.log(1 + excess) - excess) / excess**2


def compute_two_sided_pvalues(scores: np.ndarray, df: float) -> np.ndarray:
    """P-values of t statistics. For a large ``df``, Wallace's normal approximation is several times faster."""
    if df < _MIN_APPROXIMATE_DF:
        return 2 * stdtr(df, -np.abs(scores))
    return erfc(np.sqrt((df - 0.5) / 2 * np.log(1 + scores**2 / df)))


@dataclass(frozen=True)
class Comparison:
    """For each gene: the covariate-adjusted means of the two sides, and the t statistic with its degrees of freedom."""

    means: np.ndarray
    scores: np.ndarray
    df: float


@dataclass(frozen=True)
class ScoreTest:
    """The statistics of one response. Covariates are scaled to unit variance, and centered within groups."""

    scale: Scale
    sizes: np.ndarray
    powers: np.ndarray  # 3 × groups × genes
    centers: np.ndarray  # groups × covariates: their means
    grams: np.ndarray  # groups × covariates × covariates
    products: np.ndarray  # groups × covariates × genes
    count_units: np.ndarray  # groups: the response to one count, to which sampling variance is proportional
    prior_df: float
    prior: LookupTable  # the prior variance as a function of the mean, or with has_log_trend of its logarithm
    has_log_trend: bool

    @classmethod
    def from_sums(cls, sums: PowerSums, design: Design, genes: np.ndarray, count_units: np.ndarray) -> ScoreTest:
        """Select ``genes``, and fit the prior of their variances."""
        sizes, powers = design.sizes.astype(np.float64), sums.powers[..., genes]
        scales = divide_or_zero(1.0, design.covariates[design.codes >= 0].std(axis=0))
        covariates, centers = design.covariates * scales, design.sum_covariates(design.codes) * scales / sizes[:, None]
        deviations = (covariates[design.codes == group] - center for group, center in enumerate(centers))
        grams = np.array([deviation.T @ deviation for deviation in deviations])
        products = sums.products[..., genes] * scales[:, None] - centers[:, :, None] * powers[0][:, None]
        whitening, is_estimable = _compute_whitening(grams.sum(axis=0), sizes.sum())
        explained = ((whitening[:, is_estimable].T @ products.sum(axis=0)) ** 2).sum(axis=0)
        variances = np.maximum(sums.moments.squares[:, genes].sum(axis=0) - explained, 0) / design.residual_df
        means = powers[0].sum(axis=0) / sizes.sum()
        has_log_trend = bool(means.min() > 0)
        trend = np.log(means) if has_log_trend else means
        prior = moderate_variances(variances, design.residual_df, trend=trend, max_prior_df=_MAX_PRIOR_DF)
        order, grid = np.argsort(trend), np.linspace(trend.min(), trend.max() + 1e-6, _N_PRIOR_KNOTS)
        curve = LookupTable(grid[0], grid[-1], np.interp(grid, trend[order], prior.prior_variance[order]))
        return cls(
            sums.scale, sizes, powers, centers, grams, products, count_units, prior.prior_df, curve, has_log_trend
        )

    def compare_sides(self, contrast: np.ndarray) -> Comparison:
        """Test the pooled cells of the groups with positive coefficients against those with negative ones."""
        groups = slice(None) if contrast.all() else np.flatnonzero(contrast)
        sides = np.array([contrast[groups] > 0, contrast[groups] < 0], np.float64)
        sizes, powers = sides @ self.sizes[groups], sides @ self.powers[:, groups]
        weights = sides * self.sizes[groups] / sizes[:, None]
        whitening, effects, n_slopes = self._fit_slopes(groups)
        imbalance = (weights @ self.centers[groups] - self._get_center(groups)) @ whitening
        means = powers[0] / sizes[:, None] - imbalance @ effects
        difference, slope_variance = means[0] - means[1], np.sum((imbalance[0] - imbalance[1]) ** 2)
        between = difference**2 / (np.sum(1 / sizes) + slope_variance)
        residual = _compute_residual(powers, sizes, effects)
        null = self._fit_null(powers, sizes, weights @ self.count_units[groups], residual + between, n_slopes)
        errors = (1 / sizes) @ null.variances
        pearson, deviance = null.compute_deviances(
            means, sizes, divide_or_zero(errors, errors + slope_variance * null.variance)
        )
        scores = np.sign(difference) * np.sqrt(deviance * null.compute_f_factor(between, pearson, deviance, 1))
        return Comparison(means, scores, max(null.df - 1, 1))

    def compare_all(self) -> Comparison:
        """The F test that all groups have one mean; ``means`` has a row for each group."""
        sizes, df_between = self.sizes, len(self.sizes) - 1
        whitening, effects, n_slopes = self._fit_slopes(slice(None))
        imbalance = (self.centers - self._get_center(slice(None))) @ whitening
        means = self.powers[0] / sizes[:, None] - imbalance @ effects
        deviations = means - sizes @ means / sizes.sum()
        unadjusted = sizes @ deviations**2
        # The Wald sum of squares, by the Woodbury identity: the slopes' error is common to all adjusted means.
        weighted = imbalance.T * sizes
        projections = weighted @ deviations
        solved = np.linalg.solve(np.eye(len(weighted)) + weighted @ imbalance, projections)
        between = np.maximum(unadjusted - (projections * solved).sum(axis=0), 0)
        residual = _compute_residual(self.powers, sizes, effects)
        null = self._fit_null(self.powers, sizes, self.count_units, residual + between, n_slopes)
        pearson, deviance = null.compute_deviances(means, sizes, divide_or_zero(between, unadjusted))
        scores = deviance / df_between * null.compute_f_factor(between, pearson, deviance, df_between)
        return Comparison(means, scores, max(null.df - df_between, 1))

    def _get_center(self, groups: slice | np.ndarray) -> np.ndarray:
        return self.sizes[groups] @ self.centers[groups] / self.sizes[groups].sum()

    def _fit_slopes(self, groups: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Regress within ``groups``: the whitening of the covariates, the whitened slopes, and their rank."""
        whitening, is_estimable = _compute_whitening(self.grams[groups].sum(axis=0), self.sizes.sum())
        return whitening, (whitening * is_estimable).T @ self.products[groups].sum(axis=0), int(is_estimable.sum())

    def _fit_null(
        self, powers: np.ndarray, sizes: np.ndarray, count_units: np.ndarray, squares: np.ndarray, n_slopes: int
    ) -> _NullFit:
        """From each side's ``powers``, and the covariate-adjusted sum of ``squares`` about the pooled mean."""
        mean, second, third = powers.sum(axis=1) / sizes.sum()
        central_second = np.where(second - mean**2 > 1e-12 * second, second - mean**2, 0)
        central_third = third - mean * (3 * second - 2 * mean**2)
        df = max(sizes.sum() - 1 - n_slopes + self.prior_df, 1)
        variance = (
            squares + self.prior_df * self.prior(np.log(np.maximum(mean, 1e-300)) if self.has_log_trend else mean)
        ) / df
        shrinkage = divide_or_zero(variance, central_second)
        central_third *= shrinkage * np.sqrt(shrinkage)
        # The sampling part of each moment is rescaled from the observed means to the null mean at each side's depth.
        means, units, fractions = powers[0] / sizes[:, None], count_units[:, None], sizes / sizes.sum()
        sampling = units * self._compute_unit_variance(means)
        sampling_fraction = np.minimum(divide_or_zero(fractions @ sampling, variance), 1)
        precisions = sizes[:, None] / (1 + sampling_fraction * (units / (fractions @ count_units) - 1))
        null_sampling = units * self._compute_unit_variance((precisions * means).sum(axis=0) / precisions.sum(axis=0))
        second_ratios = divide_or_zero(null_sampling, fractions @ sampling)
        third_ratios = divide_or_zero(units * null_sampling, fractions @ (units * sampling))
        return _NullFit(
            variance=variance,
            variances=variance * (1 + sampling_fraction * (second_ratios - 1)),
            third_moments=central_third * (1 + sampling_fraction * (third_ratios - 1)),
            df=df,
        )

    def _compute_unit_variance(self, means: np.ndarray) -> np.ndarray:
        """The sampling variance at ``means``, per unit of ``count_units``. The log scale has no model of it."""
        if self.scale == "harmonic":
            return compute_poisson_variance(means)
        return np.maximum(means, 0) if self.scale == "linear" else np.zeros_like(means)


@dataclass(frozen=True)
class _NullFit:
    """Each gene's pooled, moderated ``variance`` under the null hypothesis, and its moments at each side's depth."""

    variance: np.ndarray
    variances: np.ndarray  # sides × genes
    third_moments: np.ndarray  # sides × genes
    df: float

    def compute_deviances(
        self, means: np.ndarray, sizes: np.ndarray, scales: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pearson's statistic and the deviance of ``means``, with squared deviations multiplied by ``scales``."""
        precisions = divide_or_zero(sizes[:, None], self.variances)
        null_mean = divide_or_zero((precisions * means).sum(axis=0), precisions.sum(axis=0))
        z = (means - null_mean) * np.sqrt(precisions * scales)
        skewness = self.third_moments * precisions * np.sqrt(precisions) / sizes[:, None] ** 2
        return (z**2).sum(axis=0), compute_skewed_deviance(z, skewness).sum(axis=0)

    def compute_f_factor(
        self, between: np.ndarray, pearson: np.ndarray, deviance: np.ndarray, df_between: int
    ) -> np.ndarray:
        """The factor from a chi-square statistic to F: ``variance`` over the variance without the ``between`` part.

        Only the fraction of ``between`` that survives the skewness correction (``deviance`` over ``pearson``) counts.
        """
        explained = divide_or_zero(between, self.variance) * np.minimum(divide_or_zero(deviance, pearson), 1)
        return max(self.df - df_between, 0) / np.maximum(self.df - explained, 1e-8 * self.df)


def _compute_whitening(gram: np.ndarray, n_cells: float) -> tuple[np.ndarray, np.ndarray]:
    """An inverse square root of ``gram``. Non-estimable directions get a scale that makes contrasts in them null."""
    values, vectors = np.linalg.eigh(gram)
    is_estimable = values > NEGLIGIBLE * n_cells
    return vectors / np.sqrt(np.where(is_estimable, values, 1e-12)), is_estimable


def _compute_residual(powers: np.ndarray, sizes: np.ndarray, effects: np.ndarray) -> np.ndarray:
    total = powers[1].sum(axis=0)
    residual = total - (1 / sizes) @ powers[0] ** 2 - (effects**2).sum(axis=0)
    return np.where(residual > 1e-12 * total, residual, 0)

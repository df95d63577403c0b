"""The mean and variance of ``log2(count + 0.5)``, which keep pseudobulk calibrated between libraries of any size."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.special import gammaln

from ..._matrix import Matrix
from ..arithmetic import divide_or_zero
from .lookup import LookupTable
from .model import Model
from .sums import Weights

#: Outside this range of Poisson means, the bias is taken as constant and the variance is the delta method's.
_MIN_MEAN, _MAX_MEAN = 1e-8, 50.0
#: The variance of ``log2(count + 0.5)`` peaks at about this Poisson mean.
_PEAK_MEAN = 1.5
#: TMM ignores zeros, of which a Poisson count with this mean has under 1%.
_MIN_TMM_MEAN = 5.0
#: The between-sample variance of log2 expression: its initial value, and the lower bound of its estimate.
_INITIAL_DISPERSION, _MIN_DISPERSION = 0.05, 1e-3
_N_DISPERSION_UPDATES = 2


@cache
def _tabulate_moments() -> tuple[LookupTable, LookupTable]:
    """As functions of the natural logarithm of a Poisson mean: the bias and the variance."""
    means, counts = np.geomspace(_MIN_MEAN, _MAX_MEAN, 400), np.arange(150)
    probabilities = np.exp(np.outer(np.log(means), counts) - means[:, None] - gammaln(counts + 1))
    first, second = (probabilities @ np.log2(counts + 0.5) ** power for power in (1, 2))
    bounds = np.log(_MIN_MEAN), np.log(_MAX_MEAN)
    return LookupTable(*bounds, first - np.log2(means)), LookupTable(*bounds, second - first**2)


def compute_log_bias(expected_counts: np.ndarray) -> np.ndarray:
    """``E[log2(count + 0.5)] - log2(E[count])`` for Poisson counts.

    The half count makes a zero look like higher expression in a smaller library. Subtracting this bias, at the counts
    expected under the null hypothesis, removes that dependence on library size.
    """
    return _tabulate_moments()[0](np.log(np.maximum(expected_counts, _MIN_MEAN)))


def _compute_log_variance(expected_counts: np.ndarray) -> np.ndarray:
    means = np.maximum(expected_counts, _MIN_MEAN)
    return _tabulate_moments()[1](np.log(means)) * np.minimum(_MAX_MEAN / means, 1)


def correct_sparse_library_sizes(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """TMM ``sizes``, re-estimated for the libraries with so many zeros that TMM overestimates them.

    The estimate is the ratio of observed to expected counts over the genes that are within three standard deviations
    of their expectation.
    """
    totals, rates = counts.sum(axis=1), counts.sum(axis=0) / sizes.sum()
    is_sparse = sizes * np.median(rates) < _MIN_TMM_MEAN
    observed, expected = counts[is_sparse], np.outer(totals[is_sparse] / rates.sum(), rates)
    is_inlier = np.abs(observed - expected) <= 3 * np.sqrt(expected + _INITIAL_DISPERSION * expected**2) + 1
    corrected = sizes.copy()
    corrected[is_sparse] = divide_or_zero((observed * is_inlier).sum(axis=1), is_inlier @ rates)
    return np.where(corrected > 0, corrected, sizes)


def fit_with_count_weights(
    fit: Callable[..., Model], counts: np.ndarray, sizes: np.ndarray, groups: np.ndarray
) -> Model:
    """Call ``fit`` with inverse-variance weights: Poisson variance at each expected count, plus a dispersion trend.

    voom's trend is fitted to gene averages, so it understates how much noisier a small library is than a large one.
    """
    members = np.arange(groups.max() + 1)[:, None] == groups
    group_rates = divide_or_zero(members @ counts, (members @ sizes)[:, None])
    null_counts = np.outer(sizes, counts.sum(axis=0) / sizes.sum())
    # A group's mean is no more certain for having had zeros, so the lower branch of the variance is the null's.
    sampling = _compute_log_variance(
        np.maximum(sizes[:, None] * group_rates[groups], np.minimum(null_counts, _PEAK_MEAN))
    )
    dispersions = np.full(counts.shape[1], _INITIAL_DISPERSION)
    for _ in range(_N_DISPERSION_UPDATES + 1):
        weights = 1 / (sampling + dispersions)
        model = fit(method="trend", weights=Weights(Matrix.from_array(weights)))
        # The prior is the trend of the mean squared weighted residual, which is 1 at the right dispersion.
        excess = (model.moderation.prior_variance - 1) / weights.mean(axis=0)
        dispersions = np.maximum(dispersions + excess, _MIN_DISPERSION)
    return model

"""The zero-inflated negative binomial on a tile of counts.

The fit spends its time here, so it works in single precision, with ``exp`` and ``log`` written as series that the
compiler vectorises. Every term is a logistic function or its integral, in a form that subtracts no large numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import digamma, gammaln

from ...._parallel import compile_kernel, map_slices, split_range
from .counts import SparseCounts

#: The rows of :func:`compute_terms`. Curvatures are minus the second derivatives in ``log(mu)`` and ``logit(pi)``.
VALUE, THETA_GRADIENT, THETA_HESSIAN, MU, PI, MU_MU, MU_PI, PI_PI = range(8)

# A plain literal would turn a kernel's arithmetic to double precision.
_ZERO, _HALF, _ONE, _TWO, _LOG2_E = map(np.float32, (0, 0.5, 1, 2, 1 / np.log(2)))
# Beyond this, exp(-x) changes no sum, and its products would be subnormal, which is slow.
_MAX_EXPONENT = np.float32(30)


def _fit_polynomial(
    function: Callable[[np.ndarray], np.ndarray], degree: int, low: float, high: float
) -> tuple[Any, ...]:
    """The coefficients, highest first, of a polynomial that equals ``function`` from ``low`` to ``high``."""
    polynomial = Chebyshev.interpolate(function, degree, (low, high)).convert(kind=Polynomial)
    return tuple(polynomial.coef[::-1].astype(np.float32))


_POWER_SERIES = _fit_polynomial(np.exp2, 5, -0.5, 0.5)
# log1p(x) = 2 artanh(r), with r = x / (2 + x); this is that over r, in powers of r².
_LOG_SERIES = _fit_polynomial(lambda square: 2 * np.arctanh(np.sqrt(square)) / np.sqrt(square), 4, 0, 1 / 9)


@compile_kernel(fastmath=True)
def _evaluate_logistic(x: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    """``log1p(exp(-abs(x)))``, ``expit(x)`` and ``expit(-x)``."""
    exponent = min(abs(x), _MAX_EXPONENT) * _LOG2_E
    integer_part = np.int32(exponent + _HALF)
    fractional_part, exp_minus = np.float32(integer_part) - exponent, _ZERO
    for coefficient in _POWER_SERIES:
        exp_minus = exp_minus * fractional_part + coefficient
    exp_minus *= np.int32((127 - integer_part) << 23).view(np.float32)  # the bits of 2 ** -whole
    ratio, series = exp_minus / (_TWO + exp_minus), _ZERO
    for coefficient in _LOG_SERIES:
        series = series * (ratio * ratio) + coefficient
    high = _ONE / (_ONE + exp_minus)
    low = exp_minus * high
    return series * ratio, high if x > _ZERO else low, low if x > _ZERO else high


@compile_kernel(fastmath=True)
def _fill_terms(counts: np.ndarray, thetas: np.ndarray, predictors: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(counts)):
        y, theta, log_ratio, logit = counts[i], thetas[i], predictors[0, i], predictors[1, i]
        softplus_tail, mu_fraction, theta_fraction = _evaluate_logistic(log_ratio)
        minus_log_f0 = theta * (max(log_ratio, _ZERO) + softplus_tail)  # minus the log probability of a sampling zero
        value = -minus_log_f0 - y * (max(-log_ratio, _ZERO) + softplus_tail)
        softplus_tail, dropout, kept = _evaluate_logistic(logit + minus_log_f0)
        if y == _ZERO:
            value = max(logit, value) + softplus_tail
        else:
            dropout, kept = _ZERO, _ONE
        softplus_tail, pi, not_pi = _evaluate_logistic(logit)
        zero_gradient, posterior_variance = theta * mu_fraction, dropout * kept
        gradient, curvature = y * theta_fraction - zero_gradient, (y + theta) * mu_fraction * theta_fraction
        theta_gradient = -minus_log_f0 - gradient
        out[VALUE, i] = value - (max(logit, _ZERO) + softplus_tail)
        out[THETA_GRADIENT, i] = kept * theta_gradient
        out[THETA_HESSIAN, i] = (
            kept * (zero_gradient + zero_gradient - minus_log_f0 - curvature)
            + posterior_variance * theta_gradient * theta_gradient
        )
        out[MU, i] = kept * gradient
        out[PI, i] = dropout - pi
        out[MU_MU, i] = kept * curvature - posterior_variance * zero_gradient * zero_gradient
        out[MU_PI, i] = -posterior_variance * zero_gradient
        out[PI_PI, i] = pi * not_pi - posterior_variance


def compute_terms(counts: np.ndarray, theta: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """The log-likelihood of each count without its :func:`compute_gamma_terms`, and its derivatives.

    ``predictors`` holds ``log(mu / theta)`` and ``logit(pi)``, in single precision.
    """
    inputs, out = np.empty((2, *counts.shape), np.float32), np.empty((8, *counts.shape), np.float32)
    inputs[0], inputs[1] = counts, theta
    _fill_terms(*inputs.reshape(2, -1), predictors.reshape(2, -1), out.reshape(8, -1))
    return out


def compute_gamma_terms(counts: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The part of the log-likelihood that involves only the count and ``theta``; 0 for a zero."""
    return gammaln(counts + theta) - gammaln(theta) - gammaln(counts + 1)


class CountTable:
    """How often each gene, or the whole matrix if ``pooled``, takes each positive value."""

    def __init__(self, counts: SparseCounts, *, pooled: bool) -> None:
        if pooled:
            tables = map_slices(lambda entries: _count_values(counts.data[entries]), len(counts.data), 2**20)
        else:
            blocks = (counts.T[genes].astype(counts.data.dtype) for genes in split_range(counts.shape[1], 16))
            tables = [_count_values(column) for block in blocks for column in block]
        self._values, self._frequencies = (
            np.concatenate(part).astype(np.float64) for part in zip(*tables, strict=True)
        )
        if pooled:
            self._values, inverse = np.unique(self._values, return_inverse=True)
            self._frequencies = np.bincount(inverse, self._frequencies)
        sizes = [len(self._values)] if pooled else [len(values) for values, _ in tables]
        self._group, self._n_groups = np.repeat(np.arange(len(sizes)), sizes), len(sizes)

    def compute_terms(self, log_theta: np.ndarray) -> np.ndarray:
        """The sum of :func:`compute_gamma_terms` for each dispersion, and its first two derivatives."""
        value = self._sum_by_group(compute_gamma_terms(self._values, np.exp(log_theta)[self._group]))
        gradient = self._compute_gradient(log_theta)
        # A difference, as SciPy's trigamma is slow.
        return np.array([value, gradient, (self._compute_gradient(log_theta + 0.01) - gradient) / 0.01])

    def _compute_gradient(self, log_theta: np.ndarray) -> np.ndarray:
        theta = np.exp(log_theta)
        return theta * self._sum_by_group(digamma(self._values + theta[self._group]) - digamma(theta)[self._group])

    def _sum_by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._group, self._frequencies * values, self._n_groups)


def _count_values(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positive values, and how often each occurs."""
    if counts.dtype.kind == "f":
        return np.unique(counts[counts > 0], return_counts=True)
    frequencies = np.bincount(counts.ravel())
    values = np.flatnonzero(frequencies[1:]) + 1
    return values, frequencies[values]

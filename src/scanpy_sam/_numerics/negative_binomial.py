"""The negative binomial with mean ``mu`` and variance ``mu + mu**2 / theta``.

All but :func:`compute_deviance_residuals` take floats and can be called from kernels. Counts need not be integers.
Differences of gamma functions are expanded, not subtracted, so they stay accurate near the Poisson limit.
"""

from __future__ import annotations

import math

import numpy as np

from .._parallel import compile_kernel

# From here on, the asymptotic series below are exact to about 1e-12.
_ASYMPTOTIC_THRESHOLD = 10.0


@compile_kernel
def _compute_stirling_remainder(x: float) -> float:
    r = 1.0 / (x * x)
    return (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / x


@compile_kernel
def compute_log_rising_factorial(y: float, theta: float) -> float:
    """``lgamma(y + theta) - lgamma(theta) - y * log(theta)``, which tends to 0 as ``theta`` grows."""
    if y == 0.0:
        return 0.0
    if theta < _ASYMPTOTIC_THRESHOLD:
        return math.lgamma(y + theta) - math.lgamma(theta) - y * math.log(theta)
    return (
        (y + theta - 0.5) * math.log1p(y / theta)
        - y
        + _compute_stirling_remainder(y + theta)
        - _compute_stirling_remainder(theta)
    )


@compile_kernel
def compute_polygamma_differences(y: float, theta: float) -> tuple[float, float]:
    """``digamma(y + theta) - digamma(theta)``, and the same for trigamma."""
    first = second = 0.0
    if y < _ASYMPTOTIC_THRESHOLD and y == math.floor(y):
        for k in range(int(y)):
            a = 1.0 / (theta + k)
            first += a
            second -= a * a
        return first, second
    x = theta
    while 0.0 < x < _ASYMPTOTIC_THRESHOLD:
        a, b = 1.0 / x, 1.0 / (x + y)
        first += y * a * b
        second -= y * a * b * (a + b)
        x += 1.0
    a, b = 1.0 / x, 1.0 / (x + y)
    gap, p, q = y * a * b, a * a, b * b
    first += math.log1p(y * a) + gap / 2 + gap * (a + b) / 12
    first -= p * p * (1 / 120 - p * (1 / 252 - p / 240)) - q * q * (1 / 120 - q * (1 / 252 - q / 240))
    second -= gap * (1 + (a + b) / 2 + (p + a * b + q) / 6)
    second += a * p * p * (1 / 30 - p * (1 / 42 - p / 30)) - b * q * q * (1 / 30 - q * (1 / 42 - q / 30))
    return first, second


@compile_kernel
def compute_log_likelihood(y: float, mu: float, theta: float) -> float:
    """The log probability of ``y``, with every constant."""
    tail = -(y + theta) * math.log1p(mu / theta)
    if y == 0.0:
        return tail
    return compute_log_rising_factorial(y, theta) - math.lgamma(y + 1.0) + y * math.log(mu) + tail


@compile_kernel
def compute_deviance(y: float, mu: float, theta: float) -> float:
    """Twice the log-likelihood that is lost by predicting ``mu`` rather than ``y``."""
    if y == 0.0:
        return 2.0 * theta * math.log1p(mu / theta)
    # log1p is the accurate form unless its argument nears -1.
    excess = (y - mu) / (mu + theta)
    log_ratio = math.log1p(excess) if excess > -0.5 else math.log((y + theta) / (mu + theta))
    return max(0.0, 2.0 * (y * math.log(y / mu) - (y + theta) * log_ratio))


@compile_kernel
def _fill_residuals(y: np.ndarray, mu: np.ndarray, theta: np.ndarray, out: np.ndarray) -> None:
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            out[i, j] = math.copysign(math.sqrt(compute_deviance(y[i, j], mu[i, j], theta[j])), y[i, j] - mu[i, j])


def compute_deviance_residuals(y: np.ndarray, mu: np.ndarray, theta: np.ndarray | float) -> np.ndarray:
    """Signed square roots of :func:`compute_deviance` for a cells-by-genes block; ``theta`` is scalar or per gene."""
    y, mu = np.require(y, np.float64, ["C", "W"]), np.require(np.broadcast_to(mu, y.shape), np.float64, ["C", "W"])
    out = np.empty(y.shape)
    _fill_residuals(y, mu, np.full(y.shape[1], theta, np.float64), out)
    return out

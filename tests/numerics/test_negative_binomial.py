import itertools

import numpy as np
import pytest
from scipy import special, stats

from scanpy_sam._numerics import negative_binomial

GRID = list(itertools.product([0.0, 1.0, 7.0, 10.0, 300.0], [1e-3, 2.5, 400.0], [0.01, 1.3, 9.9, 10.0, 2e3]))


def compute_log_pmf(y, mu, theta):
    return stats.nbinom.logpmf(y, theta, theta / (theta + mu))


def test_likelihood_and_deviance_equal_scipy():
    for y, mu, theta in GRID:
        assert negative_binomial.compute_log_likelihood(y, mu, theta) == pytest.approx(
            compute_log_pmf(y, mu, theta), rel=1e-8
        )
        expected = 2 * (compute_log_pmf(y, y, theta) - compute_log_pmf(y, mu, theta))
        assert negative_binomial.compute_deviance(y, mu, theta) == pytest.approx(expected, rel=1e-8, abs=1e-10)


@pytest.mark.parametrize("y", [0.0, 0.3, 4.0, 9.5, 10.0, 1e5])
def test_polygamma_steps_equal_scipy(y):
    for theta in [1e-3, 0.7, 9.99, 10.0, 500.0]:
        expected = [special.polygamma(order, y + theta) - special.polygamma(order, theta) for order in (0, 1)]
        np.testing.assert_allclose(negative_binomial.compute_polygamma_differences(y, theta), expected, rtol=1e-9)


@pytest.mark.parametrize("y", [0.0, 3.0, 40.0])
def test_poisson_limit_keeps_its_digits(y):
    mu, theta = 5.0, 1e8
    excess = ((y - mu) ** 2 - y) / (2 * theta)
    assert negative_binomial.compute_log_likelihood(y, mu, theta) - stats.poisson.logpmf(y, mu) == pytest.approx(
        excess, rel=1e-3
    )


def test_residuals_of_a_block():
    y = np.array([[0, 0, 3], [5, 0, 1]])
    mu, theta = np.array([[2.0, 0, 3], [1, 0, 4]]), np.array([1.0, 2, 3])
    expected = np.sign(y - mu) * np.sqrt(2 * (compute_log_pmf(y, y, theta) - compute_log_pmf(y, mu, theta)))
    np.testing.assert_allclose(negative_binomial.compute_deviance_residuals(y, mu, theta), expected, atol=1e-7)

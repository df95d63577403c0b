"""The depth-invariant transform and the score test, against their definitions."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import binom, f_oneway, poisson, power_divergence

from scanpy_sam._matrix import Block, Matrix, Transform
from scanpy_sam._numerics.linear_model import fit_groups
from scanpy_sam._numerics.linear_model.cell_model import fit_cell_model
from scanpy_sam._numerics.linear_model.counts import NormalizedValues, compute_thinned_rates, transform_counts


def transform_row(counts, probability):
    return transform_counts(Block.from_array(counts[None], np.float32), np.ones(1), np.array([probability])).data


def fit_logs(logs, codes, covariates=None):
    return fit_cell_model(
        NormalizedValues.from_logs(Matrix.from_array(logs), np.e, is_integer=False), codes, covariates
    )


@pytest.mark.parametrize("probability", [0.003, 0.3, 1.0])
def test_transform_is_the_expected_harmonic_number_of_the_thinned_count(probability):
    counts, thinned = np.array([3, 0, 20_000, 1, 40]), np.arange(20_001)
    expected = binom.pmf(thinned, counts[:, None], probability) @ np.r_[0, np.cumsum(1 / thinned[1:])]
    np.testing.assert_allclose(transform_row(counts, probability), expected, rtol=1e-5)


@pytest.mark.parametrize("probability", [0.05, 1.0, 1.8])
@pytest.mark.parametrize("rate", [0.01, 2.0, 30.0])
def test_mean_of_the_transform_does_not_depend_on_depth(probability, rate):
    counts = np.arange(1500)
    mean = poisson.pmf(counts, rate / probability) @ transform_row(counts, probability)
    assert compute_thinned_rates(mean) == pytest.approx(rate, rel=1e-3)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix])
def test_count_units_are_recovered_from_logarithms(convert):
    rng = np.random.default_rng(0)
    counts, units = rng.poisson(1.5, (30, 80)), rng.uniform(0.01, 20, 30)
    counts[0], counts[1] = 0, counts[1] + 3
    logs = np.log2(1 + counts * units[:, None])
    values = NormalizedValues.from_logs(Matrix.from_array(convert(logs)), 2, is_integer=False)
    np.testing.assert_allclose(values.count_units, np.r_[0, units[1:]], rtol=1e-4)
    for other in (logs * rng.uniform(0.9, 1, logs.shape), logs - 0.1):
        assert NormalizedValues.from_logs(Matrix.from_array(convert(other)), 2, is_integer=False).count_units is None


def test_normal_data_give_the_linear_model():
    rng, codes = np.random.default_rng(1), np.repeat([0, 1, 2], [300, 500, 700])
    covariates = (codes + rng.normal(size=1500))[:, None]
    logs = rng.normal(5, rng.lognormal(0, 0.3, 200), (1500, 200)) + covariates * rng.normal(0, 0.1, 200)
    expected = fit_groups(logs, codes, method="plain", covariates=covariates).run_f_test().scores
    np.testing.assert_allclose(fit_logs(logs, codes, covariates).run_f_test().scores, expected, rtol=0.03, atol=0.01)
    actual = fit_logs(logs, np.minimum(codes, 1)).test.compare_sides(np.array([1.0, -1.0])).scores
    np.testing.assert_allclose(actual**2, f_oneway(logs[:300], logs[300:]).statistic, rtol=0.05)


def test_rare_counts_give_the_poisson_likelihood_ratio():
    rng, sizes = np.random.default_rng(2), np.array([500, 4500])
    counts = (rng.random((5000, 50)) < 0.004).astype(float)
    logs = Matrix.from_array(counts).with_transform(Transform(np.ones(5000), log=True))
    model = fit_cell_model(NormalizedValues.from_logs(logs, np.e, is_integer=True), np.repeat([0, 1], sizes))
    totals = np.array([counts[:500].sum(axis=0), counts[500:].sum(axis=0)])
    expected = power_divergence(totals, np.outer(sizes / 5000, totals.sum(axis=0)), lambda_=0).statistic
    np.testing.assert_allclose(
        model.run_t_tests(np.array([[1.0, -1.0]])).scores[0] ** 2, expected, rtol=0.05, atol=0.01
    )


@pytest.mark.parametrize("method", ["plain", "voom"])
def test_blocks_equal_their_indicators(method):
    rng, groups, blocks = np.random.default_rng(3), np.arange(40) % 3, np.arange(40) // 4
    counts, covariates = rng.poisson(30, (40, 60)).astype(float), rng.normal(size=(40, 1))
    actual = fit_groups(counts, groups, method=method, covariates=covariates, blocks=blocks)
    expected = fit_groups(counts, groups, method=method, covariates=np.hstack([covariates, np.eye(10)[blocks, 1:]]))
    contrasts = np.array([[1, -0.5, -0.5], [0, 1, -1]])
    np.testing.assert_allclose(actual.run_t_tests(contrasts).pvals, expected.run_t_tests(contrasts).pvals, rtol=1e-6)
    np.testing.assert_allclose(actual.run_f_test().pvals, expected.run_f_test().pvals, rtol=1e-6)
    np.testing.assert_allclose(actual.means, expected.means)

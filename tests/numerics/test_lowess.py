import numpy as np
import pytest
from helpers import read_reference

from scanpy_sam._numerics.lowess import Lowess


def fit_lowess(x, y, **options):
    return Lowess(x, **options).fit(y)


def fit_reference_lowess(x, y, span, iterations):
    """A weighted line at every point, straight from the definition."""
    distances = np.abs(x[:, None] - x)
    radii = np.sort(distances, axis=1)[:, int(span * len(x)) - 1, None]
    tricube = np.where(distances <= 0.999 * radii, (1 - (distances / radii) ** 3) ** 3, 0)
    robustness = np.ones(len(x))
    for _ in range(iterations + 1):
        lines = (np.polyfit(x - at, y, 1, w=np.sqrt(w * robustness)) for at, w in zip(x, tricube, strict=True))
        fitted = np.array([intercept for _, intercept in lines])
        ratios = np.abs(y - fitted) / (6 * np.median(np.abs(y - fitted)))
        robustness = np.where(ratios <= 0.001, 1, np.where(ratios <= 0.999, (1 - ratios**2) ** 2, 0))
    return fitted


@pytest.mark.parametrize("shape", ["even", "skewed", "tied", "mostly_zero"])
@pytest.mark.parametrize("span", [0.1, 0.5, 1])
def test_equals_r(shape, span):
    case = read_reference("limma_designs/lowess.csv.gz").query("shape == @shape and span == @span")
    np.testing.assert_allclose(fit_lowess(case["x"], case["y"], span=span), case["fit"], atol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_equals_the_definition(seed):
    rng = np.random.default_rng(seed)
    x = rng.gamma(2, size=80 + seed) + 1000 * seed
    y, span = np.sin(x) + rng.standard_t(3, len(x)) / 5, rng.uniform(0.3, 1)
    expected = fit_reference_lowess(x, y, span, seed % 4)
    np.testing.assert_allclose(fit_lowess(x, y, span=span, iterations=seed % 4, delta=0), expected, atol=1e-7)


def test_one_smoother_serves_many_responses_and_gives_its_knots():
    rng = np.random.default_rng(0)
    x, responses = rng.exponential(size=3000).round(2), rng.normal(size=(3, 3000))
    smoother = Lowess(x, span=0.7)
    fitted = smoother.fit(responses)
    np.testing.assert_array_equal(fitted[2], fit_lowess(x, responses[2], span=0.7))
    knots = smoother.compute_curve(responses[2])
    assert (np.diff(knots[0]) > 0).all()
    np.testing.assert_allclose(np.interp(x, *knots), fitted[2], atol=1e-12)


def test_degenerate_input():
    assert fit_lowess([1.0], [5.0]) == 5
    np.testing.assert_allclose(fit_lowess(np.ones(4), [1, 2, 3, 4]), 2.5)
    np.testing.assert_allclose(fit_lowess(np.arange(50), 3 - np.arange(50)), 3 - np.arange(50), atol=1e-9)
    with pytest.raises(ValueError, match="finite"):
        Lowess([1, np.nan])
    with pytest.raises(ValueError, match="2 values"):
        Lowess([1, 2]).fit([1, 2, 3])

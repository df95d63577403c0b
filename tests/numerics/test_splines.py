import numpy as np
import pytest
from scipy.interpolate import CubicSpline

from scanpy_sam._numerics import splines


@pytest.mark.parametrize("n_knots", [2, 3, 4, 9])
def test_basis_and_penalty_are_those_of_the_natural_interpolant(n_knots):
    rng = np.random.default_rng(n_knots)
    knots, values = np.sort(rng.uniform(-3, 5, n_knots)), rng.normal(size=n_knots)
    curve = CubicSpline(knots, values, bc_type="natural")
    x = np.linspace(knots[0], knots[-1], 20001)
    np.testing.assert_allclose(splines.evaluate_basis(x, knots) @ values, curve(x), atol=1e-9)
    roughness = np.trapezoid(curve(x, 2) ** 2, x)
    np.testing.assert_allclose(values @ splines.build_penalty(knots) @ values, roughness, rtol=1e-3, atol=1e-9)
    ends, steps = knots[[0, -1]], np.array([-2.0, 3.0])
    np.testing.assert_allclose(
        splines.evaluate_basis(ends + steps, knots) @ values, curve(ends) + steps * curve(ends, 1)
    )


def test_knots_ignore_ties():
    np.testing.assert_allclose(splines.compute_quantile_knots(np.array([0, 0, 0, 0, 1, 2, 3, 4]), 3), [0, 2, 4])
    np.testing.assert_allclose(splines.compute_quantile_knots(np.array([1, 1, 5]), 6), [1, 5])


@pytest.mark.parametrize("scale", [1e-4, 1, 1e5])
def test_smoothing_gives_the_asked_trace(scale):
    x = np.random.default_rng(0).uniform(size=300) * scale
    knots = splines.compute_quantile_knots(x, 20)
    design, penalty = splines.evaluate_basis(x, knots), splines.build_penalty(knots)
    gram = design.T @ design
    smoothing = splines.find_smoothing_for_df(gram, penalty, 5)
    assert np.trace(np.linalg.solve(gram + smoothing * penalty, gram)) == pytest.approx(5, abs=1e-3)

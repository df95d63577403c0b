"""Fold changes between fitted trends."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...._numerics import splines
from .curves import Cells
from .fit import Family
from .hypotheses import Comparison

#: Ambient RNA and misassigned reads put a background of at least 0.1% under any gene, so no larger ratio is measurable.
_MAX_LOG_RATIO = math.log(1000)


@dataclass(frozen=True)
class Trends:
    """Fitted trends on the scale of the link."""

    family: Family
    knots: np.ndarray
    #: Genes × curves × knots, and genes × curves × knots × knots.
    values: np.ndarray
    covariance: np.ndarray

    def evaluate_curve(self, curve: int, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Genes × times: the trend and its variance."""
        basis = splines.evaluate_basis(times, self.knots)
        return evaluate_spline(self.values[:, curve], self.covariance[:, curve], basis)


def evaluate_spline(values: np.ndarray, covariance: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Genes × rows of ``basis``: the linear combinations of genes × knots ``values``, and their variances."""
    products = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)
    return values @ basis.T, np.maximum(covariance.reshape(len(values), -1) @ products.T, 0)


def compute_effects(trends: Trends, cells: Cells, comparisons: list[Comparison]) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's difference, first minus second, where it has the highest lower bound; and that comparison's index.

    The largest difference itself would often lie where there are few cells, and have the sign of their noise.
    """
    genes = np.arange(len(trends.values))
    best, effects, comparison_index = np.full(len(genes), -np.inf), np.zeros(len(genes)), np.zeros(len(genes), np.int64)
    for index, comparison in enumerate(comparisons):
        first, first_variance = trends.evaluate_curve(comparison.first, comparison.first_times)
        second, second_variance = trends.evaluate_curve(comparison.second, comparison.second_times)
        floor, limit = -np.inf, np.inf
        if trends.family == "nb":
            # Below one count in the cells around a knot, a mean is not distinguishable from 0.
            depth = min(cells.size[cells.curve == curve].sum() for curve in (comparison.first, comparison.second))
            floor, limit = math.log(len(trends.knots) / depth), _MAX_LOG_RATIO
        differences = np.maximum(first, floor) - np.maximum(second, floor)
        sign = np.sign(differences)
        bounds = sign * (
            np.maximum(first - sign * np.sqrt(first_variance), floor)
            - np.maximum(second + sign * np.sqrt(second_variance), floor)
        )
        bounds[sign == 0] = -1e300
        peak = genes, bounds.argmax(axis=1)
        is_better = bounds[peak] > best
        best[is_better], comparison_index[is_better] = bounds[peak][is_better], index
        effects[is_better] = differences[peak][is_better].clip(-limit, limit)
    return effects, comparison_index

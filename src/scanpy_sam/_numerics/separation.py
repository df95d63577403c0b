"""A test of whether two groups of cells are more than two parts of one population.

Clusters are chosen to differ, so with enough cells any split has differential genes. The shape of the cells'
distribution along the discriminant is not chosen: the two parts of a Gaussian have a separation of 1 at most, those of
a uniform distribution 1.21, and groups with a gap between them more.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtr

from .._parallel import map_parallel
from .dendrogram import Dendrogram
from .silhouette import sample_members_evenly

SIGNIFICANCE_LEVEL = 0.05
#: The separation of a bisected uniform distribution, the flattest log-concave one.
_UNIFORM_SEPARATION = 1.21
_N_FOLDS = 5
_MAX_CELLS_PER_SIDE = 2500
#: The covariance of the discriminant is shrunk towards a sphere with the weight of this many cells.
_SHRINKAGE = 10
_NORMAL_QUANTILES = ndtri((np.arange(2000) + 0.5) / 2000)


@dataclass(frozen=True)
class SeparationTest:
    """The separation of two groups, and its p-values if they are parts of a Gaussian or of a uniform population."""

    separation: float
    gaussian_pvalue: float
    uniform_pvalue: float


@dataclass(frozen=True)
class SplitTests:
    """For each node of a tree, root first. ``pvals_adj`` never decreases from a node to its children."""

    separations: np.ndarray
    pvals: np.ndarray
    pvals_adj: np.ndarray


def run_separation_test(points: np.ndarray, first: np.ndarray, second: np.ndarray) -> SeparationTest:
    """Test the rows ``first`` of ``points`` against the rows ``second``.

    The separation is the difference of the means over the sum of the mean absolute deviations along Fisher's
    discriminant, relative to a Gaussian that is split in the same proportions. Each cell is scored on a discriminant
    fitted without it, since a few cells in many dimensions are always separable. A single cell gives NaN, with p = 1.
    """
    if min(len(first), len(second)) < 2:
        return SeparationTest(np.nan, 1.0, 1.0)
    sides = [points[cells[:: -(-len(cells) // _MAX_CELLS_PER_SIDE)]] for cells in (first, second)]
    folds = [np.arange(len(side)) % _N_FOLDS for side in sides]
    scores = [np.zeros(len(side)) for side in sides]
    for fold in range(_N_FOLDS):
        midpoint, direction = _fit_discriminant(*(s[f != fold] for s, f in zip(sides, folds, strict=True)))
        for side, side_folds, score in zip(sides, folds, scores, strict=True):
            score[side_folds == fold] = (side[side_folds == fold] - midpoint) @ direction
    n_smaller, n_cells = min(len(first), len(second)), len(first) + len(second)
    null_ratio, unit_error = _compute_null_moments(n_smaller / n_cells)
    separation = _compute_gap_ratio(*scores) / null_ratio
    if separation == 0:
        return SeparationTest(0.0, 1.0, 1.0)
    error = unit_error / np.sqrt(min(n_smaller, _MAX_CELLS_PER_SIDE))
    pvals = stdtr(n_cells - 2, -np.log(separation / np.array([1, _UNIFORM_SEPARATION])) / error)
    return SeparationTest(separation, *map(float, pvals))


def run_split_tests(
    points: np.ndarray,
    labels: np.ndarray,
    tree: Dendrogram,
    *,
    is_testable: np.ndarray | bool = True,
    is_isolated: np.ndarray | bool = True,
) -> SplitTests:
    """Test at each node of ``tree`` that its cells are one population, controlling the family-wise error rate.

    Half of the level goes to top-down tests against a Gaussian, each with the node's fraction of the cells
    (Meinshausen 2008). A node that mixes many types can look Gaussian itself, so the other half goes to Bonferroni
    tests of all nodes against a uniform distribution, and a rejection there also rejects the node's ancestors. That
    null holds for nested nodes too: a truncated Gaussian is flatter than a Gaussian, but still log-concave.

    ``labels`` are the leaves of the cells, or -1. Nodes outside ``is_testable`` get p = 1. Nodes outside
    ``is_isolated`` are only tested top-down: two small fragments of a large population can look separated, because
    the cells between them belong to other fragments.
    """
    members = sample_members_evenly(labels, None)
    sizes, sides, parents = np.array([len(cells) for cells in members]), tree.sides, tree.parents

    def run_node_test(node_sides: tuple[list[int], list[int]]) -> tuple[float, float, float]:
        left, right = (np.sort(np.concatenate([members[leaf] for leaf in side])) for side in node_sides)
        test = run_separation_test(points, left, right)
        return test.separation, test.gaussian_pvalue, test.uniform_pvalue

    separations, gaussian, uniform = np.reshape(map_parallel(run_node_test, sides), (-1, 3)).T
    gaussian, uniform = np.where(is_testable, gaussian, 1), np.where(is_testable & is_isolated, uniform, 1)
    bottom_up = tree.compute_subtree_minima(2 * len(sides) * uniform)
    adjusted = np.ones(len(sides))
    for node, (left, right) in enumerate(sides):
        top_down = 2 * gaussian[node] * sizes.sum() / sizes[left + right].sum()
        adjusted[node] = min(max(top_down, adjusted[parents[node]] if node else 0), bottom_up[node], 1)
    return SplitTests(separations, gaussian, adjusted)


def _compute_null_moments(fraction: float) -> tuple[float, float]:
    """The gap ratio of a Gaussian with this ``fraction`` in its smaller part, and the standard error of its logarithm.

    The error is for one cell in the smaller part. By the delta method the logarithm is a weighted sum of order
    statistics, whose variance is that of its influence function.
    """
    n_lower = max(round(len(_NORMAL_QUANTILES) * fraction), 5)
    lower, upper = parts = np.split(_NORMAL_QUANTILES, [n_lower])
    gap, ratio = upper.mean() - lower.mean(), _compute_gap_ratio(upper, lower)
    weights = []
    for direction, part in zip((-1, 1), parts, strict=True):
        signs = np.sign(part - part.mean())
        weights.append((direction - ratio * (signs - signs.mean())) / (gap * len(part)))
    influence = np.cumsum(np.concatenate(weights) * np.gradient(_NORMAL_QUANTILES)) * len(_NORMAL_QUANTILES)
    return ratio, float(influence.std() * np.sqrt(n_lower / len(_NORMAL_QUANTILES)))


def _compute_gap_ratio(upper: np.ndarray, lower: np.ndarray) -> float:
    gap = upper.mean() - lower.mean()
    deviations = np.abs(upper - upper.mean()).mean() + np.abs(lower - lower.mean()).mean()
    return float(gap / max(deviations, gap / 1000)) if gap > 0 else 0.0


def _fit_discriminant(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the midpoint of the means, and Fisher's unit direction."""
    means = first.mean(axis=0), second.mean(axis=0)
    residuals = np.vstack([first - means[0], second - means[1]])
    scatter = residuals.T @ residuals
    scatter[np.diag_indices(len(scatter))] += _SHRINKAGE * np.trace(scatter) / len(residuals) or 1.0
    direction = np.linalg.solve(scatter, means[0] - means[1])
    return (means[0] + means[1]) / 2, direction / (np.linalg.norm(direction) or 1.0)

"""The relative position of conditions whose batches were integrated separately."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...._numerics.arithmetic import divide_or_zero
from .clusters import assign_soft_clusters, blend_corrections
from .profiles import center_groups, sum_by_group

#: The ridge on batch effects in the two-way layout. Where batches are nested in conditions, it sets their mean to 0.
_RIDGE = 0.01
#: The F ratio of conditions over batches, across which the difference between conditions goes from removed to kept.
#: Its expectation is 1 without a condition effect.
_F_RATIO_RANGE = (2.0, 4.0)


def _compute_offsets(
    points: np.ndarray,
    corrections: np.ndarray,
    batches: np.ndarray,
    conditions: np.ndarray,
    is_nested: bool,
    rows: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return one offset for each condition of a cluster, repeated for its cells.

    The offsets minimise the variance of ``corrections`` within batches, so a batch that holds several conditions
    retains the differences between them.
    """
    batches, conditions = (np.unique(codes[rows], return_inverse=True)[1] for codes in (batches, conditions))
    batch_sums, batch_totals = sum_by_group(corrections[rows], batches, weights)
    condition_sums, condition_totals = sum_by_group(corrections[rows], conditions, weights)
    table = np.zeros((len(condition_totals), len(batch_totals)))
    np.add.at(table, (conditions, batches), weights)
    scaled_table = table / ((1 + _RIDGE) * batch_totals)
    offsets = np.linalg.solve(
        np.diag(condition_totals) - scaled_table @ table.T, scaled_table @ batch_sums - condition_sums
    )
    n_conditions, n_batches = table.shape
    if is_nested and n_batches > n_conditions > 1:
        # The mean of a few batches retains part of their batch effects: a one-way ANOVA with batches as replicates.
        batch_means = sum_by_group(points[rows], batches, weights)[0] / batch_totals[:, None]
        condition_means = table @ batch_means / condition_totals[:, None]
        differences = condition_means - np.average(condition_means, axis=0, weights=condition_totals)
        between = condition_totals @ (differences**2).sum(axis=1) / (n_conditions - 1)
        residuals = batch_means - condition_means[table.argmax(axis=0)]
        within = batch_totals @ (residuals**2).sum(axis=1) / (n_batches - n_conditions)
        offsets -= differences * np.interp(
            divide_or_zero(between, within) if within else np.inf, _F_RATIO_RANGE, (1, 0)
        )
    return offsets[conditions]


def position_conditions(
    points: np.ndarray, integrated: np.ndarray, batches: np.ndarray, conditions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return ``integrated``, with the differences between conditions that the uncorrected ``points`` support."""
    is_nested = len(np.unique(batches * (conditions.max() + 1) + conditions)) == len(np.unique(batches))
    memberships = assign_soft_clusters(center_groups(integrated, conditions), np.ones(len(points)), rng)
    compute_offsets = partial(_compute_offsets, points, integrated - points, batches, conditions, is_nested)
    return integrated + blend_corrections(memberships, points.shape[1], compute_offsets)
